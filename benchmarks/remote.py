#!/usr/bin/env python
"""Measures the store's remote level, on the bucket that the AWS_* variables name. Loads are verified.

rclone   Uploads and loads against rclone's copies of files of the same sizes
lmcache  Loads against LMCache's own S3 adapter (needs lmcache and awscrt)
local    Hits on the drives, against a store with no remote level
"""

import argparse
import contextlib
import functools
import mmap
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import tutti_storage as tutti
from runs import KIB, MIB, Report, Sample, report_options, run, run_script, scratch, skip

VALUE_SIZES = {"64 KiB": 64 * KIB, "2 MiB": 2 * MIB}
# Small values get a part of --size, as each costs a request.
VALUES_MAX = 2048
LOCAL_SECONDS, LOCAL_BATCH_BYTES = 0.5, 16 * MIB


class Work:
    """Values of one size, and a prefix of the bucket for them."""

    def __init__(self, options: argparse.Namespace, url: str, value_bytes: int) -> None:
        self.url, self.directory, self.value_bytes = url, options.directory, value_bytes
        self.count = min(options.size // value_bytes, VALUES_MAX)
        self.size = self.count * value_bytes
        self.data, self.target = os.urandom(self.size), mmap.mmap(-1, self.size)
        self.keys = [f"key {number}" for number in range(self.count)]

    def cut(self, buffer: bytes | mmap.mmap) -> list[memoryview]:
        starts = range(0, self.size, self.value_bytes)
        return [memoryview(buffer)[start : start + self.value_bytes] for start in starts]

    def timed(self, action: Callable[[], object], less_seconds: float = 0) -> Sample:
        start = time.perf_counter()
        action()
        return Sample(self.size / (time.perf_counter() - start - less_seconds), 0)

    @contextlib.contextmanager
    def node(self, prefix: str | None, is_engine: bool = False) -> Iterator[tutti.Store]:
        """A store on new drives. `prefix` is that of its remote level, if it has one."""
        capacity, remote = 2 * self.size + 64 * MIB, prefix and f"{self.url}/{prefix}"
        with scratch([self.directory]) as [path]:
            if is_engine:
                store = tutti.Store._for_server(
                    path,
                    capacity,
                    name="kv",
                    scheme=None,
                    ttl=None,
                    admission_gate=False,
                    for_engine=True,
                    remote=remote,
                )
            else:
                store = tutti.Store(path, capacity, remote=remote)
            with store:
                yield store

    def upload(self, is_engine: bool) -> Sample:
        """From a put's start until the bucket has its values, as well as the drives."""

        def upload() -> None:
            store.put(self.keys, values)
            if is_engine:
                store._upload("", self.keys, self.value_bytes)
            store.flush()

        values = self.cut(self.data)
        with self.node(f"engine{is_engine}", is_engine) as store:
            store.clear()
            sample = self.timed(upload)
            if store.statistics()["remote_uploads"] != self.count:
                raise OSError("some values were not uploaded")
        return sample

    def load(self, is_engine: bool) -> Sample:
        """From the bucket to the memory and the drives of a new node."""

        def load() -> None:
            if is_engine:
                store._submit_download("", self.keys, self.value_bytes).wait()
            store.get(self.keys, values)

        values, self.target[:] = self.cut(self.target), bytes(self.size)
        with self.node(f"engine{is_engine}", is_engine) as store:
            sample = self.timed(load)
        if self.target[:] != self.data:
            raise OSError("a load missed, or gave wrong bytes")
        return sample


class Rclone:
    """It is spared its checksums, its checks of the destination and the time that it takes to start."""

    def __init__(self, work: Work, files: Path, transfers: int) -> None:
        self._work, self._files = work, files
        self._remote = f":s3:{work.url.removeprefix('s3://')}/rclone"
        self._command = ["rclone", "--config=/dev/null", "--s3-env-auth", "--s3-provider=Other"]
        self._command += [f"--s3-endpoint={os.environ.get('AWS_ENDPOINT_URL', '')}"]
        self._command += [f"--transfers={transfers}", "--no-check-dest", "--ignore-checksum"]
        self._command += ["--s3-no-check-bucket", "--s3-no-head", "--s3-no-head-object"]
        self._command += ["--s3-disable-checksum", "--use-server-modtime", "--inplace"]
        start = time.perf_counter()
        run(["rclone", "version"])
        self._start_seconds = time.perf_counter() - start
        for number, value in enumerate(work.cut(work.data)):
            (files / str(number)).write_bytes(value)

    def upload(self) -> Sample:
        self.remove()
        return self._copy(self._files, self._remote)

    def load(self) -> Sample:
        with scratch([self._work.directory]) as [path]:
            sample = self._copy(f"{self._remote}/", path)
            if sum(file.stat().st_size for file in path.iterdir()) != self._work.size:
                raise OSError("rclone did not copy every file")
        return sample

    def remove(self) -> None:
        run([*self._command, "delete", f"{self._remote}/"])

    def _copy(self, source: object, destination: object) -> Sample:
        command = [*self._command, "copy", source, destination]
        return self._work.timed(lambda: run(command), self._start_seconds)


def sides(work: Work) -> Iterator[tuple[str, bool]]:
    yield f"{work.count} values of {work.value_bytes // KIB} KiB", False
    yield f"{work.count} blocks of {work.value_bytes // KIB} KiB, as vLLM's chain", True


def rclone(report: Report, work: Work, options: argparse.Namespace) -> None:
    if not shutil.which("rclone"):
        skip("rclone is not installed")
    with scratch([work.directory]) as [files]:
        peer = Rclone(work, files, options.transfers)
        # A server's first writes can be slow.
        peer.upload()
        for name, is_engine in sides(work):
            upload, load = (functools.partial(one, is_engine) for one in (work.upload, work.load))
            report.compare(f"Uploading {name}", upload, {"rclone": peer.upload})
            report.compare(f"Loading {name}", load, {"rclone": peer.load})
        peer.remove()


def lmcache(report: Report, work: Work, options: argparse.Namespace) -> None:
    try:
        from lmcache_s3 import LMCacheS3
    except ImportError as error:
        return skip(str(error))
    with LMCacheS3(f"{work.url}/lmcache", work.cut(work.data)) as peer:
        for name, is_engine in sides(work):
            work.upload(is_engine)
            load = functools.partial(work.load, is_engine)
            report.compare(f"Loading {name}", load, {"LMCache": lambda: Sample(peer.load(), 0)})


def local(report: Report, work: Work, options: argparse.Namespace) -> None:
    def hits(store: tutti.Store, batch: int) -> Sample:
        start, calls = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < LOCAL_SECONDS:
            at = calls * batch % (work.count - batch + 1)
            if not all(store.get(work.keys[at : at + batch], values[:batch])):
                raise OSError("a key missed")
            calls += 1
        return Sample(calls * batch * work.value_bytes / seconds, 0)

    # Both handles are on one store, so that they read the same blocks of the drive.
    values = work.cut(work.target)
    with scratch([work.directory]) as [path], tutti.Store(path, 2 * work.size + 64 * MIB) as store:
        store.put(work.keys, work.cut(work.data))
        store.close()

        def side(remote: str | None, batch: int) -> Sample:
            with tutti.Store(path, remote=remote) as opened:
                return hits(opened, batch)

        for batch in sorted({1, min(work.count, LOCAL_BATCH_BYTES // work.value_bytes)}):
            ours, plain = (functools.partial(side, url, batch) for url in (work.url, None))
            name = f"Local hits of {work.value_bytes // KIB} KiB, {batch} in each call"
            report.compare(name, ours, {"no remote level": plain})


CASES = {case.__name__: case for case in (rclone, lmcache, local)}


def main() -> None:
    parser = report_options(__doc__, size="512MiB")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    option = parser.add_argument
    option("url", help="s3://bucket/prefix, under which it makes a prefix of its own")
    option("cases", nargs="+", choices=CASES, metavar="CASE", help="any of those above")
    option("--directory", type=Path, default=Path("."), help="for the stores and the files (.)")
    option("--transfers", type=int, default=32, help="that rclone runs at once (32)")
    options = parser.parse_args()
    if min(options.pairs, options.transfers) < 1 or options.size < max(VALUE_SIZES.values()):
        parser.error("--pairs and --transfers must be above 0, and --size at least 2MiB")
    report = Report(options)
    for value_bytes in VALUE_SIZES.values():
        work = Work(options, f"{options.url.rstrip('/')}/{uuid.uuid4().hex}", value_bytes)
        try:
            for case in options.cases:
                CASES[case](report, work, options)
        finally:
            with tutti.Runtime("s3://") as bucket:
                for uri in bucket.list(f"{work.url}/"):
                    bucket.remove(uri)
    report.finish()


if __name__ == "__main__":
    run_script(main)
