"""Drives of equal, limited bandwidth: new loop devices over files in memory, in a new cgroup."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import runs

CGROUP_V1, CGROUP_V2 = Path("/sys/fs/cgroup/blkio"), Path("/sys/fs/cgroup")


@contextlib.contextmanager
def loop_drive(directory: Path, size: int) -> Iterator[str]:
    """Mounts a new ext4 filesystem on `directory`, and yields its device's MAJOR:MINOR."""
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
def throttled(devices: list[str], bytes_per_second: int) -> Iterator[Callable[[int], None]]:
    """Moves this process into a cgroup that limits each device. Yields a way to change the limit."""
    is_v1 = CGROUP_V1.is_dir()
    root = CGROUP_V1 if is_v1 else CGROUP_V2
    groups = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    home = next(path for _, kind, path in groups if kind == ("blkio" if is_v1 else ""))
    group = root / f"tutti-scaling-{os.getpid()}"

    def limit(rate: int) -> None:
        for device in devices:
            for verb in ("read", "write"):
                name = f"blkio.throttle.{verb}_bps_device" if is_v1 else "io.max"
                key = "" if is_v1 else f"{verb[0]}bps="
                (group / name).write_text(f"{device} {key}{rate}")

    group.mkdir()
    try:
        limit(bytes_per_second)
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield limit
    finally:
        (root / home.lstrip("/") / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


@contextlib.contextmanager
def make(count: int, size: int, bytes_per_second: int) -> Iterator[list[Path]]:
    """Yields the directories of `count` new drives, and removes everything at the end."""
    if os.geteuid() != 0:
        runs.skip("loop devices and cgroups need root")
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="tutti-", dir="/dev/shm"))
        drives = [Path(root, f"drive{index}") for index in range(count)]
        devices = [stack.enter_context(loop_drive(drive, size)) for drive in drives]
        stack.enter_context(throttled(devices, bytes_per_second))
        yield drives
