#!/usr/bin/env python
"""Compares puts into a full store with puts into an empty one, and verifies a sample of them.

It also measures how much of a full store's capacity holds live values.
"""

import functools
import itertools
import mmap
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import tutti_storage as tutti
from runs import KIB, MIB, Report, Sample, byte_size, report_options, run_script, scratch

BLOCK_BYTES, BATCH_BYTES, POOL_BYTES = 4 * KIB, 16 * MIB, 64 * MIB
CAPACITY_MIN = 256 * MIB
TIMED_SIZES = {"64 KiB": 64 * KIB, "2 MiB": 2 * MIB}
SIZES = {"4 KiB": 4 * KIB, **TIMED_SIZES, "16 MiB": 16 * MIB}
VERIFIED_VALUES = 64

# Each key, and the slice of the pool that is its value.
Batch = dict[str, slice]


class Workload:
    """Puts values under new keys. Each value is a random slice of one pool of random bytes."""

    def __init__(self, store: tutti.Store, pool: mmap.mmap, sizes: Iterator[int]) -> None:
        self.store, self.pool, self.sizes = store, pool, sizes
        self.region = store.register(pool, pin=True)
        self.random = random.Random(0)
        self.values: Batch = {}

    def next_batch(self, least_bytes: int) -> Batch:
        batch = {}
        while least_bytes > 0:
            size, key = next(self.sizes), str(len(self.values))
            start = self.random.randrange(0, len(self.pool) - size, BLOCK_BYTES)
            batch[key] = self.values[key] = slice(start, start + size)
            least_bytes -= size
        return batch

    def put(self, total_bytes: int) -> Sample:
        """Puts at least `total_bytes`, and flushes. Only the store's calls are timed."""
        batches, size = [], 0
        while size < total_bytes:
            batch = self.next_batch(min(BATCH_BYTES, total_bytes - size))
            batches.append((list(batch), [self.region[place] for place in batch.values()]))
            size += sum(place.stop - place.start for place in batch.values())
        cpu, start = time.process_time(), time.perf_counter()
        for keys, buffers in batches:
            if not all(self.store.put(keys, buffers)):
                sys.exit("a put failed")
        self.store.flush()
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        return Sample(size / seconds, cpu / size * 1e9)

    def verify(self) -> int:
        """Reads a sample of the live values back, and returns the bytes of all of them."""
        keys = list(self.values)
        live = list(itertools.compress(keys, self.store.contains(keys)))
        if keys[-1] not in live:
            sys.exit("the newest value is absent")
        for key in self.random.sample(live, min(VERIFIED_VALUES, len(live))):
            expected = self.pool[self.values[key]]
            buffer = bytearray(len(expected))
            if self.store.get([key], [buffer]) != [True] or buffer != expected:
                sys.exit("a get missed or gave wrong bytes")
        return sum(self.values[key].stop - self.values[key].start for key in live)


def mixed_sizes() -> Iterator[int]:
    """Sizes from 4 KiB to 16 MiB, with as many in each doubling."""
    seeded = random.Random(0)
    while True:
        yield round(2 ** seeded.uniform(12, 24))


def timed_puts(directory: Path, capacity: int, pool: mmap.mmap, size: int, is_full: bool) -> Sample:
    with scratch([directory]) as [folder], tutti.Store(folder, capacity) as store:
        workload = Workload(store, pool, itertools.repeat(size))
        if is_full:
            workload.put(capacity)
        evictions = store.statistics()["evictions"]
        # Three quarters of the capacity fit an empty store with no eviction.
        sample = workload.put(capacity * 3 // 4)
        if (store.statistics()["evictions"] > evictions) != is_full:
            sys.exit("only the full store should evict; raise --capacity")
        workload.verify()
        return sample


def live_share(directory: Path, capacity: int, pool: mmap.mmap, sizes: Iterator[int]) -> float:
    with scratch([directory]) as [folder], tutti.Store(folder, capacity) as store:
        workload = Workload(store, pool, sizes)
        for _ in range(3):
            workload.put(capacity)
        return workload.verify() / capacity


def main() -> None:
    parser = report_options(__doc__, size=None)
    option = parser.add_argument
    option("--directory", type=Path, default=Path("."), help="on the drive to measure (.)")
    option("--capacity", type=byte_size, default="2GiB", help="of each store (2GiB)")
    options = parser.parse_args()
    if options.pairs < 1 or options.capacity < CAPACITY_MIN:
        parser.error(f"--pairs must be above 0, and --capacity at least {CAPACITY_MIN // MIB}MiB")
    pool = mmap.mmap(-1, POOL_BYTES)
    pool[:] = random.Random(0).randbytes(POOL_BYTES)
    report, setup = Report(options), (options.directory, options.capacity, pool)
    for name, size in TIMED_SIZES.items():
        full, empty = (functools.partial(timed_puts, *setup, size, it) for it in (True, False))
        report.compare(f"Puts of {name} into a full store", full, {"an empty one": empty})
    report.log("Live values as a share of the capacity, after three times as much was put")
    cases: dict[str, Iterator[int]] = {name: itertools.repeat(n) for name, n in SIZES.items()}
    shares = {}
    for name, sizes in {**cases, "mixed": mixed_sizes()}.items():
        shares[name] = live_share(*setup, sizes)
        report.log(f"  {name:<10}{shares[name]:10.1%}")
    report.finish(live_shares=shares)


if __name__ == "__main__":
    run_script(main)
