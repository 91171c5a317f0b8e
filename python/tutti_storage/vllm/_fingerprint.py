"""Digests of what a worker really holds: its weights, its adapters and its settings."""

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
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from .._pages import memory_order
from ._support import refuse

_ROW_WORDS = 4096
# Summing a piece takes twice its size in spare memory.
_PIECE_BYTES = 32 << 20

# The settings are hashed whole, so that one which vLLM adds can only cost hits. These are known to
# leave a block's bytes alone, or say where the weights came from, which are hashed themselves.
_IGNORED = frozenset(
    [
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
    ]
)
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
_PARALLEL = [
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "cp_kv_cache_interleave_size",
]
_VARIABLES = ["VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_BATCH_INVARIANT"]
# An image's id is a hash of its pixels before these have been applied.
_PROCESSOR_FILES = [
    f"{kind}_config.json" for kind in ("preprocessor", "processor", "video_preprocessor")
]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_plain(value)).encode()).hexdigest()


def _plain(value: Any) -> object:
    """A form that JSON takes, and that is the same in every process."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value) and not hasattr(value, "to_dict"):
        fields = {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
        return [type(value).__name__, _plain(fields)]
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict())
    if isinstance(value, Mapping):
        return [[str(k), _plain(value[k])] for k in sorted(value, key=str) if k not in _IGNORED]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_plain(item)) for item in value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum | torch.dtype | os.PathLike | bytes):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    # A function's effect, such as that of `hf_overrides`, shows in what it made.
    return (
        type(value).__name__ if callable(value) else _plain(getattr(value, "__dict__", type(value)))
    )


def of_settings(config: Any) -> str:
    """It reads files, so it holds only as the server starts."""
    model = config.model_config
    files = _PROCESSOR_FILES if model.is_multimodal_model else []
    return digest(
        [
            vllm.__version__,
            [getattr(config, name) for name in _CONFIGS],
            [getattr(config.parallel_config, name) for name in _PARALLEL],
            [os.environ.get(name) for name in _VARIABLES],
            [get_hf_file_to_dict(name, model.model, model.revision) for name in files],
        ]
    )


def of_models(models: Iterable[torch.nn.Module]) -> str | None:
    """`None` in the middle of an update, when some weights have no memory."""
    tensors, facts = {}, []
    for number, model in enumerate(models):
        for name, module in model.named_modules(prefix=str(number)):
            backend = type(getattr(module, "impl", None))
            # Attention kernels take fp8 scales from these, and not from the buffers beside them.
            scales = [getattr(module, f"_{part}_scale_float", None) for part in "qkv"]
            facts.append([name, _code(module.__class__), backend.__name__, *scales])
            tensors.update({f"{name}.{part}": held for part, held in _tensors_of(name, module)})
    if any(tensor.is_meta for tensor in tensors.values()):
        return None
    return hashlib.sha256(f"{facts} {of_tensors(tensors)}".encode()).hexdigest()


def of_adapter(adapter: Any, config: Any) -> str:
    """Of the copy in memory, which vLLM goes on using when the files change."""
    tensors: dict[str, Any] = {}
    facts: dict[str, Any] = {}
    for name, layer in [*adapter.loras.items(), *adapter.modules_to_save.items()]:
        for part, value in vars(layer).items():
            for at, item in enumerate(value if isinstance(value, list) else [value]):
                (tensors if isinstance(item, torch.Tensor) else facts)[f"{name}.{part}.{at}"] = item
    return digest([config.lora_config, adapter.is_3d_lora_weight, facts, of_tensors(tensors)])


@functools.cache
def _code(kind: Any) -> str:
    """A layer's class, with its source, as `trust_remote_code` takes that from the model's folder."""
    source = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or os.devnull)
    return f"{kind.__qualname__} {hashlib.sha256(source.read_bytes()).hexdigest()}"


def _tensors_of(name: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    yield from own
    method = vars(module).get("quant_method")
    if method is None or isinstance(module, AttentionLayerBase) or _has_matrix(module.parameters()):
        return
    # Some kernels repack a layer's weights, and keep them in attributes.
    packed = [*_attributes(module, 2), *_attributes(method, 3)]
    if not _has_matrix(tensor for _, tensor in own + packed):
        raise refuse(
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
    """Reads every byte, on the device that has it.

    Each 16 KiB is reduced to the sum of its 32-bit words times fixed random factors, modulo 2^64, and
    the sums are hashed. A row that differs has the same sum with a chance of 2^-32 at the most.
    """
    total, sums = hashlib.sha256(), []
    for name in sorted(tensors):
        tensor = tensors[name].detach()
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()};".encode())
        flat = memory_order(tensor).contiguous().view(-1).view(torch.uint8)
        whole = len(flat) - len(flat) % (4 * _ROW_WORDS) if flat.storage_offset() % 4 == 0 else 0
        for piece in [*flat[:whole].split(_PIECE_BYTES), *flat[whole:].split(_PIECE_BYTES)]:
            if len(piece) % (4 * _ROW_WORDS) or piece.storage_offset() % 4:
                piece = torch.cat([piece, piece.new_zeros(-len(piece) % (4 * _ROW_WORDS))])
            if len(piece):
                rows = piece.view(torch.int32).view(-1, _ROW_WORDS)
                sums.append((rows * _factors(rows.device)).sum(1))
    for one in sums:
        total.update(one.cpu().numpy())
    return total.hexdigest()


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    random = bytearray(hashlib.shake_256(b"tutti").digest(8 * _ROW_WORDS))
    return (torch.frombuffer(random, dtype=torch.int64) | 1).to(device)
