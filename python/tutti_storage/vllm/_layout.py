"""Turns vLLM's KV tensors into the rows of bytes that a paged cache takes."""

from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, group_kernel_blocks

from ._support import unsupported


def pages(
    cache_config: Any, tensors: dict[str, torch.Tensor]
) -> dict[int, dict[str, torch.Tensor]]:
    """By group and layer name, a view of this worker's KV bytes with a row for each block."""
    groups: dict[int, dict[str, torch.Tensor]] = {}
    for number, group in enumerate(cache_config.kv_cache_groups):
        # Layers that share their KV have the same memory, so keep only the first.
        owners = {tensors[name].data_ptr(): name for name in reversed(group.layer_names)}
        for name, spec in group.kv_cache_specs.items():
            if name in owners.values():
                rows = _rows(name, tensors[name], spec, cache_config)
                groups.setdefault(number, {})[name] = rows
    return groups


def _rows(name: str, tensor: torch.Tensor, spec: Any, cache_config: Any) -> torch.Tensor:
    blocks = group_kernel_blocks(tensor, cache_config.num_blocks)
    item_bytes = blocks.element_size()
    steps = zip(blocks.shape[1:], blocks.stride()[1:], strict=True)
    extent_bytes = item_bytes * (1 + sum((size - 1) * stride for size, stride in steps))
    # A page's per-token scales follow its values, outside the tensor's shape.
    unpadded_bytes = spec.unpadded_page_size_bytes if isinstance(spec, AttentionSpec) else 0
    page_bytes = max(extent_bytes, unpadded_bytes)
    if page_bytes > min(spec.page_size_bytes, item_bytes * blocks.stride(0)):
        what = f"the KV layout {cache_config.kv_cache_layout}, which scatters each page of {name}"
        raise unsupported(what, "set VLLM_KV_CACHE_LAYOUT to LBHNC or LBNHC")
    shape, strides = (len(blocks), page_bytes), (item_bytes * blocks.stride(0), 1)
    view = torch.empty(0, dtype=torch.uint8, device=blocks.device)
    return view.set_(blocks.untyped_storage(), item_bytes * blocks.storage_offset(), shape, strides)


def describe(cache_config: Any, tensors: dict[str, torch.Tensor]) -> object:
    """All that determines the order of a page's bytes. The number of pages is left out."""
    return [
        [
            group.manager_config,
            name,
            spec,
            tensor.dtype,
            tensor.shape[1:],
            tensor.stride()[1:],
            _gpu_generation(tensor),
        ]
        for group in cache_config.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
        for tensor in [tensors[name]]
    ]


def _gpu_generation(tensor: torch.Tensor) -> object:
    """One attention backend can have a kernel, and a page format, for each kind of GPU."""
    return torch.cuda.get_device_capability(tensor.device) if tensor.is_cuda else tensor.device.type
