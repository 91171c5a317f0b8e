"""Reading safetensors checkpoints straight into tensors."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ._bucket_path import SCHEME, BucketPath
from ._checkpoint_files import LOCAL_CONFIG, AnyPath, Checkpoint, find_checkpoint, read_bytes
from ._errors import InvalidArgumentError
from ._native import Batch, Runtime, Target, parse_path
from ._safetensors_header import StoredTensor, read_header

if TYPE_CHECKING:
    import torch

# Tensors are read in batches of about this size, so that allocating overlaps with reading.
_BATCH_BYTES = 1 << 30
# How many headers are fetched from a bucket at once.
_HEADER_THREADS = 16
_COMPARISON_BYTES = 16 << 20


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
    with Runtime(SCHEME, read_only=True) if is_bucket else Runtime(LOCAL_CONFIG) as runtime:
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


def _all_tensors(runtime: Runtime, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Every tensor in the checkpoint's files, whether or not its index lists it."""
    stored: dict[str, StoredTensor] = {}
    for header in _read_headers(runtime, checkpoint.files):
        for one in header:
            first = stored.setdefault(one.name, one)
            # A tensor may repeat only if its copies are equal and an index lists both files.
            if first is not one and not (checkpoint.index and _are_equal(runtime, first, one)):
                raise InvalidArgumentError(
                    f"{one.name!r} is in both {first.file} and {one.file}, which may be of different "
                    "saves; fetch them again, or remove the wrong copy"
                )
    for name, file_name in checkpoint.weight_map.items():
        if name not in stored:
            raise InvalidArgumentError(
                f"{checkpoint.index} puts {name!r} in {file_name}, which lacks it; fetch them again"
            )
    return stored


def _are_equal(runtime: Runtime, one: StoredTensor, other: StoredTensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False

    def chunk(stored: StoredTensor, at: int) -> bytes:
        length = min(_COMPARISON_BYTES, one.bytes - at)
        return read_bytes(runtime, stored.target, stored.offset + at, length)

    return all(chunk(one, at) == chunk(other, at) for at in range(0, one.bytes, _COMPARISON_BYTES))


def _read_headers(runtime: Runtime, files: list[AnyPath]) -> list[list[StoredTensor]]:
    def read(file: AnyPath) -> list[StoredTensor]:
        return list(read_header(runtime, file))

    if not isinstance(files[0], BucketPath):
        return [read(file) for file in files]
    with ThreadPoolExecutor(_HEADER_THREADS) as threads:
        return list(threads.map(read, files))
