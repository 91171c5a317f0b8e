"""Tiny models with random weights, and an engine in the test's own process."""

import json
import os
import random
import secrets
import time
from dataclasses import dataclass

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
BLOCK, VOCABULARY, HIDDEN, IMAGE_TOKEN = 32, 512, 128, 1
# The tokens of a default `prompt` that can hit.
FULL = 6 * BLOCK
TOLERANCE = 0.03 if HAS_GPU else 1e-3
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large enough for every logprob to depend on the KV.
    "initializer_range": 0.1,
}
ARGUMENTS = {
    "dtype": "bfloat16" if HAS_GPU else "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "block_size": BLOCK,
    "kv_cache_memory_bytes": (256 if HAS_GPU else 32) << 20,
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"custom_ops": ["all" if HAS_GPU else "none"]},
}


def prompt(seed, blocks=6):
    """One token longer than its full blocks, so that they can all hit."""
    return random.Random(seed).choices(range(10, VOCABULARY), k=blocks * BLOCK + 1)


def write_model(path, seed=0, kind="llama", **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


def write_image_model(path):
    torch.manual_seed(0)
    vision = SHAPE | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=SHAPE | {"model_type": "llama"},
        image_token_index=IMAGE_TOKEN,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(path)
    words = {"<image>" if n == IMAGE_TOKEN else str(n): n for n in range(VOCABULARY)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")),
        extra_special_tokens={"image_token": "<image>"},
    )
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(pixels, tokenizer, patch_size=8, **options).save_pretrained(path)
    return path


def write_adapter(path, seed):
    torch.manual_seed(seed)
    path.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))
    start, shapes = "base_model.model.model.layers.0.self_attn.v_proj", [(8, HIDDEN), (HIDDEN, 8)]
    tensors = {
        f"{start}.lora_{part}.weight": 0.2 * torch.randn(shape)
        for part, shape in zip("AB", shapes, strict=True)
    }
    save_file(tensors, path / "adapter_model.safetensors")
    return path


def connector(path, **settings):
    path = list(map(str, path)) if isinstance(path, list) else str(path)
    return {
        "kv_connector": "TuttiConnector",
        "kv_connector_module_path": "tutti_storage.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"path": path, "capacity": "256MiB", **settings},
    }


def together(*connectors):
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    return multi | {"kv_connector_extra_config": {"connectors": list(connectors)}}


def damage(directory):
    """Flips a bit about the middle of what is stored."""
    data = {path: np.fromfile(path, np.uint8) for path in directory.glob("*.segment")}
    path = max(data, key=lambda path: np.count_nonzero(data[path]))
    written = np.flatnonzero(data[path])
    at = written[len(written) * 45 // 100]
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([data[path][at] ^ 0x40]), at)
        os.fsync(file)


@dataclass
class Answer:
    cached_tokens: int
    logprobs: list
    finish_reason: str

    @classmethod
    def of(cls, output):
        [one] = output.outputs
        logprobs = [step[token].logprob for token, step in zip(one.token_ids, one.logprobs or [])]  # noqa: B905
        return cls(output.num_cached_tokens, logprobs, one.finish_reason)


def is_same(one, other):
    return bool(one.logprobs) and one.logprobs == pytest.approx(other.logprobs, abs=TOLERANCE)


def sampling(tokens=3):
    from vllm import SamplingParams

    return SamplingParams(
        max_tokens=tokens, temperature=0, logprobs=0, ignore_eos=True, detokenize=False
    )


# What makes each family's cache differ from Llama's.
FAMILIES = {
    "sliding-window": {"kind": "mistral", "sliding_window": 2 * BLOCK},
    "window-and-full": {
        "kind": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 2 * BLOCK,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mamba-and-full": {
        "kind": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": BLOCK,
    },
    "mla": {
        "kind": "deepseek_v2",
        "first_k_dense_replace": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
    },
}


class Engine:
    def __init__(self, model, **arguments):
        from vllm import LLM

        try:
            self.llm = LLM(str(model), **ARGUMENTS | arguments)
        except Exception:
            release_globals()
            raise
        self.core = self.llm.llm_engine.engine_core.engine_core

    def close(self):
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm, self.core
        release_globals()

    def begin(self, prompt, steps, tokens=3, adapter=None):
        """Leaves a request under way."""
        inner, name = self.llm.llm_engine, secrets.token_hex()
        inner.add_request(
            name, {"prompt_token_ids": prompt}, sampling(tokens), lora_request=adapter
        )
        for _ in range(steps):
            inner.step()
        return name

    def finish(self):
        """Steps until all requests and saves have ended, and returns the new answers."""
        outputs, deadline = [], time.monotonic() + 120
        while self.core.scheduler.has_requests():
            assert time.monotonic() < deadline, "the engine hangs"
            outputs += self.llm.llm_engine.step()
        return [Answer.of(output) for output in outputs if output.finished]

    def ask_all(self, prompts, tokens=3, adapter=None, **more):
        prompts = [{"prompt_token_ids": one, **more} for one in prompts]
        outputs = self.llm.generate(prompts, sampling(tokens), lora_request=adapter, use_tqdm=False)
        self.finish()
        return [Answer.of(output) for output in outputs]

    def ask(self, prompt, **options):
        return self.ask_all([prompt], **options)[0]

    def ask_drives(self, prompt, **options):
        """Empties the GPU's cache first, so that any hit comes from the store."""
        assert self.llm.reset_prefix_cache()
        return self.ask(prompt, **options)

    def ask_uncached(self, prompt, **options):
        return self.ask(prompt, cache_salt=secrets.token_hex(), **options)

    def metrics(self, name):
        found = (one for one in self.llm.get_metrics() if one.name.endswith(f"_tutti_{name}"))
        return [getattr(one, "value", None) or getattr(one, "count", 0) for one in found]


def release_globals():
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

    ensure_kv_transfer_shutdown()
    cleanup_dist_env_and_memory()
