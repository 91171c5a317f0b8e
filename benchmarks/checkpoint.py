#!/usr/bin/env python
"""Compares `load_safetensors` to a GPU with other loaders, and with the drive's own rate."""

import contextlib
import functools
import gc
import importlib.util
import json
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import tutti_storage as tutti
from runs import GIB, MIB, Report, Sample, report_options, run_script, scratch, skip
from safetensors.torch import load_file, save_file

DEVICE = "cuda:0"
SHARD_BYTES = 2 * GIB
# One layer of Llama 3 8B.
SHAPES = [(4096,)] * 2 + [(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 3
# The drive's own rate is that of direct reads into host memory.
READ_BYTES, READ_THREADS = 4 * MIB, 16

Tensors = dict[str, torch.Tensor]
Loader = Callable[[list[Path]], contextlib.AbstractContextManager[Tensors]]


def write_checkpoint(directory: Path, size: int) -> list[Path]:
    """Headers are padded to 8 bytes, so shards alternate between data at 0 and 8 modulo 16."""
    files: list[Path] = []
    file_by_name: dict[str, str] = {}
    while size > 0:
        shard: Tensors = {}
        while size > 0 and sum(tensor.nbytes for tensor in shard.values()) < SHARD_BYTES:
            number = len(file_by_name) + len(shard)
            tensor = torch.randn(SHAPES[number % len(SHAPES)], dtype=torch.bfloat16, device=DEVICE)
            shard[f"weight{number}"], size = tensor, size - tensor.nbytes
        path = directory / f"{len(files)}.safetensors"
        for padding in ("", "8 letter"):
            save_file(shard, path, {"padding": padding})
            if data_start(path) % 16 == len(files) % 2 * 8:
                break
        files.append(path)
        file_by_name |= dict.fromkeys(shard, path.name)
    index = json.dumps({"weight_map": file_by_name})
    (directory / "model.safetensors.index.json").write_text(index)
    os.sync()
    return files


def data_start(path: Path) -> int:
    with path.open("rb") as file:
        return 8 + int.from_bytes(file.read(8), "little")


@contextlib.contextmanager
def with_tutti(files: list[Path]) -> Iterator[Tensors]:
    yield tutti.load_safetensors(files[0].parent, DEVICE)


@contextlib.contextmanager
def with_safetensors(files: list[Path]) -> Iterator[Tensors]:
    yield {name: tensor for file in files for name, tensor in load_file(file, DEVICE).items()}


@contextlib.contextmanager
def with_fastsafetensors(files: list[Path]) -> Iterator[Tensors]:
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(file) for file in files], device=DEVICE, nogds=True) as opened:
        names = opened.keys()
        yield {name: opened.get_tensor(name) for name in names}


@contextlib.contextmanager
def with_kvikio(files: list[Path]) -> Iterator[Tensors]:
    import kvikio.defaults

    kvikio.defaults.set({"num_threads": READ_THREADS, "compat_mode": kvikio.CompatMode.ON})
    tensors, reads = {}, []
    with contextlib.ExitStack() as stack:
        for path in files:
            start, file = data_start(path), stack.enter_context(kvikio.CuFile(path))
            with path.open("rb") as plain:
                header = json.loads(plain.read(start)[8:])
            for name in header.keys() - {"__metadata__"}:
                tensor = torch.empty(header[name]["shape"], dtype=torch.bfloat16, device=DEVICE)
                tensors[name], offset = tensor, start + header[name]["data_offsets"][0]
                reads.append(file.pread(tensor.view(torch.uint8), file_offset=offset))
        for read in reads:
            read.get()
    yield tensors


@contextlib.contextmanager
def drive_alone(files: list[Path]) -> Iterator[Tensors]:
    def read(thread: int) -> None:
        with mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            for path in files:
                descriptor, stride = os.open(path, os.O_DIRECT), READ_THREADS * READ_BYTES
                for offset in range(thread * READ_BYTES, path.stat().st_size, stride):
                    os.preadv(descriptor, [buffer], offset)
                os.close(descriptor)

    with ThreadPoolExecutor(READ_THREADS) as pool:
        list(pool.map(read, range(READ_THREADS)))
    yield {}


def sample(load: Loader, files: list[Path], expected: Tensors) -> Sample:
    """Times one load, after emptying torch's allocator and (except on tmpfs) the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    gc.collect()
    torch.cuda.empty_cache()
    size, cpu, start = sum(path.stat().st_size for path in files), time.process_time(), time.time()
    with load(files) as tensors:
        torch.cuda.synchronize()
        measured = Sample(size / (time.time() - start), (time.process_time() - cpu) / size * 1e9)
        for name in expected if load is not drive_alone else ():
            if not torch.equal(tensors[name], expected[name]):
                sys.exit(f"{load.__name__} gave a wrong {name}")
            tensors[name].zero_()
    return measured


def main() -> None:
    parser = report_options(__doc__, size="8GiB", pairs=3)
    option = parser.add_argument
    option("--directory", type=Path, default=Path("."), help="on the drive to measure (.)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        skip("there is no GPU")
    report = Report(options)
    peers: dict[str, Loader] = {"the drive alone": drive_alone, "safetensors": with_safetensors}
    for name, loader in [("fastsafetensors", with_fastsafetensors), ("kvikio", with_kvikio)]:
        if importlib.util.find_spec(name):
            peers[name] = loader
        else:
            report.log(f"skipped: {name} is not installed")
    with scratch([options.directory]) as [directory]:
        files = write_checkpoint(directory, options.size)
        with with_safetensors(files) as expected:
            run = functools.partial(sample, files=files, expected=expected)
            sides = {name: functools.partial(run, loader) for name, loader in peers.items()}
            work = f"{options.size / GIB:g} GiB from {options.directory}"
            report.compare(work, functools.partial(run, with_tutti), sides)
    report.finish()


if __name__ == "__main__":
    run_script(main)
