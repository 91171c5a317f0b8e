#!/usr/bin/env python
"""Measures whole `vllm serve` processes: with Tutti, with vLLM's CPU and file tiers, and with none.

The model has Llama-3.1-8B's shape and seeded random weights, so nothing is downloaded. Each server
takes about 26 GiB of the GPU. Arguments after `--` go to every server.
"""

import argparse
import contextlib
import itertools
import json
import mmap
import os
import re
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tutti_storage as tutti
from runs import GIB, KIB, run_script, scratch, write_random_file
from vllm_server import Server
from vllm_workloads import BLOCK_TOKENS, STREAMS, VOCABULARY, Workloads

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
LAYER_TOKEN_BYTES = 4 * KIB
# Sizes, as multiples of the long prefix: of the GPU's cache and the CPU tier, and of a store.
CACHE_PREFIXES, STORE_PREFIXES = 1.5, 12
# After a request, the benchmark waits as long as its saves would take at these rates.
SAVE_BYTES_PER_SECOND = {"ram": 8e9, "tmpfs": 3e9, "disk": 1.2e9, "bucket": 0.5e9}


@dataclass(frozen=True)
class Side:
    kind: str
    medium: str
    workloads: str
    # Whether a step may have as many tokens as the long prefix.
    has_long_steps: bool = False


SIDES = {
    "none": Side("none", "", "miss hit partial_hit decode conversations"),
    "cpu": Side("cpu", "ram", "miss hit partial_hit conversations"),
    "tutti-tmpfs": Side("async", "tmpfs", "miss hit partial_hit decode conversations"),
    "layerwise-tmpfs": Side("layerwise", "tmpfs", "miss hit partial_hit"),
    "tutti-disk": Side("async", "disk", "miss hit conversations"),
    "layerwise-disk": Side("layerwise", "disk", "miss hit"),
    "layerwise-disk-long": Side("layerwise", "disk", "miss hit", has_long_steps=True),
    "none-long": Side("none", "", "miss", has_long_steps=True),
    "fs-tmpfs": Side("fs", "tmpfs", "miss hit conversations"),
    "fs-disk": Side("fs", "disk", "miss hit conversations"),
    # Two nodes, each on tmpfs. The second is asked for what the first has computed.
    "bucket-first": Side("async", "bucket", "miss hit"),
    "bucket-second": Side("async", "bucket", "remote_hit"),
}
# A figure, and those that it is compared with.
RATIOS = [
    ("tutti-tmpfs: hit s", "cpu: hit s", "fs-tmpfs: hit s", "none: miss s"),
    ("tutti-disk: hit s", "none: miss s", "disk: raw read s", "fs-disk: hit s"),
    ("layerwise-disk-long: hit s", "none-long: miss s", "disk: raw read s"),
    ("layerwise-disk: hit s", "none: miss s", "disk: raw read s"),
    ("layerwise-tmpfs: partial hit s", "none: partial GPU hit s"),
    ("tutti-tmpfs: miss s", "none: miss s"),
    ("tutti-disk: miss s", "none: miss s"),
    ("bucket-first: miss s", "none: miss s"),
    ("bucket-second: remote hit s", "none: miss s"),
    ("tutti-tmpfs: decode beside tokens/s", "none: decode tokens/s"),
    ("tutti-tmpfs: decode beside tokens/s", "none: decode beside tokens/s"),
]


class Weights:
    """A worker extension. vLLM's own dummy weights are so small that no token depends on the KV."""

    def seed_weights(self: Any) -> None:
        import torch

        torch.manual_seed(1)
        for weight in self.get_model().parameters():
            weight.data.normal_(0, 0.02) if weight.dim() > 1 else weight.data.fill_(1)


def transfer_config(
    kind: str, directory: Path, prefix_bytes: int, remote: str | None
) -> dict[str, object]:
    config: dict[str, object] = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    extra: dict[str, object] = {"cpu_bytes_to_use": int(CACHE_PREFIXES * prefix_bytes)}
    if kind == "fs":
        tiers = [{"type": "fs", "root_dir": str(directory)}]
        extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": tiers}
    elif kind != "cpu":
        config["kv_connector"] = "TuttiConnector"
        config["kv_connector_module_path"] = "tutti_storage.vllm"
        extra = {"path": str(directory), "capacity": STORE_PREFIXES * prefix_bytes, "load": kind}
        extra["remote"] = remote
    return config | {"kv_connector_extra_config": extra}


@contextlib.contextmanager
def serve(name: str, options: argparse.Namespace, model: Path) -> Iterator[Workloads]:
    side, size = SIDES[name], options.tokens * options.layers * LAYER_TOKEN_BYTES
    arguments = [model, "--load-format=dummy", "--skip-tokenizer-init"]
    arguments += ["--disable-uvicorn-access-log"]
    arguments += [f"--block-size={BLOCK_TOKENS}", f"--max-model-len={options.tokens + 64}"]
    arguments += [f"--max-num-seqs={STREAMS + 8}", "--worker-extension-cls=vllm_serve.Weights"]
    arguments += [f"--kv-cache-memory-bytes={int(CACHE_PREFIXES * size)}"]
    arguments += ["--gpu-memory-utilization=0.1", *options.vllm]
    arguments += [f"--max-num-batched-tokens={options.tokens}"] * side.has_long_steps
    paths = [str(Path(__file__).resolve().parent), *os.environ.get("PYTHONPATH", "").split(":")]
    with scratch([options.disk if side.medium == "disk" else options.tmpfs]) as [directory]:
        if side.kind != "none":
            remote = options.remote if side.medium == "bucket" else None
            config = transfer_config(side.kind, directory, size, remote)
            arguments += [f"--kv-transfer-config={json.dumps(config)}"]
        log, environment = (options.logs or model) / f"{name}.log", ":".join(filter(None, paths))
        server = Server(arguments, log, {"PYTHONPATH": environment})
        try:
            seconds = size / SAVE_BYTES_PER_SECOND[side.medium] if side.medium else 0
            yield Workloads(server, options.tokens, options.rounds, seconds, side.kind == "fs")
        finally:
            server.kill()


def measure(name: str, workloads: Workloads) -> Iterator[tuple[str, float]]:
    server = workloads.server
    for seconds in re.findall(r"fingerprint is \w+, and took ([\d.]+) s", server.log.read_text()):
        yield "fingerprint s", float(seconds)
    server.post("/collective_rpc", {"method": "seed_weights"})
    for workload in SIDES[name].workloads.split():
        yield from getattr(workloads, workload)().items()
    processes = psutil.Process(server.process.pid).children(recursive=True)
    yield "engine's RAM GiB", max(one.memory_info().rss for one in processes) / GIB


def raw_read_seconds(directory: Path, size: int) -> float:
    """The quickest of three direct reads of one file, with no checksums, into host memory."""
    with scratch([directory]) as [folder], tutti.Runtime(folder) as runtime:
        write_random_file(folder / "noise", size)
        buffer = runtime.register(mmap.mmap(-1, size, mmap.MAP_PRIVATE), pin=True)
        requests = [(runtime.open("file://noise"), 0, buffer)]
        return min(timeit.repeat(lambda: runtime.read(requests), number=1, repeat=3))


def run_sides(options: argparse.Namespace, model: Path) -> Iterator[tuple[str, float]]:
    """Several servers start together, and then one at a time is measured while the rest are idle."""
    waiting = iter(options.sides)
    while names := list(itertools.islice(waiting, options.together)):
        with contextlib.ExitStack() as everyone:
            stacks = [everyone.enter_context(contextlib.ExitStack()) for _ in names]
            started = [
                stack.enter_context(serve(name, options, model))
                for name, stack in zip(names, stacks, strict=True)
            ]
            for workloads in started:
                workloads.server.wait_until_ready()
            for name, stack, workloads in zip(names, stacks, started, strict=True):
                with stack:
                    yield from ((f"{name}: {what}", n) for what, n in measure(name, workloads))
    if any(SIDES[name].medium == "disk" for name in options.sides):
        size = options.tokens * options.layers * LAYER_TOKEN_BYTES
        yield "disk: raw read s", raw_read_seconds(options.disk, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--disk", type=Path, default=Path(), help="a directory on a drive (this one)")
    option("--tmpfs", type=Path, default=Path("/dev/shm"), help="one in memory (/dev/shm)")
    option("--sides", nargs="+", choices=SIDES, help="(all that can run)")
    option("--remote", help="an empty s3://bucket/prefix, for the sides that need one")
    option("--together", type=int, default=2, help="servers that the GPU has room for (2)")
    option("--tokens", type=int, default=32768, help="of the long prefix (32768)")
    option("--layers", type=int, default=32, help="of the model (32)")
    option("--rounds", type=int, default=5, help="of each hit, whose median counts (5)")
    option("--logs", type=Path, help="a directory to keep the servers' logs in")
    option("vllm", nargs="*", help=argparse.SUPPRESS)
    options, figures = parser.parse_args(), {}
    able = [name for name, side in SIDES.items() if options.remote or side.medium != "bucket"]
    options.sides = options.sides or able
    if set(options.sides) - set(able):
        parser.error("the sides with a bucket need --remote")
    with scratch([options.tmpfs]) as [model]:
        config = MODEL | {"num_hidden_layers": options.layers}
        (model / "config.json").write_text(json.dumps(config))
        for name, value in run_sides(options, model):
            figures[name] = value
            print(f"{name:<45}{value:10.3f}", flush=True)
    for ours, *peers in RATIOS:
        for peer in peers:
            if ours in figures and peer in figures:
                print(f"{ours}, against {peer}: {figures[ours] / figures[peer]:.2f} x")


if __name__ == "__main__":
    run_script(main)
