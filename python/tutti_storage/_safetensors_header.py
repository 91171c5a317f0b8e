"""Reads and checks the header of one safetensors file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ._checkpoint_files import AnyPath, open_file, read_bytes
from ._errors import InvalidArgumentError, UnsupportedError
from ._native import Runtime, Target, parse_safetensors_header

if TYPE_CHECKING:
    import torch

_LENGTH_BYTES = 8
# The format's own limit.
_HEADER_BYTES_MAX = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: AnyPath
    target: Target
    offset: int
    dtype: torch.dtype
    shape: list[int]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)


def read_header(runtime: Runtime, path: AnyPath) -> Iterator[StoredTensor]:
    """The file's tensors, in the order of their bytes."""
    import torch

    def refusal(cause: object) -> InvalidArgumentError:
        return InvalidArgumentError(f"{path} is not a safetensors file: {cause}; fetch it again")

    target = open_file(runtime, path)
    size = target.size()
    if size < _LENGTH_BYTES:
        raise refusal(f"it has only {size} bytes")
    start = read_bytes(runtime, target, 0, _LENGTH_BYTES)
    header_bytes = int.from_bytes(start, "little")
    if start == b"version ":
        raise refusal("it is a Git LFS pointer")
    if header_bytes > min(_HEADER_BYTES_MAX, size - _LENGTH_BYTES):
        raise refusal(f"it gives its header {header_bytes} bytes, and has {size} in all")
    header = read_bytes(runtime, target, _LENGTH_BYTES, header_bytes)
    data_offset = _LENGTH_BYTES + header_bytes
    try:
        tensors = parse_safetensors_header(header, size - data_offset)
    except InvalidArgumentError as error:
        raise refusal(error) from None
    for name, kind, shape, offset in tensors:
        dtype = getattr(torch, _DTYPES.get(kind, kind), None)
        # Torch counts 4-bit numbers in pairs.
        if dtype is None or (kind == "F4" and shape[-1] % 2):
            raise UnsupportedError(
                f"{path}: this torch cannot hold {name!r}, of {kind} {shape}; upgrade or convert it"
            )
        if kind == "F4":
            shape[-1] //= 2
        # Only a tensor with no elements can have such a shape and pass the checks above.
        if math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
            raise refusal(f"{name!r} has the shape {shape}")
        yield StoredTensor(name, path, target, data_offset + offset, dtype, shape)
