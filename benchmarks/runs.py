"""What the benchmarks share: timed runs of tutti and of fio, compared in interleaved pairs."""

import argparse
import contextlib
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SKIPPED = 77
RELEASE = Path(__file__).resolve().parent.parent / "target/release/tutti"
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
    # tutti moves the whole object in one batch, to or from shuffled places in memory.
    scattered: bool = False

    def __str__(self) -> str:
        detail = ", scattered" if self.scattered else f", depth {self.depth}" if self.depth else ""
        return f"{self.block_bytes // KIB} KiB {self.rw}{detail}"


@dataclass(frozen=True)
class Setup:
    tutti: Path
    directories: list[Path]
    size: int
    seconds: float
    threads: int
    # If set, tutti runs on this config and not on `directories`.
    config: Path | None = None


@dataclass(frozen=True)
class Sample:
    bytes_per_second: float
    cpu_seconds_per_gb: float
    # The latency of one request, or 0 where it is not measured.
    median_latency_us: float = 0
    p99_latency_us: float = 0


Side = Callable[[], Sample]
FIGURES = {
    "bytes_per_second": ("GB/s", 1e9),
    "cpu_seconds_per_gb": ("CPU s/GB", 1),
    "median_latency_us": ("us median", 1),
    "p99_latency_us": ("us p99", 1),
}


def run(command: Sequence[object], watch: Callable[[int], None] = lambda pid: None) -> str:
    """Runs a command to its end. If this script is stopped, the command gets to clean up."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as job:
        try:
            watch(job.pid)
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
        created = (tempfile.TemporaryDirectory(prefix="tutti-compare-", dir=p) for p in parents)
        yield [Path(stack.enter_context(directory)).resolve() for directory in created]


def config_text(
    resource: Mapping[str, object], resolver: str, scheme: str, datapath: str, **settings: object
) -> str:
    """The config of one backend. JSON is valid YAML."""
    contract = "ext4-local-nvme" if datapath == "local-nvme" else datapath
    parts = {"resource": "space", "resolver": "names", "datapath": "io", "config": settings}
    storage = {
        "resources": [{"id": "space", **resource}],
        "resolvers": [{"id": "names", "type": resolver, "scheme": scheme}],
        "datapaths": [{"id": "io", "type": datapath}],
        "backends": [{"id": "scratch", "contract": contract, **parts}],
    }
    return json.dumps({"storage": storage}, ensure_ascii=False)


def memfs_config(capacity: int | str) -> str:
    return config_text({"type": "memory", "config": {"capacity_bytes": capacity}}, *["memfs"] * 3)


def write_config(path: Path, drives: Sequence[Path], parity: int = 0) -> str:
    """Writes the config of a local, striped or erasure-coded backend, and returns its scheme."""
    resolver, scheme, datapath, settings = "local-file", "file", "local-nvme", {}
    if parity:
        resolver, scheme, datapath = "erasure-file", "ec", "erasure-nvme"
        settings = {"data_shards": len(drives) - parity, "parity_shards": parity}
    elif len(drives) > 1:
        resolver, scheme, datapath = "striped-file", "striped", "striped-local-nvme"
    nvme = {"type": "nvme", "provider": {"type": "directory", "paths": list(map(str, drives))}}
    path.write_text(config_text(nvme, resolver, scheme, datapath, **settings), encoding="utf-8")
    return scheme


def write_random_file(path: Path, size: int) -> None:
    with path.open("wb") as file:
        for start in range(0, size, MIB):
            file.write(os.urandom(min(MIB, size - start)))
        # Sync now, or the writeback would run during a timed part.
        file.flush()
        os.fsync(file.fileno())


def disk_use(directories: Sequence[Path]) -> int:
    used = 0
    for path in (path for directory in directories for path in directory.rglob("*")):
        # A store may evict a file during the walk.
        with contextlib.suppress(FileNotFoundError):
            used += path.stat().st_blocks * 512
    return used


def run_with_rusage(command: Sequence[object]) -> resource.struct_rusage:
    """Runs tutti. Its peak memory may read high, as the kernel starts it at this script's own."""
    arguments = [str(part) for part in command]
    _, status, used = os.wait4(os.posix_spawn(arguments[0], arguments, os.environ), 0)
    if status != 0:
        sys.exit(f"tutti {arguments[1]} failed")
    return used


def tutti_sample(setup: Setup, case: Case, flags: Sequence[object] = ()) -> Sample:
    command: list[object] = [setup.tutti, "bench", "io", "--json", "--rw", case.rw, *flags]
    command += ["--block-size", case.block_bytes, "--size", setup.size, "--seconds", setup.seconds]
    queues = ["--depth", case.depth, "--threads", setup.threads]
    command += ["--batch"] if case.scattered else queues
    places = [f"--directory={directory}" for directory in setup.directories]
    command += [f"--config={setup.config}"] if setup.config else places
    total = json.loads(run(command))["summary"]
    latencies = [] if case.scattered else [total["latency_us"][name] for name in ("p50", "p99")]
    return Sample(total["bytes_per_second"], total["cpu_seconds_per_gb"], *latencies)


def busy_cores(pid: int, after: float, seconds: float) -> float:
    """The cores that a process uses. fio's own figure leaves out the kernel's io_uring workers."""
    clock = ~pid << 3 | 2  # What clock_getcpuclockid(3) gives on Linux.
    time.sleep(after)
    cpu, start = time.clock_gettime(clock), time.monotonic()
    time.sleep(seconds)
    return (time.clock_gettime(clock) - cpu) / (time.monotonic() - start)


def fio_round(setup: Setup, case: Case) -> Sample:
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
        timed += ["--lat_percentiles=1"]
        timed += [f"--iodepth_batch_{step}={case.depth}" for step in ("submit", "complete_max")]
        timed += [f"--runtime={round(setup.seconds * 1000)}ms"]
        timed += [f"--ramp_time={round(setup.seconds * 1000 / 3)}ms"]
        cores: list[float] = []

        def watch(pid: int) -> None:
            # The last two thirds of the timed part, which allows for fio's start-up.
            cores.append(busy_cores(pid, setup.seconds * 2 / 3, setup.seconds * 2 / 3))

        with contextlib.chdir(directories[0]):
            run(shared + fill + jobs)
            output = run(HUGE_PAGES + shared + timed + jobs, watch)
    # fio may print notes before the JSON.
    job = json.loads(output[output.index("{") :])["jobs"][0][case.rw.removeprefix("rand")]
    latencies = [job["lat_ns"]["percentile"][name] / 1e3 for name in ("50.000000", "99.000000")]
    return Sample(job["bw_bytes"], cores[0] / job["bw_bytes"] * 1e9, *latencies)


def fio_sample(setup: Setup, case: Case) -> Sample:
    rounds = [vars(fio_round(setup, case)).values() for _ in range(ROUNDS)]
    return Sample(*map(statistics.mean, zip(*rounds, strict=True)))


class Report:
    """Runs comparisons, and prints each as it ends. With --json, `finish` prints them all."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.pairs: int = options.pairs
        self.as_json: bool = options.json
        self.rows: list[dict[str, Any]] = []
        self.log(f"Medians of {self.pairs} interleaved pairs, and the range of their ratios")

    def log(self, text: str) -> None:
        print(text, file=sys.stderr if self.as_json else sys.stdout, flush=True)

    def compare(self, work: object, ours: Side, peers: Mapping[str, Side]) -> None:
        sides = [ours, *peers.values()]
        samples: list[list[Sample]] = [[] for _ in sides]
        for pair in range(self.pairs):
            # Taking turns to go first keeps a drifting drive from favouring one side.
            for side in range(len(sides))[:: -1 if pair % 2 else 1]:
                samples[side].append(sides[side]())
        for peer, theirs in zip(peers, samples[1:], strict=True):
            row: dict[str, Any] = {"work": str(work), "peer": peer}
            self.rows.append(row)
            self.log(f"{work}, against {peer}")
            for name, (unit, scale) in FIGURES.items():
                values = [[getattr(one, name) for one in side] for side in (samples[0], theirs)]
                if not all(values[0] + values[1]):
                    continue
                ratios = [a / b for a, b in zip(*values, strict=True)]
                mine, other, ratio = map(statistics.median, (*values, ratios))
                row[name] = {"ours": mine, "peer": other, "ratio": ratio, "ratios": ratios}
                self.log(
                    f"  {unit:<10}{mine / scale:10.3f} against {other / scale:10.3f}: "
                    f"{ratio:.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"
                )

    def finish(self, **more: object) -> None:
        if self.as_json:
            print(json.dumps({"comparisons": self.rows, **more}, indent=2))


def byte_size(text: str) -> int:
    """Parses a size with Tutti's Python package if it is installed, or else with its binary."""
    if text.isdecimal():
        return int(text)
    try:
        from tutti_storage._native import parse_size
    except ImportError:
        return _size_from_binary(text)
    try:
        return parse_size("size", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _size_from_binary(text: str) -> int:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--tutti", type=Path, default=RELEASE)
    binary = finder.parse_known_args()[0].tutti.resolve()
    if not binary.is_file():
        sys.exit(f"{binary} is missing; run `cargo build --release`, or pass --tutti")
    command, config = [binary, "check", "--json", "/dev/stdin"], memfs_config(text)
    done = subprocess.run(command, input=config, capture_output=True, text=True, check=False)
    key = "storage.resources[0].config.capacity_bytes"
    if done.returncode != 0:
        raise argparse.ArgumentTypeError(done.stderr.rpartition(f"{key}: ")[2].strip())
    return int(json.loads(done.stdout)[key])


def report_options(
    description: str | None, size: str | None, pairs: int = 5
) -> argparse.ArgumentParser:
    """The options of every script that prints a `Report`. With no `size`, there is no --size."""
    parser = argparse.ArgumentParser(description=description)
    option = parser.add_argument
    option("--pairs", type=int, default=pairs, help=f"runs of each side for each case ({pairs})")
    if size:
        option("--size", type=byte_size, default=size, help=f"bytes stored ({size})")
    option("--json", action="store_true", help="print JSON")
    return parser


def tutti_options(description: str | None, size: str) -> argparse.ArgumentParser:
    """Adds the options of a script that runs the `tutti` binary. `parse` checks them."""
    parser = report_options(description, size)
    option = parser.add_argument
    option("--tutti", type=Path, default=RELEASE, help="the binary (target/release/tutti)")
    option("--seconds", type=float, default=3.0, help="of each round (3)")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if options.pairs < 1 or not options.seconds > 0:
        parser.error("--pairs and --seconds must be above 0")
    if not options.tutti.is_file():
        parser.error(f"{options.tutti} is missing; run `cargo build --release`, or pass --tutti")
    options.tutti = options.tutti.resolve()
    return options


def skip(reason: str) -> None:
    print(f"skipped: {reason}", file=sys.stderr)
    sys.exit(SKIPPED)


def run_script(main: Callable[[], None]) -> None:
    """Runs `main`, and turns SIGTERM into an exit that lets it clean up."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        sys.exit(f"error: {error}")
