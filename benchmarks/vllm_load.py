#!/usr/bin/env python
"""Compares `--load-format tutti` with vLLM's other loaders, on the model of one running engine.

The loader is the only part of a start that they change. The model has Llama-3.1-8B's shape.
"""

import functools
import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from runs import GIB, Report, Sample, report_options, run_script, scratch
from safetensors.torch import save_file
from vllm_serve import MODEL
from vllm_server import ENVIRONMENT

SHARD_BYTES = 2 * GIB
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_model(directory: Path, layers: int) -> None:
    (directory / "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": layers}))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(directory)
        weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shard: dict[str, torch.Tensor] = {}
    for number, (name, meta) in enumerate(weights.items(), 1):
        shard[name] = torch.rand(meta.shape, dtype=torch.bfloat16, device=DEVICE) / 64
        if sum(one.nbytes for one in shard.values()) >= SHARD_BYTES or number == len(weights):
            save_file(shard, directory / f"model-{number}.safetensors")
            shard = {}
    os.sync()


def load(engine: Any, digests: set[str], load_format: str, is_cached: bool = False) -> Sample:
    from tutti_storage.vllm._fingerprint import of_tensors
    from vllm.config import LoadConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    config = engine.llm_engine.vllm_config
    [model] = engine.apply_model(lambda model: model)
    files = list(Path(config.model_config.model).glob("*.safetensors"))
    for path in files:
        with path.open("rb") as file:
            while is_cached and file.read(1 << 24):
                pass
            if not is_cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for weight in model.parameters():
        weight.data.zero_()
    loader = get_model_loader(LoadConfig(load_format=load_format, use_tqdm_on_load=False))
    size, cpu, start = sum(path.stat().st_size for path in files), time.process_time(), time.time()
    with set_current_vllm_config(config):
        loader.load_weights(model, config.model_config)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    measured = Sample(size / (time.time() - start), (time.process_time() - cpu) / size * 1e9)
    digests.add(of_tensors(dict(model.named_parameters())))
    if len(digests) > 1:
        sys.exit(f"{load_format} gave other weights than the loader before it")
    return measured


def main() -> None:
    parser = report_options(__doc__, None, pairs=3)
    option = parser.add_argument
    option("--directory", type=Path, default=Path(), help="on the drive to measure (.)")
    option("--layers", type=int, default=32, help="of the model (32)")
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    report = Report(options)
    with scratch([options.directory]) as [directory]:
        write_model(directory, options.layers)
        start = time.time()
        engine = LLM(
            str(directory),
            load_format="tutti",
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=256,
            max_num_seqs=1,
            kv_cache_memory_bytes=GIB // 4,
            gpu_memory_utilization=0.1,
        )
        report.log(f"The whole start took {time.time() - start:.1f} s")
        side = functools.partial(functools.partial, load, engine, set())
        peers = {"the default loader": side("auto")}
        if DEVICE == "cuda" and importlib.util.find_spec("fastsafetensors"):
            peers["fastsafetensors"] = side("fastsafetensors")
        else:
            report.log("skipped: fastsafetensors, which must be installed and needs a GPU")
        report.compare(f"{options.layers} layers from {options.directory}", side("tutti"), peers)
        warm = {name: side(name, True) for name in ["auto", "fastsafetensors"][: len(peers)]}
        report.compare("The same from the page cache", side("tutti", True), warm)
    report.finish()


if __name__ == "__main__":
    run_script(main)
