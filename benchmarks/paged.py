#!/usr/bin/env python
"""Moves the scattered blocks of a paged GPU cache to and from a store, and verifies them.

Gets are compared with one copy from pinned memory, and puts with the runtime's plain writes.
"""

import functools
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import tutti_storage as tutti
from runs import KIB, MIB, Report, Sample, report_options, run_script, scratch, skip

# Layers and a page's bytes: Llama-3.1-8B on one GPU, and Llama-3.1-70B on each of eight.
SHAPES = [(32, 64 * KIB), (80, 8 * KIB)]
PLAIN_FILES, PLAIN_WRITE_BYTES = 16, 512 * KIB


def timed(size: int, work: Callable[[], object]) -> Sample:
    torch.cuda.synchronize()
    cpu, start = time.process_time(), time.perf_counter()
    work()
    torch.cuda.synchronize()
    return Sample(size / (time.perf_counter() - start), (time.process_time() - cpu) / size * 1e9)


def plain_writes(directory: Path, source: torch.Tensor, files: int) -> Sample:
    """Writes one existing file, or several whose creation is timed too, as the store's is."""
    each = len(source) // files // PLAIN_WRITE_BYTES * PLAIN_WRITE_BYTES
    with scratch([directory]) as [folder], tutti.Runtime(folder) as runtime:
        region = runtime.register(source, pin=True)
        existing = [runtime.create("file://only", each)] if files == 1 else []

        def write() -> None:
            targets = existing or [runtime.create(f"file://{n}", each) for n in range(files)]
            runtime.write(
                (target, at, region[number * each + at :][:PLAIN_WRITE_BYTES])
                for at in range(0, each, PLAIN_WRITE_BYTES)
                for number, target in enumerate(targets)
            )

        return timed(each * files, write)


def measure(report: Report, directory: Path, size: int, layers: int, page_bytes: int) -> None:
    count = size // (layers * page_bytes)
    source = torch.randint(256, (layers, count, page_bytes), dtype=torch.uint8, device="cuda")
    target, size = torch.empty_like(source), source.numel()
    keys, blocks = [str(n) for n in range(count)], random.Random(0).sample(range(count), count)
    pinned = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    work = f"{layers} layers of {page_bytes // KIB} KiB pages"

    def put() -> Sample:
        with scratch([directory]) as [folder], tutti.Store(folder, 3 * size) as store:
            cache = store.register_pages(source)
            return timed(size, lambda: all(cache.put(keys, blocks)) or sys.exit("a put failed"))

    def get(cache: tutti.PagedCache, by_layer: bool) -> Sample:
        target.zero_()
        sample = timed(size, lambda: cache.submit_get(keys, blocks, by_layer=by_layer).wait())
        return sample if torch.equal(source, target) else sys.exit("a get gave wrong bytes")

    def copy() -> Sample:
        pieces = target.view(-1).split(len(pinned))
        return timed(size, lambda: [one.copy_(pinned[: len(one)], True) for one in pieces])

    plain = functools.partial(plain_writes, directory, source.view(-1))
    peers = {"plain writes to one file": 1, f"to {PLAIN_FILES} new files": PLAIN_FILES}
    report.compare(f"Put, {work}", put, {k: functools.partial(plain, n) for k, n in peers.items()})
    with scratch([directory]) as [folder], tutti.Store(folder, 3 * size) as store:
        store.register_pages(source).put(keys, blocks)
        store.flush()
        cache = store.register_pages(target)
        for name, by_layer in [("Get", False), ("Get by layer", True)]:
            ours = functools.partial(get, cache, by_layer)
            report.compare(f"{name}, {work}", ours, {"a pinned copy": copy})


def main() -> None:
    parser = report_options(__doc__, size="4GiB")
    option = parser.add_argument
    option("--directory", type=Path, default=Path("/dev/shm"), help="for the store (/dev/shm)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        skip("there is no GPU")
    report = Report(options)
    for layers, page_bytes in SHAPES:
        measure(report, options.directory, options.size, layers, page_bytes)
    report.finish()


if __name__ == "__main__":
    run_script(main)
