#!/usr/bin/env python3
"""Compares the erasure backend with striping over the same drives, in interleaved pairs.

It also reports the rate of a rebuild, the space taken beyond parity, and peak memory.
"""

import argparse
import contextlib
import dataclasses
import json
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import runs
import slow_drives
from runs import KIB, MIB, Case, Sample, Setup

READS = [Case("read", MIB, 16), Case("read", 32 * KIB, scattered=True)]
OTHERS = [Case("randread", 4 * KIB, 64), Case("randwrite", 4 * KIB, 64), Case("write", MIB, 16)]


@contextlib.contextmanager
def backend(setup: Setup, parity: int, lost: int = 0) -> Iterator[tuple[Setup, str]]:
    """Makes a backend and removes its first `lost` drives. Yields its setup and an object's URI."""
    with runs.scratch(setup.directories) as parents:
        drives, config = [parent / "drive" for parent in parents], parents[0] / "tutti.yaml"
        for drive in drives:
            drive.mkdir()
        uri = f"{runs.write_config(config, drives, parity)}://object"
        runs.run([setup.tutti, "ls", "-c", config])
        for drive in drives[:lost]:
            shutil.rmtree(drive)
        yield dataclasses.replace(setup, directories=drives, config=config), uri


def io_sample(setup: Setup, case: Case, parity: int, lost: int = 0) -> Sample:
    with backend(setup, parity, lost) as (created, _):
        return runs.tutti_sample(created, case)


def put_sample(setup: Setup, source: Path, parity: int) -> Sample:
    """Times a whole `tutti put` of a new object, with its flush."""
    with backend(setup, parity) as (created, uri):
        start = time.monotonic()
        used = runs.run_with_rusage([setup.tutti, "put", "-c", created.config, source, uri])
        seconds = time.monotonic() - start
    cpu_seconds = used.ru_utime + used.ru_stime
    return Sample(setup.size / seconds, cpu_seconds / setup.size * 1e9)


def rebuild_figures(setup: Setup, source: Path, parity: int) -> dict[str, float]:
    """Stores `source`, and rebuilds it onto as many new drives as there is parity."""
    size, width = source.stat().st_size, len(setup.directories)
    with backend(setup, parity) as (created, uri):
        put = runs.run_with_rusage([setup.tutti, "put", "-c", created.config, source, uri])
        get = runs.run_with_rusage([setup.tutti, "get", "-c", created.config, uri, "/dev/null"])
        overhead = runs.disk_use(created.directories) / (size * width / (width - parity)) - 1
        command: list[object] = [setup.tutti, "rebuild", "--json", "-c", created.config]
        for drive in created.directories[:parity]:
            shutil.rmtree(drive)
            drive.mkdir()
            command.append(f"--replace={drive}")
        rebuild = json.loads(runs.run(command))[0]
    return {
        "object_bytes": size,
        "space_beyond_parity": overhead,
        "put_resident_bytes": put.ru_maxrss * KIB,
        "get_resident_bytes": get.ru_maxrss * KIB,
        "rebuild_bytes_per_second": rebuild["bytes_done"] / rebuild["seconds"],
    }


def parse_arguments() -> argparse.Namespace:
    parser = runs.tutti_options(__doc__, size="1GiB")
    option = parser.add_argument
    option("--directory", type=Path, action="append", help="a drive; repeat it (six times .)")
    option("--parity", type=int, default=2, help="how many of the drives may be lost (2)")
    option("--rate", type=runs.byte_size, help="use loop devices of this many bytes a second")
    option("--brief", action="store_true", help="leave out small requests and overwrites")
    options = runs.parse(parser)
    options.directory = options.directory or [Path()] * 6
    if not 0 < 2 * options.parity < len(options.directory):
        parser.error("--parity must be at least 1, and less than half the number of drives")
    return options


def compare(options: argparse.Namespace, drives: list[Path]) -> None:
    setup = Setup(options.tutti, drives, options.size, options.seconds, threads=1)
    parity, report, rebuilds = options.parity, runs.Report(options), []
    cases = [(case, 0) for case in READS + OTHERS * (not options.brief)]
    cases += [(case, parity) for case in READS]
    for case, lost in cases:
        ours, peer = (partial(io_sample, setup, case, *side) for side in [(parity, lost), (0, 0)])
        report.compare(f"{case}{f', {lost} drives lost' * bool(lost)}", ours, {"striping": peer})
    with runs.scratch([Path("/dev/shm")]) as (directory,):
        source = directory / "source"
        runs.write_random_file(source, setup.size)
        put = partial(put_sample, setup, source)
        report.compare("fresh writes", partial(put, parity), {"striping": partial(put, 0)})
        for size in (setup.size, 4 * setup.size):
            runs.write_random_file(source, size)
            rebuilds.append(figures := rebuild_figures(setup, source, parity))
            report.log(
                f"An object of {size / MIB:.0f} MiB: "
                f"{figures['space_beyond_parity']:.2%} of space beyond parity, "
                f"put in {figures['put_resident_bytes'] / MIB:.0f} MiB, "
                f"got in {figures['get_resident_bytes'] / MIB:.0f} MiB, "
                f"rebuilt at {figures['rebuild_bytes_per_second'] / 1e9:.2f} GB/s"
            )
    report.finish(upkeep=rebuilds)


def main() -> None:
    options = parse_arguments()
    if options.rate:
        size = 4 * options.size + 256 * MIB
        with slow_drives.make(len(options.directory), size, options.rate) as drives:
            compare(options, drives)
    else:
        compare(options, options.directory)


if __name__ == "__main__":
    runs.run_script(main)
