#!/usr/bin/env python3
"""Compares striping over drives of equal, limited bandwidth with one of them. Needs root."""

import dataclasses
import functools

import runs
import slow_drives
from runs import KIB, MIB, Case, Setup

CASES = [Case(rw, MIB, 16) for rw in ("read", "write")]
CASES += [Case(rw, 32 * KIB, scattered=True) for rw in ("read", "write")]


def main() -> None:
    parser = runs.tutti_options(__doc__, size="128MiB")
    parser.add_argument("--drives", type=int, default=4, help="how many to stripe over (4)")
    parser.add_argument("--rate", type=runs.byte_size, default="100MiB", help="a second (100MiB)")
    options = runs.parse(parser)
    if options.drives < 2 or options.rate < MIB:
        parser.error("--drives must be at least 2, and --rate at least 1MiB")
    report = runs.Report(options)
    with slow_drives.make(options.drives, 2 * options.size + 128 * MIB, options.rate) as drives:
        striped = Setup(options.tutti, drives, options.size, options.seconds, threads=1)
        single = dataclasses.replace(striped, directories=drives[:1])
        for case in CASES:
            ours, peer = (functools.partial(runs.tutti_sample, s, case) for s in (striped, single))
            report.compare(f"{case} on {options.drives} drives", ours, {"one drive": peer})
    report.finish()


if __name__ == "__main__":
    runs.run_script(main)
