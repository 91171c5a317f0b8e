#!/usr/bin/env python3
"""Compares tutti with fio, or its GPU batches with its host batches, in interleaved pairs.

Machines are noisy, so each result is the median of the pairs' ratios, with their range. It also
measures the peak memory of `tutti put` and `tutti get`. Use a release build on a quiet machine.
"""

import argparse
import contextlib
import filecmp
import functools
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SKIPPED = 77
# `tutti bench` measures two rounds, so its peer does too.
ROUNDS = 2
# tutti's buffers are on transparent huge pages, which can double the rate of large transfers. fio
# has no flag for those, but with this glibc 2.35 and later ask for them in `malloc`.
HUGE_PAGES = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]


@dataclass(frozen=True)
class Case:
    rw: str
    block_bytes: int
    depth: int = 0

    def __str__(self) -> str:
        depth = f", depth {self.depth}" if self.depth else ""
        return f"{self.block_bytes // KIB} KiB {self.rw}{depth}"


FIO_CASES = [Case("randread", 4 * KIB, 64), Case("read", MIB, 16), Case("write", MIB, 16)]
GPU_CASES = [Case("read", size * KIB) for size in (4, 32, 512)] + [Case("write", 32 * KIB)]


@dataclass(frozen=True)
class Setup:
    tutti: Path
    directories: list[Path]
    size: int
    seconds: float
    threads: int


def run(command: Sequence[object]) -> str:
    """Runs a command to its end. If this script is stopped, the command gets to clean up."""
    with subprocess.Popen(
        [str(part) for part in command], stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            output = job.communicate()[0]
        except BaseException:
            job.terminate()
            job.wait()
            raise
    if job.returncode != 0:
        print(f"{command[0]} exited with {job.returncode}", file=sys.stderr)
        sys.exit(SKIPPED if job.returncode == SKIPPED else 1)
    return output


@contextlib.contextmanager
def scratch(parents: Sequence[Path]) -> Iterator[list[Path]]:
    with contextlib.ExitStack() as stack:
        made = (tempfile.TemporaryDirectory(prefix="tutti-compare-", dir=p) for p in parents)
        yield [Path(stack.enter_context(directory)).resolve() for directory in made]


def tutti_rate(setup: Setup, case: Case, flags: Sequence[object]) -> float:
    command: list[object] = [setup.tutti, "bench", "io", "--json", "--rw", case.rw, *flags]
    command += ["--block-size", case.block_bytes, "--size", setup.size, "--seconds", setup.seconds]
    command += [f"--directory={directory}" for directory in setup.directories]
    return float(json.loads(run(command))["summary"]["bytes_per_second"])


def fio_round(setup: Setup, case: Case) -> float:
    """Like a round of tutti's: new files, written first, and a warm-up a third as long."""
    with scratch(setup.directories) as directories:
        # fio splits its list of files at colons, so it gets links with plain names.
        links = [directories[0] / f"drive{index}" for index in range(len(directories))]
        for link, directory in zip(links, directories, strict=True):
            link.symlink_to(directory)
        file_bytes = setup.size // setup.threads // len(links) // MIB * MIB
        shared = ["fio", "--output-format=json", "--ioengine=io_uring", "--direct=1", "--thread"]
        shared += ["--group_reporting", f"--size={file_bytes * len(links)}"]
        jobs = []
        for thread in range(setup.threads):
            files = ":".join(f"{link.name}/job{thread}" for link in links)
            jobs += [f"--name=job{thread}", f"--filename={files}"]
        fill = ["--rw=write", "--bs=1M", "--iodepth=8", "--refill_buffers", "--end_fsync=1"]
        timed = [f"--rw={case.rw}", f"--bs={case.block_bytes}", f"--iodepth={case.depth}"]
        timed += ["--fixedbufs", "--registerfiles", "--time_based", "--norandommap"]
        timed += [f"--iodepth_batch_{step}={case.depth}" for step in ("submit", "complete_max")]
        timed += [f"--runtime={round(setup.seconds * 1000)}ms"]
        timed += [f"--ramp_time={round(setup.seconds * 1000 / 3)}ms"]
        with contextlib.chdir(directories[0]):
            run(shared + fill + jobs)
            output = run(HUGE_PAGES + shared + timed + jobs)
    # Notes may come before the JSON.
    job = json.loads(output[output.index("{") :])["jobs"][0]
    return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])


def fio_rate(setup: Setup, case: Case) -> float:
    return statistics.mean(fio_round(setup, case) for _ in range(ROUNDS))


def interleave(ours: Callable[[], float], peer: Callable[[], float], pairs: int) -> dict[str, Any]:
    rates: list[list[float]] = [[], []]
    for pair in range(pairs):
        # Taking turns to go first keeps a drifting drive from favouring one side.
        for side in (pair % 2, 1 - pair % 2):
            rates[side].append((ours, peer)[side]())
    ratios = [mine / theirs for mine, theirs in zip(*rates, strict=True)]
    return {
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "bytes_per_second": statistics.median(rates[0]),
        "peer_bytes_per_second": statistics.median(rates[1]),
    }


def compare(setup: Setup, pairs: int, gpu: int | None) -> Iterator[dict[str, Any]]:
    for case in FIO_CASES if gpu is None else GPU_CASES:
        ours = functools.partial(tutti_rate, setup, case)
        if gpu is None:
            flags = ["--depth", case.depth, "--threads", setup.threads]
            peer = functools.partial(fio_rate, setup, case)
        else:
            flags = ["--memory", "device", "--gpu", gpu]
            peer = functools.partial(ours, ["--batch"])
        yield {"case": str(case), **interleave(functools.partial(ours, flags), peer, pairs)}


def config(drives: Sequence[Path]) -> tuple[str, str]:
    """The scheme of a backend on `drives`, and its config."""
    scheme, resolver, datapath, contract = (
        ("file", "local-file", "local-nvme", "ext4-local-nvme")
        if len(drives) == 1
        else ("striped", "striped-file", "striped-local-nvme", "striped-local-nvme")
    )
    provider = {"type": "directory", "paths": [str(drive) for drive in drives]}
    parts = {"resource": "drives", "resolver": "names", "datapath": "io"}
    storage = {
        "resources": [{"id": "drives", "type": "nvme", "provider": provider}],
        "resolvers": [{"id": "names", "type": resolver, "scheme": scheme}],
        "datapaths": [{"id": "io", "type": datapath}],
        "backends": [{"id": "scratch", "contract": contract, **parts}],
    }
    return scheme, json.dumps({"storage": storage}, ensure_ascii=False)


def peak_resident_bytes(command: Sequence[object]) -> int:
    """The kernel starts a child's count at this script's own, so the figure may be that high."""
    arguments = [str(part) for part in command]
    _, status, usage = os.wait4(os.posix_spawn(arguments[0], arguments, os.environ), 0)
    if status != 0:
        sys.exit(f"tutti {arguments[1]} failed")
    return usage.ru_maxrss * KIB


def transfer_memory(setup: Setup, size: int) -> dict[str, int]:
    with scratch(setup.directories) as drives:
        source, copy, yaml = (drives[0] / name for name in ("source", "copy", "tutti.yaml"))
        scheme, text = config(drives)
        yaml.write_text(text, encoding="utf-8")
        with source.open("wb") as file:
            for start in range(0, size, MIB):
                file.write(os.urandom(min(MIB, size - start)))
        uri = f"{scheme}://object"
        put = peak_resident_bytes([setup.tutti, "put", "-c", yaml, source, uri])
        get = peak_resident_bytes([setup.tutti, "get", "-c", yaml, uri, copy])
        if not filecmp.cmp(source, copy, shallow=False):
            sys.exit("the file that came back differs from the one that was stored")
    return {"file_bytes": size, "put_resident_bytes": put, "get_resident_bytes": get}


def byte_size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])(?:iB)?)?", text)
    if not match:
        raise argparse.ArgumentTypeError("write a size such as 64MiB")
    return int(match[1]) * {None: 1, "K": KIB, "M": MIB, "G": GIB}[match[2]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    release = Path(__file__).resolve().parent.parent / "target/release/tutti"
    option("--tutti", type=Path, default=release, help="the binary (target/release/tutti)")
    option("--directory", type=Path, action="append", help="a drive; repeat it to stripe (.)")
    option("--pairs", type=int, default=5, help="runs of each side for each case (5)")
    option("--size", type=byte_size, default=GIB, help="bytes stored (1GiB)")
    option("--seconds", type=float, default=3.0, help="of each round (3)")
    option("--threads", type=int, default=1, help="on each side, against fio (1)")
    option("--gpu", type=int, nargs="?", const=0, metavar="ID", help="device against host batches")
    option("--file-size", type=byte_size, help="for put and get; 0 skips (4GiB, or 0 with --gpu)")
    option("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    options.directory = options.directory or [Path()]
    if options.file_size is None:
        options.file_size = 4 * GIB if options.gpu is None else 0
    if min(options.pairs, options.threads) < 1 or not options.seconds > 0:
        parser.error("--pairs, --threads and --seconds must be above 0")
    if options.size < MIB * options.threads * len(options.directory):
        parser.error("--size must give each thread at least 1MiB on each drive")
    if not options.tutti.is_file():
        parser.error(f"{options.tutti} is missing; run `cargo build --release`, or pass --tutti")
    for directory in options.directory:
        if not directory.is_dir():
            parser.error(f"{directory} is not a directory")
        # The source, the object and the copy exist at once.
        if shutil.disk_usage(directory).free < max(options.size, 3 * options.file_size):
            parser.error(f"{directory} lacks the space; lower --size or --file-size")
    return options


def main() -> None:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if options.gpu is None and not shutil.which("fio"):
        print("skipped: fio is not installed", file=sys.stderr)
        sys.exit(SKIPPED)
    setup = Setup(
        options.tutti.resolve(), options.directory, options.size, options.seconds, options.threads
    )
    peer = run(["fio", "--version"]).strip() if options.gpu is None else "host memory"
    report: dict[str, Any] = {"peer": peer, "cases": []}
    say = functools.partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    say(f"Against {peer}: medians of {options.pairs} pairs, and the range of the ratios")
    for result in compare(setup, options.pairs, options.gpu):
        report["cases"].append(result)
        say(
            f"{result['case']:<26}{result['bytes_per_second'] / 1e9:7.3f} GB/s against "
            f"{result['peer_bytes_per_second'] / 1e9:7.3f}: {result['ratio']:.2f} x "
            f"({min(result['ratios']):.2f} to {max(result['ratios']):.2f})"
        )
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
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        sys.exit(f"error: {error}")
