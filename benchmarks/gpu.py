"""The comparisons of compare.py that fill GPU memory. Their peers are in gpu_peers.cu."""

import dataclasses
import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import runs
from runs import KIB, MIB, Case, Sample, Setup, Side, Table

CASES = ["gpu-memfs", "gpu-tmpfs", "gpu-disk", "gpu-random"]
BLOCK_BYTES = [4 * KIB, 32 * KIB, 512 * KIB]
CUFILE_THREADS = [1, 4, 8, 16, 32, 64]
DEVICE = ["--memory", "device"]


def peer_sample(command: Sequence[object]) -> Sample:
    return Sample(*map(float, runs.run(command).split()[-2:]))


def against_copy(
    table: Table, setup: Setup, peers: Path, name: str, case: Case, *flags: str
) -> None:
    copy = partial(peer_sample, [peers, "copy", case.rw, setup.size, setup.seconds])
    ours = partial(runs.tutti_sample, setup, case, [*DEVICE, *flags])
    table.compare(f"{name} and GPU, {case}", ours, {"one pinned copy": copy})


def memfs(table: Table, setup: Setup, peers: Path) -> None:
    parts = {"resource": "ram", "resolver": "names", "datapath": "copy"}
    storage = {
        "resources": [{"id": "ram", "type": "memory", "config": {"capacity_bytes": setup.size}}],
        "resolvers": [{"id": "names", "type": "memfs", "scheme": "memfs"}],
        "datapaths": [{"id": "copy", "type": "memfs"}],
        "backends": [{"id": "scratch", "contract": "memfs", **parts}],
    }
    config = peers.with_name("memfs.yaml")
    config.write_text(json.dumps({"storage": storage}))
    setup = dataclasses.replace(setup, config=config)
    for case in (
        Case(rw, size, scattered=True) for rw in ("read", "write") for size in BLOCK_BYTES
    ):
        against_copy(table, setup, peers, "memfs", case)
    against_copy(
        table,
        setup,
        peers,
        "Replays between memfs",
        Case("read", 4 * KIB, scattered=True),
        "--prepared",
    )


def cufile_sides(
    table: Table, setup: Setup, peers: Path, file: Path, case: Case
) -> dict[str, Side]:
    """Each of cuFile's interfaces at its best thread count, from a short trial of each."""
    order = "random" if case.rw == "randread" else "sequential"
    sides: dict[str, Side] = {}
    for mode, name in [("threads", "cuFileRead"), ("batch", "cuFile's batches")]:
        rates = {}
        for threads in CUFILE_THREADS[:3] if mode == "batch" else CUFILE_THREADS[2:]:
            command: list[object] = ["timeout", 10, peers, mode, file, setup.size]
            command += [0.3, case.block_bytes, threads, order]
            trial = subprocess.run(
                list(map(str, command)), check=False, capture_output=True, text=True
            )
            if trial.returncode == 0:
                rates[threads] = float(trial.stdout.split()[-2])
        if not rates:
            table.say(f"{name}: {trial.stderr.strip()}")
            continue
        best = max(rates, key=rates.__getitem__)
        command = [peers, mode, file, setup.size, setup.seconds, case.block_bytes, best, order]
        sides[f"{name} on {best} threads"] = partial(peer_sample, command)
    return sides


def disk(table: Table, setup: Setup, peers: Path, rw: str) -> None:
    with runs.scratch(setup.directories[:1]) as (directory,):
        runs.write_noise(directory / "file", setup.size)
        for case in (Case(rw, size, scattered=True) for size in BLOCK_BYTES):
            sides = cufile_sides(table, setup, peers, directory / "file", case)
            # What the drive gives at best, or for blocks that cannot be merged.
            host = Case(rw, MIB, 16) if rw == "read" else Case(rw, case.block_bytes, 256)
            sides[f"host memory, {host}"] = partial(runs.tutti_sample, setup, host)
            table.compare(
                f"Disk and GPU, {case}", partial(runs.tutti_sample, setup, case, DEVICE), sides
            )


def compare(table: Table, setup: Setup, cases: Sequence[str]) -> None:
    if not cases:
        return
    if not (shutil.which("nvcc") and shutil.which("nvidia-smi")):
        table.say(f"{', '.join(cases)}: skipped, as they need a GPU and the CUDA toolkit")
        return
    with tempfile.TemporaryDirectory(prefix="tutti-compare-") as folder:
        peers, source = Path(folder, "gpu_peers"), Path(__file__).with_name("gpu_peers.cu")
        runs.run(["nvcc", "-O2", "-o", peers, source, "-lcufile"])
        if "gpu-memfs" in cases:
            memfs(table, setup, peers)
        if "gpu-tmpfs" in cases:
            on_tmpfs = dataclasses.replace(setup, directories=[Path("/dev/shm")])
            for size in BLOCK_BYTES:
                against_copy(table, on_tmpfs, peers, "tmpfs", Case("read", size, scattered=True))
        for name, rw in [("gpu-disk", "read"), ("gpu-random", "randread")]:
            if name in cases:
                disk(table, setup, peers, rw)
