"""The comparisons of compare.py that fill GPU memory. Their peers are in gpu_peers.cu."""

import dataclasses
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import runs
from runs import KIB, MIB, Case, Report, Sample, Setup, Side

CASES = ["gpu-memfs", "gpu-tmpfs", "gpu-disk", "gpu-random"]
BLOCK_BYTES = [4 * KIB, 32 * KIB, 512 * KIB]
CUFILE_THREADS = [1, 4, 8, 16, 32, 64]
DEVICE = ["--memory", "device"]


def peer_sample(command: Sequence[object]) -> Sample:
    return Sample(*map(float, runs.run(command).split()[-2:]))


def against_copy(
    report: Report, setup: Setup, peers: Path, name: str, case: Case, *flags: str
) -> None:
    copy = partial(peer_sample, [peers, "copy", case.rw, setup.size, setup.seconds])
    ours = partial(runs.tutti_sample, setup, case, [*DEVICE, *flags])
    report.compare(f"{name} and GPU, {case}", ours, {"one pinned copy": copy})


def memfs(report: Report, setup: Setup, peers: Path) -> None:
    config = peers.with_name("memfs.yaml")
    config.write_text(runs.memfs_config(setup.size))
    setup = dataclasses.replace(setup, config=config)
    for rw in ("read", "write"):
        for size in BLOCK_BYTES:
            against_copy(report, setup, peers, "memfs", Case(rw, size, scattered=True))
    replayed = Case("read", 4 * KIB, scattered=True)
    against_copy(report, setup, peers, "Replays between memfs", replayed, "--prepared")


def tmpfs(report: Report, setup: Setup, peers: Path) -> None:
    setup = dataclasses.replace(setup, directories=[Path("/dev/shm")])
    for size in BLOCK_BYTES:
        against_copy(report, setup, peers, "tmpfs", Case("read", size, scattered=True))
    with runs.scratch(setup.directories) as (directory,):
        runs.write_random_file(directory / "file", setup.size)
        command = [peers, "pwrite", directory / "file", setup.size, setup.seconds]
        case = Case("write", 4 * KIB, scattered=True)
        ours = partial(runs.tutti_sample, setup, case, DEVICE)
        peer = {"16 threads of pwrite": partial(peer_sample, command)}
        report.compare(f"GPU and tmpfs, {case}", ours, peer)


def cufile_sides(
    report: Report, setup: Setup, peers: Path, file: Path, case: Case
) -> dict[str, Side]:
    """Each of cuFile's interfaces at its best thread count, from a short trial of each."""
    order = "random" if case.rw == "randread" else "sequential"
    sides: dict[str, Side] = {}
    for mode, name in [("threads", "cuFileRead"), ("batch", "cuFile's batches")]:
        rates = {}
        for threads in CUFILE_THREADS[:3] if mode == "batch" else CUFILE_THREADS[2:]:
            command: list[object] = ["timeout", 10, peers, mode, file, setup.size]
            command += [0.3, case.block_bytes, threads, order]
            words = list(map(str, command))
            trial = subprocess.run(words, check=False, capture_output=True, text=True)
            if trial.returncode == 0:
                rates[threads] = float(trial.stdout.split()[-2])
        if not rates:
            report.log(f"{name}: {trial.stderr.strip()}")
            continue
        best = max(rates, key=rates.__getitem__)
        command = [peers, mode, file, setup.size, setup.seconds, case.block_bytes, best, order]
        sides[f"{name} on {best} threads"] = partial(peer_sample, command)
    return sides


def disk(report: Report, setup: Setup, peers: Path, rw: str) -> None:
    with runs.scratch(setup.directories[:1]) as (directory,):
        runs.write_random_file(directory / "file", setup.size)
        for case in (Case(rw, size, scattered=True) for size in BLOCK_BYTES):
            sides = cufile_sides(report, setup, peers, directory / "file", case)
            # The drive's best rate: with large reads, or deep queues where blocks cannot merge.
            host = Case(rw, MIB, 16) if rw == "read" else Case(rw, case.block_bytes, 256)
            sides[f"host memory, {host}"] = partial(runs.tutti_sample, setup, host)
            ours = partial(runs.tutti_sample, setup, case, DEVICE)
            report.compare(f"Disk and GPU, {case}", ours, sides)


def compare(report: Report, setup: Setup, cases: Sequence[str]) -> None:
    if not cases:
        return
    if not (shutil.which("nvcc") and shutil.which("nvidia-smi")):
        report.log(f"{', '.join(cases)}: skipped, as they need a GPU and the CUDA toolkit")
        return
    with tempfile.TemporaryDirectory(prefix="tutti-compare-") as folder:
        peers, source = Path(folder, "gpu_peers"), Path(__file__).with_name("gpu_peers.cu")
        runs.run(["nvcc", "-O2", "-o", peers, source, "-lcufile"])
        if "gpu-memfs" in cases:
            memfs(report, setup, peers)
        if "gpu-tmpfs" in cases:
            tmpfs(report, setup, peers)
        for name, rw in [("gpu-disk", "read"), ("gpu-random", "randread")]:
            if name in cases:
                disk(report, setup, peers, rw)
