"""Reading safetensors checkpoints straight into tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ._bucket_path import SCHEME, BucketPath
from ._checkpoint_files import AnyPath, Checkpoint, find_checkpoint, open_file, read_bytes
from ._errors import InvalidArgumentError, UnsupportedError
from ._native import Batch, Runtime, Target, parse_path, parse_safetensors_header

if TYPE_CHECKING:
    import torch

_LENGTH_BYTES = 8
# The format's own limit.
_HEADER_BYTES_MAX = 100_000_000
# Tensors are read in batches of about this size, so that allocating overlaps with reading.
_BATCH_BYTES = 1 << 30
# How many headers are fetched from a bucket at once.
_HEADER_THREADS = 16
_COMPARISON_BYTES = 16 << 20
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
class _StoredTensor:
    file: AnyPath
    target: Target
    offset: int
    dtype: torch.dtype
    shape: list[int]


def load_safetensors(
    path: str | os.PathLike[str],
    device: str | int | torch.device = "cpu",
    *,
    variant: str | None = None,
) -> dict[str, torch.Tensor]:
    """Reads a checkpoint into new tensors on `device`, by name.

    `path` is a `.safetensors` file, the `.safetensors.index.json` of a sharded checkpoint, or a
    directory, of which it loads what `from_pretrained` would with the same `variant`. An incomplete
    checkpoint is refused, and every header is checked, before anything is allocated. Each form
    may also be an `s3://bucket/key` URI.
    """
    import torch

    is_bucket = isinstance(path, str) and path.lower().startswith(SCHEME)
    with Runtime(SCHEME if is_bucket else "/", read_only=True) as runtime:
        parsed = BucketPath.parse(runtime, str(path)) if is_bucket else parse_path(path)
        stored = _all_tensors(runtime, find_checkpoint(runtime, parsed, variant))
        tensors: dict[str, torch.Tensor] = {}
        batches: list[Batch] = []
        requests: list[tuple[Target, int, torch.Tensor]] = []
        batch_bytes = 0
        for name, one in stored.items():
            tensor = tensors[name] = torch.empty(one.shape, dtype=one.dtype, device=device)
            requests.append((one.target, one.offset, tensor))
            batch_bytes += tensor.nbytes
            if batch_bytes >= _BATCH_BYTES or len(tensors) == len(stored):
                batches.append(runtime.submit_read(requests))
                requests, batch_bytes = [], 0
        for batch in batches:
            batch.wait()
    return tensors


def _all_tensors(runtime: Runtime, checkpoint: Checkpoint) -> dict[str, _StoredTensor]:
    """Every tensor in the checkpoint's files, whether or not its index lists it."""
    stored: dict[str, _StoredTensor] = {}
    for file, header in zip(
        checkpoint.files, _read_headers(runtime, checkpoint.files), strict=True
    ):
        for name, one in header:
            first = stored.setdefault(name, one)
            # A tensor may repeat only if its copies are equal and an index lists both files.
            if first is not one and not (checkpoint.index and _are_equal(runtime, first, one)):
                raise InvalidArgumentError(
                    f"{name!r} is in both {first.file} and {file}, which may be of different "
                    "saves; fetch them again, or remove the wrong copy"
                )
    for name, file_name in checkpoint.weight_map.items():
        if name not in stored:
            raise InvalidArgumentError(
                f"{checkpoint.index} puts {name!r} in {file_name}, which lacks it; fetch them again"
            )
    return stored


def _are_equal(runtime: Runtime, one: _StoredTensor, other: _StoredTensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    size = math.prod(one.shape) * one.dtype.itemsize

    def chunk(stored: _StoredTensor, at: int) -> bytes:
        length = min(_COMPARISON_BYTES, size - at)
        return read_bytes(runtime, stored.target, stored.offset + at, length)

    return all(chunk(one, at) == chunk(other, at) for at in range(0, size, _COMPARISON_BYTES))


def _read_headers(runtime: Runtime, files: list[AnyPath]) -> list[list[tuple[str, _StoredTensor]]]:
    def read(file: AnyPath) -> list[tuple[str, _StoredTensor]]:
        return list(_read_header(runtime, file))

    if not isinstance(files[0], BucketPath):
        return [read(file) for file in files]
    with ThreadPoolExecutor(_HEADER_THREADS) as threads:
        return list(threads.map(read, files))


def _read_header(runtime: Runtime, path: AnyPath) -> Iterator[tuple[str, _StoredTensor]]:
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
        yield name, _StoredTensor(path, target, data_offset + offset, dtype, shape)
