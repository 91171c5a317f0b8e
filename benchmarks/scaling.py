#!/usr/bin/env python3
"""Compares striping over drives of equal, limited bandwidth with one of them. Needs root.

The drives are new loop devices over files in memory, throttled in a new cgroup. All of that is
removed at the end.
"""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import runs
from runs import KIB, MIB, Case, Setup

CASES = [Case(rw, MIB, 16) for rw in ("read", "write")]
CASES += [Case(rw, 32 * KIB, scattered=True) for rw in ("read", "write")]
CGROUP_V1, CGROUP_V2 = Path("/sys/fs/cgroup/blkio"), Path("/sys/fs/cgroup")


@contextlib.contextmanager
def loop_drive(directory: Path, size: int) -> Iterator[str]:
    """Mounts a new ext4 filesystem on `directory`, and gives its device's MAJOR:MINOR."""
    image = directory.with_suffix(".img")
    with image.open("xb") as file:
        file.truncate(size)
    runs.run(["mkfs.ext4", "-q", "-b4096", "-Elazy_itable_init=0,lazy_journal_init=0", image])
    directory.mkdir()
    # A loop device that `mount` sets up goes away with the mount.
    runs.run(["mount", "-o", "loop", image, directory])
    try:
        device = directory.stat().st_dev
        yield f"{os.major(device)}:{os.minor(device)}"
    finally:
        runs.run(["umount", directory])


@contextlib.contextmanager
def throttled(devices: list[str], bytes_per_second: int) -> Iterator[None]:
    """Moves this process, and so those that it starts, into a cgroup that limits each device."""
    is_v1 = CGROUP_V1.is_dir()
    root = CGROUP_V1 if is_v1 else CGROUP_V2
    groups = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    home = next(path for _, kind, path in groups if kind == ("blkio" if is_v1 else ""))
    group = root / f"tutti-scaling-{os.getpid()}"
    group.mkdir()
    try:
        for device in devices:
            for verb in ("read", "write"):
                name = f"blkio.throttle.{verb}_bps_device" if is_v1 else "io.max"
                key = "" if is_v1 else f"{verb[0]}bps="
                (group / name).write_text(f"{device} {key}{bytes_per_second}")
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (root / home.lstrip("/") / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


def main() -> None:
    parser = runs.common_options(__doc__, size="128MiB")
    parser.add_argument("--drives", type=int, default=4, help="how many to stripe over (4)")
    parser.add_argument("--rate", type=runs.byte_size, default="100MiB", help="a second (100MiB)")
    options = runs.parse(parser)
    if options.drives < 2 or options.rate < MIB:
        parser.error("--drives must be at least 2, and --rate at least 1MiB")
    if os.geteuid() != 0:
        runs.skip("loop devices and cgroups need root")
    table = runs.Table(options)
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="tutti-", dir="/dev/shm"))
        drives = [Path(root, f"drive{index}") for index in range(options.drives)]
        size = 2 * options.size + 128 * MIB
        devices = [stack.enter_context(loop_drive(drive, size)) for drive in drives]
        stack.enter_context(throttled(devices, options.rate))
        striped = Setup(options.tutti, drives, options.size, options.seconds, threads=1)
        single = dataclasses.replace(striped, directories=drives[:1])
        for case in CASES:
            ours, peer = (functools.partial(runs.tutti_sample, s, case) for s in (striped, single))
            table.compare(f"{case} on {options.drives} drives", ours, {"one drive": peer})
    table.finish()


if __name__ == "__main__":
    runs.run_script(main)
