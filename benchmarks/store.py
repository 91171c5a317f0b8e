#!/usr/bin/env python
"""Measures a store's memory and reopening with many keys, and its disk use past its capacity."""

import argparse
import hashlib
import mmap
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import tutti_storage as tutti
from runs import KIB, MIB, byte_size, disk_use, run_script, scratch, write_config

BATCH_KEYS = 1000
# The smallest block that real models have.
VALUE_BYTES = 2112
T = TypeVar("T")


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def memory(field: str) -> int:
    [line] = [line for line in Path("/proc/self/status").read_text().split("\n") if field in line]
    return int(line.split()[1]) * KIB


def keys(numbers: range) -> list[bytes]:
    return [hashlib.sha256(b"%d" % number).digest() for number in numbers]


def values(names: list[bytes]) -> list[bytes]:
    return [name * (VALUE_BYTES // len(name)) for name in names]


def fill(directory: Path, count: int) -> tuple[float, float]:
    """Returns keys a second, and bytes of memory for each."""
    before, start = memory("RssAnon"), time.perf_counter()
    with tutti.Store(directory, "100GiB") as store:
        for first in range(0, count, BATCH_KEYS):
            names = keys(range(first, min(first + BATCH_KEYS, count)))
            if not all(store.put(names, values(names))):
                sys.exit("a put failed")
        return count / (time.perf_counter() - start), (memory("RssAnon") - before) / count


def reopen(directory: Path, count: int) -> tuple[float, float, float]:
    """Returns the seconds, and the bytes of memory for each key afterwards and at the peak."""
    before, all_before, start = memory("RssAnon"), memory("VmRSS"), time.perf_counter()
    with tutti.Store(directory, "100GiB") as store:
        seconds = time.perf_counter() - start
        kept, peak = memory("RssAnon") - before, memory("VmHWM") - all_before
        names = keys(range(0, count, 101))
        buffers = [bytearray(VALUE_BYTES) for _ in names]
        is_right = all(store.get(names, buffers)) and list(map(bytes, buffers)) == values(names)
        if not is_right or store.statistics()["keys"] != count:
            sys.exit("keys were lost")
    return seconds, kept / count, peak / count


def overfill(config: Path, capacity: int, first: int) -> tuple[int, int]:
    """Writes half the capacity. Returns the peak disk use, and the bytes of values kept."""
    chunk, most = 64 * KIB, 0
    pool = mmap.mmap(-1, 8 * MIB)
    pool[:] = os.urandom(len(pool))
    with tutti.Store(config, capacity) as store:
        region = store.register(pool, pin=True)
        chunks = [region[at : at + chunk] for at in range(0, len(pool), chunk)]
        for number in range(first, first + capacity // 2 // chunk, len(chunks)):
            if not all(store.put(keys(range(number, number + len(chunks))), chunks)):
                sys.exit("a put failed")
            most = max(most, disk_use([config.parent]))
        return most, store.statistics()["keys"] * chunk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--directory", type=Path, default=Path("."), help="on the drive to measure (.)")
    option("--keys", type=int, default=1_000_000, help="(1000000)")
    option("--capacity", type=byte_size, default="2GiB", help="of the stores to overfill (2GiB)")
    options = parser.parse_args()
    with scratch([options.directory]) as [directory]:
        rate, each = in_new_process(fill, directory, options.keys)
        print(f"{options.keys} keys: {rate:.0f} put a second, {each:.1f} bytes of memory each")
        runs = [in_new_process(reopen, directory, options.keys) for _ in range(5)]
        seconds, each, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"reopened in {seconds:.2f} s ({min(runs)[0]:.2f} to {max(runs)[0]:.2f})", end=": ")
        print(f"{each:.1f} bytes of memory each, {peak:.1f} at the peak")
    capacity = options.capacity
    for backend, count, parity in [("local", 1, 0), ("striped", 4, 0), ("erasure 4+2", 6, 2)]:
        with scratch([options.directory]) as [directory], scratch([directory] * count) as drives:
            write_config(config := directory / "config.yaml", drives, parity)
            halves = [in_new_process(overfill, config, capacity, n << 32) for n in range(6)]
        most, kept = max(halves)[0] / capacity, halves[-1][1] / capacity
        print(f"{backend}, 3 x the capacity in 6 runs: disk use {most:.2%}, values {kept:.1%}")
        if most > 1:
            sys.exit("the store outgrew its capacity")


if __name__ == "__main__":
    run_script(main)
