#!/usr/bin/env python3
"""Compares tutti with each peer that is installed, in interleaved pairs.

Machines are noisy, so each result is the median of the pairs' ratios, with their range. Use a
release build on a quiet machine.
"""

import argparse
import filecmp
import shutil
import sys
from functools import partial
from pathlib import Path

import gpu
import runs
from runs import GIB, KIB, MIB, Case, Report, Setup, byte_size, scratch

FIO_CASES = {
    "random": Case("randread", 4 * KIB, 64),
    "read": Case("read", MIB, 16),
    "write": Case("write", MIB, 16),
    "latency": Case("randread", 4 * KIB, 1),
    "scattered": Case("read", 4 * KIB, 64, scattered=True),
}
CASES = [*FIO_CASES, "priority", *gpu.CASES]


def against_fio(report: Report, setup: Setup, case: Case) -> None:
    if not shutil.which("fio"):
        report.log(f"{case}: skipped, as fio is not installed")
        return
    peer = {runs.run(["fio", "--version"]).strip(): partial(runs.fio_sample, setup, case)}
    report.compare(case, partial(runs.tutti_sample, setup, case), peer)


def priority(report: Report, setup: Setup) -> None:
    case = FIO_CASES["latency"]
    ours, peer = (
        partial(runs.tutti_sample, setup, case, ["--beside-writes", mark])
        for mark in ("background", "foreground")
    )
    report.compare(f"{case} beside background writes", ours, {"no priority": peer})


def transfer_memory(setup: Setup, size: int) -> dict[str, int]:
    with scratch(setup.directories) as drives:
        source, copy, yaml = (drives[0] / name for name in ("source", "copy", "tutti.yaml"))
        uri = f"{runs.write_config(yaml, drives)}://object"
        runs.write_random_file(source, size)
        put = runs.run_with_rusage([setup.tutti, "put", "-c", yaml, source, uri]).ru_maxrss * KIB
        get = runs.run_with_rusage([setup.tutti, "get", "-c", yaml, uri, copy]).ru_maxrss * KIB
        if not filecmp.cmp(source, copy, shallow=False):
            sys.exit("the file that came back differs from the one that was stored")
    return {"file_bytes": size, "put_resident_bytes": put, "get_resident_bytes": get}


def parse_arguments() -> argparse.Namespace:
    parser = runs.tutti_options(__doc__, size="1GiB")
    option = parser.add_argument
    option("--directory", type=Path, action="append", help="a drive; repeat it to stripe (.)")
    option("--cases", choices=CASES, nargs="*", default=CASES, help="what to compare (all)")
    option("--threads", type=int, default=1, help="on each side, against fio (1)")
    option("--file-size", type=byte_size, default=4 * GIB, help="for put and get; 0 skips (4GiB)")
    options = runs.parse(parser)
    options.directory = options.directory or [Path()]
    if options.threads < 1:
        parser.error("--threads must be above 0")
    if options.size < MIB * options.threads * len(options.directory):
        parser.error("--size must give each thread at least 1MiB on each drive")
    for directory in options.directory:
        if not directory.is_dir():
            parser.error(f"{directory} is not a directory")
        # The source, the object and the copy exist at once.
        if shutil.disk_usage(directory).free < max(options.size, 3 * options.file_size):
            parser.error(f"{directory} lacks the space; lower --size or --file-size")
    return options


def main() -> None:
    options = parse_arguments()
    setup = Setup(options.tutti, options.directory, options.size, options.seconds, options.threads)
    report = Report(options)
    for name in options.cases:
        if name in FIO_CASES:
            against_fio(report, setup, FIO_CASES[name])
        elif name == "priority":
            priority(report, setup)
    gpu.compare(report, setup, [name for name in options.cases if name in gpu.CASES])
    peaks = transfer_memory(setup, options.file_size) if options.file_size else {}
    if peaks:
        report.log(
            f"Peak resident memory for a file of {options.file_size / MIB:.0f} MiB: "
            f"put {peaks['put_resident_bytes'] / MIB:.0f} MiB, "
            f"get {peaks['get_resident_bytes'] / MIB:.0f} MiB"
        )
    report.finish(transfer=peaks)


if __name__ == "__main__":
    runs.run_script(main)
