#!/usr/bin/env python
"""Measures a store that processes share, and one on several drives. Every get is verified.

attached  An attached process's gets and puts against the owner's
lookups   Looking up 1,000 keys in an attached process against in the owner
drives    One long prefix on four rate-limited drives against one (needs root)
loss      The hits that are left after losing one drive of four, and after one recompute
keys      The time to open and to hand over a store of many keys, and its memory
"""

import argparse
import contextlib
import functools
import mmap
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import slow_drives
import tutti_storage as tutti
from runs import KIB, MIB, Report, Sample, byte_size, report_options, run_script, scratch

VALUE_SIZES = {"64 KiB": 64 * KIB, "2 MiB": 2 * MIB}
LAYERS, SIZE_MIN = 16, 32 * MIB
LOOKUP_KEYS, LOOKUP_ROUNDS, LOOKUP_STORE_KEYS = 1000, 200, 100_000
TINY_VALUE_BYTES, TINY_BATCH_KEYS = 16, 10_000
DRIVES, PREFIX_BLOCKS = 4, 1000
PATIENCE_SECONDS = 600

# Moves the blocks that have these numbers, and returns each one's result.
Mover = Callable[[range], list[bool]]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def hold_open(directories: Sequence[Path], capacity: int, parent: Connection) -> None:
    before, start = resident_bytes(), time.perf_counter()
    with tutti.Store(directories, capacity), contextlib.suppress(EOFError):
        parent.send((time.perf_counter() - start, resident_bytes() - before))
        parent.recv()


@dataclass(frozen=True)
class Other:
    """Another process, which has the store open and does nothing."""

    kill: Callable[[], None]
    open_seconds: float
    added_bytes: int


@contextlib.contextmanager
def other_process(directories: Sequence[Path], capacity: int) -> Iterator[Other]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=hold_open, args=(directories, capacity, theirs))
    process.start()
    theirs.close()
    try:
        yield Other(process.kill, *ours.recv())
    finally:
        ours.close()
        process.join()


@contextlib.contextmanager
def shared(directories: Sequence[Path], capacity: int, is_owner: bool) -> Iterator[tutti.Store]:
    """Opens a store that one other process has open too. The first of the two is its owner."""
    with contextlib.ExitStack() as stack:
        if not is_owner:
            stack.enter_context(other_process(directories, capacity))
        store = stack.enter_context(tutti.Store(directories, capacity))
        if is_owner:
            stack.enter_context(other_process(directories, capacity))
        if (store.stat()["processes"][0]["pid"] == os.getpid()) != is_owner:
            sys.exit("the wrong process owns the store")
        yield store


class Blocks:
    """Random values of one size in host memory, and room to get them into."""

    def __init__(self, size: int, value_bytes: int, is_paged: bool) -> None:
        self.count, self.value_bytes, self.is_paged = size // value_bytes, value_bytes, is_paged
        self.size, self.keys = self.count * value_bytes, [str(n) for n in range(self.count)]
        self.source, self.target = mmap.mmap(-1, self.size), mmap.mmap(-1, self.size)
        for _ in range(self.count):
            self.source.write(os.urandom(value_bytes))

    def mover(self, store: tutti.Store, is_put: bool) -> Mover:
        memory, step = self.source if is_put else self.target, self.value_bytes
        if self.is_paged:
            layer_bytes, shape = self.size // LAYERS, [self.count, step // LAYERS]
            starts = range(0, self.size, layer_bytes)
            layers = [memoryview(memory)[at:][:layer_bytes].cast("B", shape) for at in starts]
            cache = store.register_pages(layers)
            paged = cache.put if is_put else cache.get
            return lambda part: paged(self.keys[part.start : part.stop], list(part))
        region, plain = store.register(memory, pin=True), store.put if is_put else store.get
        values = [region[at : at + step] for at in range(0, self.size, step)]
        return lambda part: plain(self.keys[part.start : part.stop], values[part.start : part.stop])

    def put(self, store: tutti.Store, batch_bytes: int) -> Sample:
        return self.timed(self.mover(store, is_put=True), batch_bytes, store.flush)

    def get(self, store: tutti.Store, batch_bytes: int) -> Sample:
        self.target.seek(0)
        for _ in range(self.count):
            self.target.write(bytes(self.value_bytes))
        sample = self.timed(self.mover(store, is_put=False), batch_bytes, lambda: None)
        for at in range(0, self.size, MIB):
            if self.source[at : at + MIB] != self.target[at : at + MIB]:
                sys.exit("a get gave wrong bytes")
        return sample

    def timed(self, move: Mover, batch_bytes: int, finish: Callable[[], None]) -> Sample:
        numbers, batch = range(self.count), batch_bytes // self.value_bytes
        start = time.perf_counter()
        if not all(all(move(numbers[first : first + batch])) for first in numbers[::batch]):
            sys.exit("a put failed or a get missed")
        finish()
        # This process's CPU time would leave out what the owner does for it.
        return Sample(self.size / (time.perf_counter() - start), cpu_seconds_per_gb=0)


def attached(report: Report, options: argparse.Namespace) -> None:
    capacity = 2 * options.size

    def put(parent: Path, blocks: Blocks, is_owner: bool) -> Sample:
        with scratch([parent]) as folders, shared(folders, capacity, is_owner) as store:
            return blocks.put(store, options.batch)

    def get(folders: list[Path], blocks: Blocks, is_owner: bool) -> Sample:
        with shared(folders, capacity, is_owner) as store:
            return blocks.get(store, options.batch)

    def compare(work: str, side: Callable[[bool], Sample]) -> None:
        report.compare(f"{work}, attached", lambda: side(False), {"the owner": lambda: side(True)})

    for name, value_bytes in VALUE_SIZES.items():
        for kind in ("plain", "paged"):
            blocks = Blocks(options.size, value_bytes, kind == "paged")
            for parent in options.directory:
                compare(
                    f"Puts of {name}, {kind}, in {parent}", functools.partial(put, parent, blocks)
                )
                with scratch([parent]) as folders:
                    with tutti.Store(folders, capacity) as store:
                        blocks.put(store, options.batch)
                    side = functools.partial(get, folders, blocks)
                    compare(f"Gets of {name}, {kind}, in {parent}", side)


def tiny_key(number: int) -> bytes:
    """It is as long as the hash of a block of tokens."""
    return number.to_bytes(32, "little")


def fill_with_tiny_values(folders: Sequence[Path], count: int) -> int:
    """Makes a store of `count` keys, and returns its capacity."""
    capacity = 64 * MIB + count * 512
    with tutti.Store(folders, capacity) as store:
        value = store.register(bytearray(TINY_VALUE_BYTES))
        for first in range(0, count, TINY_BATCH_KEYS):
            keys = list(map(tiny_key, range(first, min(first + TINY_BATCH_KEYS, count))))
            store.put(keys, [value] * len(keys))
        if store.statistics()["keys"] != count:
            sys.exit("a put failed, or the store evicted")
    return capacity


def lookups(report: Report, options: argparse.Namespace) -> None:
    seeded, numbers = random.Random(0), range(LOOKUP_STORE_KEYS)
    batches = [
        list(map(tiny_key, seeded.sample(numbers, LOOKUP_KEYS))) for _ in range(LOOKUP_ROUNDS)
    ]

    def look_up(is_owner: bool) -> Sample:
        times_us = []
        with shared(folders, capacity, is_owner) as store:
            for batch in batches:
                start = time.perf_counter()
                present = store.contains(batch)
                times_us.append((time.perf_counter() - start) * 1e6)
                if not all(present):
                    sys.exit("a key is absent")
        return Sample(0, 0, statistics.median(times_us), statistics.quantiles(times_us, n=100)[-1])

    with scratch(options.directory[:1]) as folders:
        capacity = fill_with_tiny_values(folders, LOOKUP_STORE_KEYS)
        work = f"Looking up {LOOKUP_KEYS:,} keys, attached"
        report.compare(work, lambda: look_up(False), {"the owner": lambda: look_up(True)})


def drives(report: Report, options: argparse.Namespace) -> None:
    blocks, capacity = Blocks(options.size, VALUE_SIZES["2 MiB"], is_paged=True), 2 * options.size

    def put(parents: list[Path]) -> Sample:
        with scratch(parents) as folders, tutti.Store(folders, capacity) as store:
            return blocks.put(store, blocks.size)

    work = f"a prefix of {blocks.count} blocks on {DRIVES} drives"
    with slow_drives.make(DRIVES, 2 * capacity + 128 * MIB, options.rate) as mounts:
        report.compare(f"Put of {work}", lambda: put(mounts), {"one": lambda: put(mounts[:1])})
        with (
            scratch([*mounts, mounts[0]]) as folders,
            tutti.Store(folders[:-1], capacity) as several,
            tutti.Store(folders[-1], capacity) as one,
        ):
            for store in (several, one):
                blocks.put(store, blocks.size)
            ours, peer = (functools.partial(blocks.get, it, blocks.size) for it in (several, one))
            report.compare(f"Get of {work}", ours, {"one": peer})


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting until {what}")
        time.sleep(0.001)


def hits_after_a_loss(parent: Path, blocks: Blocks, is_running: bool) -> dict[str, float]:
    capacity, prefix = 4 * blocks.size, range(blocks.count)
    with scratch([parent]) as [root]:
        folders, away = [root / f"drive{number}" for number in range(DRIVES)], root / "away"
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(tutti.Store(folders, capacity))
            blocks.put(store, blocks.size)
            if not is_running:
                store.close()
            folders[0].rename(away)
            if not is_running:
                store = stack.enter_context(tutti.Store(folders, capacity))
            wait_until("the loss is noticed", lambda: store.statistics()["failed_drives"] == 1)
            hits = blocks.mover(store, is_put=False)(prefix)
            # An engine computes and saves everything from the first block that it lacks.
            blocks.mover(store, is_put=True)(prefix[hits.index(False) :])
            healed = blocks.mover(store, is_put=False)(prefix)
            if all(healed):
                blocks.get(store, blocks.size)
    return {"after_loss": statistics.mean(hits), "after_recompute": statistics.mean(healed)}


def loss(report: Report, options: argparse.Namespace) -> None:
    blocks = Blocks(PREFIX_BLOCKS * 64 * KIB, 64 * KIB, is_paged=True)
    report.log(f"Hits in a prefix of {PREFIX_BLOCKS:,} blocks, after losing one drive of {DRIVES}")
    for when, is_running in [("while running", True), ("before the start", False)]:
        hits = hits_after_a_loss(options.directory[0], blocks, is_running)
        report.rows.append({"work": f"Losing a drive {when}", **hits})
        report.log(
            f"  {when:<18}{hits['after_loss']:7.1%}, recomputed {hits['after_recompute']:7.1%}"
        )


def open_and_hand_over(folders: Sequence[Path], capacity: int, count: int) -> dict[str, float]:
    with other_process(folders, capacity) as owner, tutti.Store(folders, capacity) as store:
        start = time.perf_counter()
        owner.kill()
        wait_until("the store is taken over", lambda: took_over(folders))
        wait_until("the last key hits", lambda: store.contains([tiny_key(count - 1)])[0])
        seconds = time.perf_counter() - start
        if store.statistics()["keys"] != count:
            sys.exit("the handover lost keys")
    return {
        "open_seconds": owner.open_seconds,
        "handover_seconds": seconds,
        "bytes_per_key": owner.added_bytes / count,
    }


def took_over(folders: Sequence[Path]) -> bool:
    return (folders[0] / "kv.lock").read_text().startswith(f"process {os.getpid()} ")


def keys(report: Report, options: argparse.Namespace) -> None:
    with scratch(options.directory[:1] * len(options.keys)) as folders:
        stores = [
            ([folder], fill_with_tiny_values([folder], count), count)
            for folder, count in zip(folders, options.keys, strict=True)
        ]
        rounds = [[open_and_hand_over(*store) for store in stores] for _ in range(report.pairs)]
    report.log("Opening a store, taking it over from a killed owner, and the owner's memory")
    for count, samples in zip(options.keys, zip(*rounds, strict=True), strict=True):
        row = {name: statistics.median(one[name] for one in samples) for name in samples[0]}
        report.rows.append({"work": f"{count} keys", **row})
        report.log(
            f"  {count:>12,} keys: open {row['open_seconds']:.3f} s, handover "
            f"{row['handover_seconds']:.3f} s, {row['bytes_per_key']:.0f} bytes a key"
        )


CASES = {case.__name__: case for case in (attached, lookups, drives, loss, keys)}


def main() -> None:
    parser = report_options(__doc__, size="1GiB")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    option = parser.add_argument
    option("cases", nargs="+", choices=CASES, metavar="CASE", help="any of those above")
    option(
        "--directory",
        type=Path,
        action="append",
        help="for the stores; `attached` runs in each that is given, and the rest in the first (.)",
    )
    option("--batch", type=byte_size, default="16MiB", help="in each call of `attached` (16MiB)")
    option("--rate", type=byte_size, default="100MiB", help="a second, on each drive (100MiB)")
    option("--keys", type=int, action="append", help="in a store of `keys` (1000000, 10000000)")
    options = parser.parse_args()
    options.directory = options.directory or [Path(".")]
    options.keys = options.keys or [1_000_000, 10_000_000]
    if min(options.pairs, *options.keys) < 1 or options.size < SIZE_MIN or options.rate < MIB:
        parser.error(
            f"--pairs and --keys must be above 0, --size at least {SIZE_MIN // MIB}MiB, and --rate "
            "at least 1MiB"
        )
    if options.batch < max(VALUE_SIZES.values()):
        parser.error("--batch must be at least 2MiB, which is the largest value")
    report = Report(options)
    for case in options.cases:
        CASES[case](report, options)
    report.finish()


if __name__ == "__main__":
    run_script(main)
