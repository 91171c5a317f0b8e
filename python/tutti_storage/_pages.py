"""Works out how the pages of a paged cache's layer lie in memory."""

import sys
from typing import Any

from ._errors import InvalidArgumentError


def describe(number: int, layer: Any) -> tuple[Any, int, int, int]:
    """Returns a buffer that covers the layer, its block count, and a page's bytes and stride."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(layer, torch.Tensor)
    try:
        shape = tuple(layer.shape if is_tensor else memoryview(layer).shape or ())
    except TypeError:
        kind = type(layer).__name__
        raise TypeError(f"layer {number} has the type {kind}; pass an array or a tensor") from None
    if len(shape) < 2 or 0 in shape:
        raise InvalidArgumentError(
            f"layer {number} has the shape {shape}; give it a row of bytes for each block"
        )
    if not is_tensor:
        page_bytes = memoryview(layer).nbytes // shape[0]
        return layer, shape[0], page_bytes, page_bytes
    page = layer[0].numel()
    stride = layer.stride(0) if shape[0] > 1 else page
    if not is_dense(layer[0]) or stride < page:
        raise InvalidArgumentError(
            f"the blocks of layer {number} are not each one run of memory; make the first axis the "
            "blocks, and register K and V as two layers if they are apart"
        )
    covering = layer.detach().as_strided([(shape[0] - 1) * stride + page], [1])
    return covering, shape[0], page * layer.element_size(), stride * layer.element_size()


def memory_order(tensor: Any) -> Any:
    """A view with the axes sorted by their strides."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def is_dense(tensor: Any) -> bool:
    """Whether the tensor's elements fill one run of memory, in any order."""
    return bool(memory_order(tensor).is_contiguous())
