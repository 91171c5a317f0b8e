#!/usr/bin/env python3
"""Compares tutti with fio, or its GPU batches with its host batches, in interleaved pairs.

Machines are noisy, so each result is the median of the pairs' ratios, with their range. It also
measures the peak memory of `tutti put` and `tutti get`. Use a release build on a quiet machine.
"""

import argparse
import filecmp
import functools
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import runs
from runs import GIB, KIB, MIB, Case, Setup, byte_size, scratch

FIO_CASES = {
    "random": Case("randread", 4 * KIB, 64),
    "read": Case("read", MIB, 16),
    "write": Case("write", MIB, 16),
    "latency": Case("randread", 4 * KIB, 1),
    "scattered": Case("read", 4 * KIB, 64, scattered=True),
}
GPU_CASES = [Case("read", size * KIB, scattered=True) for size in (4, 32, 512)]
GPU_CASES += [Case("write", 32 * KIB, scattered=True)]


def compare(setup: Setup, case: Case, pairs: int, gpu: int | None) -> dict[str, Any]:
    on_host = functools.partial(runs.tutti_sample, setup, case)
    if gpu is None:
        return runs.interleave(on_host, lambda: runs.fio_sample(setup, case), pairs)
    return runs.interleave(lambda: on_host(["--memory", "device", "--gpu", gpu]), on_host, pairs)


def transfer_memory(setup: Setup, size: int) -> dict[str, int]:
    with scratch(setup.directories) as drives:
        source, copy, yaml = (drives[0] / name for name in ("source", "copy", "tutti.yaml"))
        uri = f"{runs.write_config(yaml, drives)}://object"
        runs.write_noise(source, size)
        put = runs.usage([setup.tutti, "put", "-c", yaml, source, uri]).ru_maxrss * KIB
        get = runs.usage([setup.tutti, "get", "-c", yaml, uri, copy]).ru_maxrss * KIB
        if not filecmp.cmp(source, copy, shallow=False):
            sys.exit("the file that came back differs from the one that was stored")
    return {"file_bytes": size, "put_resident_bytes": put, "get_resident_bytes": get}


def parse_arguments() -> argparse.Namespace:
    parser = runs.common_options(__doc__, size="1GiB")
    option = parser.add_argument
    option("--directory", type=Path, action="append", help="a drive; repeat it to stripe (.)")
    option("--cases", choices=FIO_CASES, nargs="*", default=FIO_CASES, help="against fio (all)")
    option("--threads", type=int, default=1, help="on each side, against fio (1)")
    option("--gpu", type=int, nargs="?", const=0, metavar="ID", help="device against host batches")
    option("--file-size", type=byte_size, help="for put and get; 0 skips (4GiB, or 0 with --gpu)")
    options = runs.parse(parser)
    options.directory = options.directory or [Path()]
    if options.file_size is None:
        options.file_size = 4 * GIB if options.gpu is None else 0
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
    if options.gpu is None and not shutil.which("fio"):
        runs.skip("fio is not installed")
    setup = Setup(options.tutti, options.directory, options.size, options.seconds, options.threads)
    peer = runs.run(["fio", "--version"]).strip() if options.gpu is None else "host memory"
    report: dict[str, Any] = {"peer": peer, "cases": []}
    say = functools.partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    say(f"Against {peer}: medians of {options.pairs} pairs, and the range of the ratios")
    for case in [FIO_CASES[name] for name in options.cases] if options.gpu is None else GPU_CASES:
        result = compare(setup, case, options.pairs, options.gpu)
        report["cases"].append({"case": str(case), **result})
        say(runs.describe(case, result))
    if options.file_size:
        report["transfer"] = peaks = transfer_memory(setup, options.file_size)
        say(
            f"Peak resident memory for a file of {options.file_size / MIB:.0f} MiB: "
            f"put {peaks['put_resident_bytes'] / MIB:.0f} MiB, "
            f"get {peaks['get_resident_bytes'] / MIB:.0f} MiB"
        )
    if options.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    runs.run_script(main)
