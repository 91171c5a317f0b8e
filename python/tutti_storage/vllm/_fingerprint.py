"""Digests of what a worker really holds: its weights, its adapters and its settings.

They are part of every key, so a change to what is hashed makes all stored blocks miss.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.offloader.base import get_offloader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from .._pages import memory_order
from ._support import unsupported

_ROW_WORDS = 4096
# Tensors are summed in chunks, as a sum takes twice its chunk's size in spare memory.
_CHUNK_BYTES = 32 << 20

# Configs are hashed whole, so a field that vLLM adds can cost hits but never give a wrong one.
# These fields are left out: they do not affect the KV, or only say where the weights came from.
_IGNORED = {
    "model",
    "model_weights",
    "served_model_name",
    "revision",
    "hf_config_path",
    "hf_token",
    "config_format",
    "subfolder",
    "tokenizer",
    "tokenizer_mode",
    "tokenizer_revision",
    "skip_tokenizer_init",
    "draft_load_config",
    "trust_remote_code",
    "_name_or_path",
    "_commit_hash",
    "transformers_version",
    "seed",
    "enforce_eager",
    "max_logprobs",
    "logprobs_mode",
    "generation_config",
    "override_generation_config",
    "logits_processors",
    "allowed_local_media_path",
    "allowed_media_domains",
    "renderer_num_workers",
    "enable_sleep_mode",
    "enable_cumem_allocator",
    "sleep_preserve_parameter_names",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "mm_shm_cache_buffer_name",
    "limit_per_prompt",
    "target_model_config",
    "target_parallel_config",
    "draft_parallel_config",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "num_gpu_blocks",
    "num_gpu_blocks_override",
    "num_cpu_blocks",
    "kv_cache_size_tokens",
    "kv_cache_max_concurrency",
    "user_specified_block_size",
    "enable_extensible_kv_cache",
    "_extensible_kv_cache_resolved",
    "enable_prefix_caching",
    "prefix_cache_retention_interval",
    "kv_offloading_size",
    "kv_offloading_backend",
    "max_loras",
    "max_cpu_loras",
    "default_mm_loras",
}
_CONFIGS = [
    "model_config",
    "cache_config",
    "attention_config",
    "mamba_config",
    "engram_config",
    "speculative_config",
    "num_hash_lookahead_tokens",
    "additional_config",
]
_PARALLEL_FIELDS = [
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "cp_kv_cache_interleave_size",
]
_ENVIRONMENT_VARIABLES = ["VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_BATCH_INVARIANT"]
# An image's id hashes its pixels before preprocessing, so these files must be hashed too.
_PROCESSOR_FILES = [
    f"{kind}_config.json" for kind in ("preprocessor", "processor", "video_preprocessor")
]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()


def _canonical(value: Any) -> object:
    """Converts a config to JSON values that are the same in every process."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value) and not hasattr(value, "to_dict"):
        fields = {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
        return [type(value).__name__, _canonical(fields)]
    if hasattr(value, "to_dict"):
        return _canonical(value.to_dict())
    if isinstance(value, Mapping):
        return [[str(k), _canonical(value[k])] for k in sorted(value, key=str) if k not in _IGNORED]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_canonical(item)) for item in value)
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, enum.Enum | torch.dtype | os.PathLike | bytes):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    # A function, such as `hf_overrides`, is not hashed: its effect shows in the config it changed.
    return (
        type(value).__name__
        if callable(value)
        else _canonical(getattr(value, "__dict__", type(value)))
    )


def of_settings(config: Any) -> str:
    """Call it only as the server starts, since the files that it reads may change later."""
    model = config.model_config
    files = _PROCESSOR_FILES if model.is_multimodal_model else []
    return digest(
        [
            vllm.__version__,
            [getattr(config, name) for name in _CONFIGS],
            [getattr(config.parallel_config, name) for name in _PARALLEL_FIELDS],
            [os.environ.get(name) for name in _ENVIRONMENT_VARIABLES],
            [get_hf_file_to_dict(name, model.model, model.revision) for name in files],
        ]
    )


def of_models(models: Iterable[torch.nn.Module]) -> str | None:
    """Returns `None` in the middle of an update, when some weights have no memory."""
    tensors, facts, offloaded = {}, [], _offloaded_weights()
    for number, model in enumerate(models):
        for name, module in model.named_modules(prefix=str(number)):
            backend = type(getattr(module, "impl", None))
            # Attention kernels read their fp8 scales from these floats, and not from the buffers.
            scales = [getattr(module, f"_{part}_scale_float", None) for part in "qkv"]
            facts.append([name, _class_digest(module.__class__), backend.__name__, *scales])
            for part, held in _tensors_of(name, module):
                tensors[f"{name}.{part}"] = offloaded.get(id(held), held)
    if any(tensor.is_meta for tensor in tensors.values()):
        return None
    return hashlib.sha256(f"{facts} {of_tensors(tensors)}".encode()).hexdigest()


def of_adapter(adapter: Any, config: Any) -> str:
    """Digests the adapter in memory, which vLLM goes on using even if its files change."""
    tensors: dict[str, Any] = {}
    facts: dict[str, Any] = {}
    for name, layer in [*adapter.loras.items(), *adapter.modules_to_save.items()]:
        for part, value in vars(layer).items():
            for at, item in enumerate(value if isinstance(value, list) else [value]):
                (tensors if isinstance(item, torch.Tensor) else facts)[f"{name}.{part}.{at}"] = item
    return digest([config.lora_config, adapter.is_3d_lora_weight, facts, of_tensors(tensors)])


@functools.cache
def _class_digest(kind: Any) -> str:
    """A layer's class and a hash of its source, which `trust_remote_code` takes from the model."""
    source = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or os.devnull)
    return f"{kind.__qualname__} {hashlib.sha256(source.read_bytes()).hexdigest()}"


def _offloaded_weights() -> dict[int, torch.Tensor]:
    """By a parameter's `id`, its weights in host memory under `--offload-group-size`.

    Such a parameter is itself only a buffer, which several layers take turns to fill.
    """
    return {
        id(offloader._param): offloader._cpu_storage
        for layer in getattr(get_offloader(), "module_offloaders", ())
        for offloader in layer._param_offloaders.values()
    }


def _tensors_of(name: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    yield from own
    method = vars(module).get("quant_method")
    if method is None or isinstance(module, AttentionLayerBase) or _has_matrix(module.parameters()):
        return
    # Some kernels repack a layer's weights, and keep them in attributes.
    packed = [*_attributes(module, 2), *_attributes(method, 3)]
    if not _has_matrix(tensor for _, tensor in own + packed):
        raise unsupported(
            f"the layer {name}, whose {type(method).__name__} keeps its weights where they cannot "
            "be fingerprinted",
            "choose another kernel or quantization",
        )
    yield from packed


def _has_matrix(tensors: Iterable[torch.Tensor]) -> bool:
    return any(tensor.dim() > 1 and tensor.numel() > 0 for tensor in tensors)


def _attributes(holder: object, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, torch.Tensor):
            yield name, value
        elif depth > 1 and not isinstance(value, torch.nn.Module | type):
            yield from ((f"{name}.{part}", held) for part, held in _attributes(value, depth - 1))


@torch.inference_mode()  # type: ignore[untyped-decorator]
def of_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    """Digests every byte of the tensors, on the device that holds them.

    Each 16 KiB row is reduced to the sum of its 32-bit words times fixed random factors, modulo
    2^64, and the sums are hashed. Two different rows have the same sum with a chance of at most
    2^-32.
    """
    total, sums = hashlib.sha256(), []
    for name in sorted(tensors):
        tensor = tensors[name].detach()
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()};".encode())
        flat = memory_order(tensor).contiguous().view(-1).view(torch.uint8)
        body = len(flat) - len(flat) % (4 * _ROW_WORDS) if flat.storage_offset() % 4 == 0 else 0
        for chunk in [*flat[:body].split(_CHUNK_BYTES), *flat[body:].split(_CHUNK_BYTES)]:
            if len(chunk) % (4 * _ROW_WORDS) or chunk.storage_offset() % 4:
                chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % (4 * _ROW_WORDS))])
            if len(chunk):
                rows = chunk.view(torch.int32).view(-1, _ROW_WORDS)
                sums.append((rows * _factors(rows.device)).sum(1))
    for one in sums:
        total.update(one.cpu().numpy())
    return total.hexdigest()


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    random = bytearray(hashlib.shake_256(b"tutti").digest(8 * _ROW_WORDS))
    return (torch.frombuffer(random, dtype=torch.int64) | 1).to(device)
