#!/usr/bin/env python3
"""Measures tutti-seal. Build it first, with `cargo build --release -p tutti-seal`.

labels   CPU time for each label, I/O included, against --reference
scaling  PC1 on all the CPUs, against one
trees    PC2's Poseidon hashing, against --neptune
memory   the peak of a whole run, at 8 MiB and at --size
"""

import argparse
import json
import os
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from runs import (
    MIB,
    RELEASE,
    Report,
    Sample,
    byte_size,
    report_options,
    run,
    run_script,
    scratch,
    skip,
)

NODE_BYTES = 32


def proof(size: str) -> list[str]:
    return ["--proof", f"StackedDrg{size}V1_1"]


def pc1_flags(options: argparse.Namespace) -> list[object]:
    return ["--sectors", options.sectors, "--cache", options.cache]


def label_sample(options: argparse.Namespace, prefix: list[object], *flags: object) -> Sample:
    with scratch([options.directory]) as [directory]:
        command = [*prefix, options.seal, "bench", "labels", "--json", "--scratch", directory]
        figures = json.loads(run([*command, *proof(options.size), *pc1_flags(options), *flags]))
    rate = options.sectors * NODE_BYTES * 1e9 / figures["ns_per_node"]
    return Sample(rate, figures["cpu_ns_per_label"] / NODE_BYTES)


def peer_figure(command: str) -> float:
    return float(run(shlex.split(command)).split()[0])


def labels(options: argparse.Namespace, report: Report) -> None:
    if not options.reference:
        skip("the case `labels` needs --reference")
    # Workers of 16 sectors take the least CPU time. With more workers, a batch ends sooner.
    workers = -(-options.sectors // 16)
    report.compare(
        f"{options.sectors} sectors of {options.size}; a label takes 32 ns for each CPU s/GB",
        lambda: label_sample(options, [], "--threads", workers),
        {"the reference": lambda: Sample(0, peer_figure(options.reference) / NODE_BYTES)},
    )


def scaling(options: argparse.Namespace, report: Report) -> None:
    def alone(cpu: int) -> Sample:
        return label_sample(options, ["taskset", "-c", cpu])

    def separately() -> Sample:
        """Nothing is shared or waited for, so this is the most that these CPUs can give."""
        with ThreadPoolExecutor(len(cpus)) as pool:
            return Sample(sum(one.bytes_per_second for one in pool.map(alone, cpus)), 0)

    cpus = os.sched_getaffinity(0)
    report.compare(
        f"{options.sectors} sectors of {options.size} on {len(cpus)} CPUs",
        lambda: label_sample(options, []),
        {"one": lambda: alone(max(cpus)), "a separate batch on each": separately},
    )


def trees(options: argparse.Namespace, report: Report) -> None:
    if not options.neptune:
        skip("the case `trees` needs --neptune")
    command = [options.seal, "bench", "trees", "--json", "--gpu", 0, "--seconds", 2]
    report.compare(
        "Trees C and R last of 32 GiB sectors",
        lambda: Sample(json.loads(run(command))["nodes_per_second"] * NODE_BYTES, 0),
        {"neptune": lambda: Sample(peer_figure(options.neptune) * NODE_BYTES, 0)},
    )


def memory(options: argparse.Namespace, report: Report) -> None:
    for size in ["8MiB", options.size]:
        with scratch([options.directory]) as [directory]:
            command = [options.seal, "run", "--out", directory, *proof(size), *pc1_flags(options)]
            quiet: list[Any] = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
            words, start = list(map(str, command)), time.monotonic()
            _, status, used = os.wait4(
                os.posix_spawn(words[0], words, os.environ, file_actions=quiet), 0
            )
        if status != 0:
            raise SystemExit("tutti-seal failed")
        peak, seconds = used.ru_maxrss * 1024, time.monotonic() - start
        report.rows.append({"work": size, "peak_bytes": peak, "seconds": seconds})
        report.log(f"{options.sectors} sectors of {size}: {peak / MIB:.0f} MiB, {seconds:.1f} s")


CASES = {case.__name__: case for case in [labels, scaling, trees, memory]}


def main() -> None:
    parser = report_options(__doc__, None, pairs=3)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    option = parser.add_argument
    option("cases", nargs="+", choices=CASES)
    option("--seal", type=Path, default=RELEASE.with_name("tutti-seal"), help="the binary")
    option("--directory", type=Path, default=Path(), help="for layers and sectors (this one)")
    option("--size", choices=["8MiB", "512MiB"], default="512MiB", help="of a sector (512MiB)")
    option("--sectors", type=int, default=32, help="in the batch (32)")
    option("--cache", type=byte_size, default=2048 * MIB, help="tutti-seal's (2GiB)")
    option("--reference", help="a command that prints the reference's CPU ns for each label")
    option("--neptune", help="a command that prints the nodes that neptune does in a second")
    options = parser.parse_args()
    report = Report(options)
    for name in options.cases:
        CASES[name](options, report)
    report.finish()


if __name__ == "__main__":
    run_script(main)
