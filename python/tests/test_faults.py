"""Damage, full disks, kills, forks, and buffers that go away."""

import contextlib
import gc
import logging
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import slow_drives
import tutti_storage as tutti
from helpers import on_backends, wait_until, with_mount


def value(number, size=40_000):
    return random.Random(number).randbytes(size)


def hits(store, numbers, size=40_000):
    """The numbers that hit. Wrong bytes fail the test."""
    buffers = [bytearray(size) for _ in numbers]
    found = store.get([str(number) for number in numbers], buffers)
    for number, buffer, hit in zip(numbers, buffers, found, strict=True):
        assert not hit or buffer == value(number, size)
    return [number for number, hit in zip(numbers, found, strict=True) if hit]


def fill(store, numbers):
    return store.put([str(number) for number in numbers], [value(number) for number in numbers])


def test_a_flipped_bit_is_one_miss_and_one_warning(store, tmp_path, flip, caplog):
    fill(store, range(5))
    flip(tmp_path / "kv", value(3))
    assert hits(store, range(5)) == hits(store, range(5)) == [0, 1, 2, 4]
    [record] = caplog.records
    assert (record.name, record.levelno) == ("tutti_storage", logging.WARNING)
    assert "checksum" in record.getMessage()


def test_a_capacity_beyond_the_drives_is_a_warning_and_reserves_little(tmp_path, caplog):
    with tutti.Store([tmp_path / "a", tmp_path / "b"], "100000TiB") as store:
        wait_until(lambda: "will fill it; lower the capacity" in caplog.text)
        fill(store, [0])
        reserved = sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*"))
        assert 0 < reserved < shutil.disk_usage(tmp_path).total / 32


def test_log_records_arrive_between_calls(store, tmp_path, flip, caplog):
    fill(store, [0])
    flip(tmp_path / "kv", value(0))
    store.submit_get(["0"], [bytearray(40_000)])
    wait_until(lambda: "checksum" in caplog.text)


def test_a_full_disk_fails_the_put_and_leaves_the_key_absent(tmp_path, run):
    prefix = with_mount('mount -t tmpfs -o size=4m tmpfs "$0" && cd "$0"', tmp_path)
    program = """
        values = {b"%d" % number: os.urandom(300_000) for number in range(20)}
        with tutti.Store(".", "1GiB") as store:
            stored = [store.put([key], [value])[0] for key, value in values.items()]
            assert 5 < sum(stored) < 14 and store.contains(values) == stored, stored
            [error] = store.submit_put([b"0"], [bytes(2_000_000)]).results()
            assert isinstance(error, tutti.ResourceExhaustedError), error
        with tutti.Store(".", "1GiB") as store:
            buffers = [bytearray(300_000) for _ in values]
            assert store.get(values, buffers) == [False, *stored[1:]]
            assert buffers[1:sum(stored)] == list(values.values())[1:sum(stored)]
        # The capacity allows this value and the drive does not, so evicting for it would be in vain.
        with tutti.Store(".", "6MiB") as store:
            assert store.put([b"large"], [bytes(5_000_000)]) == [False]
            assert store.contains(values) == [False, *stored[1:]]
    """
    assert "No space left" in run(program, prefix=prefix).stderr


WRITER = """if True:
    import itertools, random, sys, tutti_storage as tutti
    store = tutti.Store(sys.argv[2:], "2GiB")
    for number in itertools.count(int(sys.argv[1])):
        store.submit_put([str(number)], [random.Random(number).randbytes(40_000)])
        if number % 16 == 0:
            store.flush()
            print(number, flush=True)
"""


@pytest.mark.parametrize("drives", [1, 2])
def test_after_a_kill_flushed_keys_hit_and_others_are_right_or_miss(tmp_path, drives):
    location, flushed = [tmp_path / str(n) for n in range(drives)], []
    for first in range(0, 60_000, 10_000):
        command = [sys.executable, "-c", WRITER, str(first), *location]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            last = max(int(writer.stdout.readline()) for _ in range(3))
            with tutti.Store(location, "2GiB") as attached:
                assert attached.stat()["processes"][0]["pid"] == writer.pid
                assert hits(attached, [first, last]) == [first, last]
            time.sleep(random.Random(first).random() / 100)
            writer.kill()
            last = max([last, *map(int, writer.stdout)])
        flushed += range(first, last + 1)
        with tutti.Store(location, "2GiB") as store:
            assert hits(store, flushed) == flushed
            hits(store, range(last, last + 40))


@on_backends("local", "erasure")
def test_unflushed_changes_survive_a_kill_some_seconds_later(run, location):
    # The wait is the manual's promise, with room for a busy machine.
    program = f"""
        import random, time
        store = tutti.Store({str(location)!r}, "64MiB")
        store.put(["0", "1"], [b"old", b"old"])
        store.flush()
        store.put(["1", "2"], [random.Random(n).randbytes(40_000) for n in (1, 2)])
        store.delete(["0"])
        time.sleep({10 if location.suffix else 2})
        os.kill(os.getpid(), 9)
    """
    run(program, status=-signal.SIGKILL)
    with tutti.Store(location, "64MiB") as store:
        assert store.contains(["0"]) == [False] and hits(store, [1, 2]) == [1, 2]


def test_a_get_racing_eviction_gives_right_bytes_or_a_miss(tmp_path):
    with tutti.Store(tmp_path, "4MiB") as store:
        rounds = threading.Semaphore(0)

        def write():
            for number in range(600):
                # Each put waits for a round of gets to start, so the two must overlap.
                assert rounds.acquire(timeout=30)
                fill(store, [number])

        writer, found = threading.Thread(target=write), 0
        writer.start()
        while writer.is_alive():
            rounds.release()
            newest = store.statistics()["puts"]
            found += len(hits(store, range(max(newest - 110, 0), newest, 7)))
        assert found > 0
        counts = store.statistics()
        assert counts["evictions"] > 400 and counts["damaged"] == counts["failed_gets"] == 0


def test_buffers_dropped_in_flight_live_until_their_io_ends(store):
    source = np.full(8 << 20, 7, np.uint8)
    alive = weakref.ref(source)
    store.submit_put([b"k"], [source])
    del source
    # These would reuse the source's memory if it had been freed.
    others = [np.zeros(8 << 20, np.uint8) + 1 for _ in range(4)]
    store.flush()
    wait_until(lambda: alive() is None)
    into = np.zeros(8 << 20, np.uint8)
    assert store.get([b"k"], [into]) == [True] and (into == 7).all()
    alive = weakref.ref(into)
    store.submit_get([b"k"], [into])
    del into
    gc.collect()
    wait_until(lambda: alive() is None)
    assert all((array == 1).all() for array in others)


def test_use_after_fork_is_an_error_and_spares_the_parent(run):
    run("""
        import threading
        store, runtime = tutti.Store("kv", "64MiB"), tutti.Runtime("objects")
        target, region, done = runtime.create("file://a", 1), store.register(b"v"), False
        churning = threading.Event()
        def churn():
            while not done:
                churning.set()
                store.put([b"%d" % n for n in range(50)], [bytes(5000)] * 50)
        thread = threading.Thread(target=churn)
        thread.start()
        churning.wait()
        for _ in range(40):
            pending = store.submit_put([b"k"], [region])
            if os.fork() == 0:
                for call in [
                    lambda: store.put([b"k"], [b"v"]), lambda: store.get([b"k"], [bytearray(1)]),
                    lambda: store.contains([b"k"]), store.flush, store.close, pending.wait,
                    lambda: runtime.read([(target, 0, bytearray(1))]), target.size, runtime.close,
                ]:
                    try:
                        call()
                    except tutti.InvalidArgumentError as error:
                        assert "fork" in str(error)
                    else:
                        sys.exit("no error")
                with tutti.Store("kv", "8MiB", name="child") as own:
                    assert own.put([b"k"], [b"v"]) == [True]
                sys.exit()
            assert os.wait()[1] == 0 and pending.wait() == [True]
        done = True
        thread.join()
    """)


def test_a_child_does_not_keep_a_dead_parents_lock(run, tmp_path):
    done = run(
        """
        import time
        store = tutti.Store("kv", "8MiB")
        if child := os.fork():
            print(child, flush=True)
            os.kill(os.getpid(), 9)
        os.closerange(1, 3)
        time.sleep(100)
        """,
        status=-signal.SIGKILL,
    )
    try:
        with tutti.Store(tmp_path / "kv", "8MiB") as store:
            assert fill(store, [0]) == [True]
    finally:
        os.kill(int(done.stdout), signal.SIGKILL)


def test_exiting_with_io_in_flight_keeps_the_puts(run, tmp_path):
    done = run("""
        import random, threading
        store = tutti.Store("kv", "256MiB")
        reading = threading.Event()
        def read():
            while True:
                store.get(["0"], [bytearray(40_000)])
                reading.set()
        threading.Thread(target=read, daemon=True).start()
        reading.wait()
        for number in range(300):
            store.submit_put([str(number)], [random.Random(number).randbytes(40_000)])
    """)
    assert done.stderr == ""
    with tutti.Store(tmp_path / "kv", "256MiB") as store:
        assert len(hits(store, range(300))) == 300


def test_other_threads_run_during_a_call(run):
    # The config is a pipe, so the call cannot return until the other thread has run.
    run("""
        import threading
        os.mkfifo("config.yaml")
        def write():
            with open("config.yaml", "w") as pipe:
                pipe.write("storage: 7")
        sys.setswitchinterval(1000)
        threading.Timer(0.2, write).start()
        try:
            tutti.Store("config.yaml", "8MiB")
        except tutti.InvalidArgumentError as error:
            sys.exit("storage" not in str(error))
        sys.exit("no error")
    """)


def test_a_forked_worker_flushes_its_store_as_it_exits(run):
    run("""
        import multiprocessing
        def work():
            global store
            store = tutti.Store("kv", "8MiB")
            store.put([b"k"], [b"v"])
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert tutti.Store("kv", "8MiB").contains([b"k"]) == [True]
    """)


def test_a_forked_child_holds_no_segment_open(run):
    run("""
        import glob
        def segments():
            files = map(os.path.realpath, glob.glob("/proc/self/fd/*"))
            return sum(file.endswith(".segment") for file in files)
        store = tutti.Store("kv", "8MiB")
        store.put([b"k"], [b"v"])
        if not os.fork():
            os._exit(segments())
        assert (segments(), os.wait()[1]) == (1, 0)
    """)


@pytest.mark.skipif(not os.path.exists("/dev/loop-control") or os.geteuid(), reason="needs root")
def test_a_filesystem_that_goes_read_only_fails_puts_and_raises_nothing(tmp_path):
    drive, page = tmp_path / "drive", np.ones((1, 4096), np.uint8)
    with slow_drives.loop_drive(drive, 64 << 20):
        store = tutti.Store(drive / "kv", "16MiB")
        try:
            assert fill(store, [0]) == [True]
            store.flush()
            subprocess.run(["mount", "-o", "remount,abort", drive], check=True)
            assert fill(store, [1]) == store.submit_put(["2"], [page]).wait() == [False]
            assert store.register_pages([page]).put(["3"], [0]) == [False]
        finally:
            with contextlib.suppress(tutti.Error):
                store.close()


@on_backends("local", "list", "striped", "erasure")
def test_io_follows_a_region_to_its_new_pages(location):
    data, pool = value(0, 1 << 20), mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE)
    with tutti.Store(location, "64MiB") as store:
        region = store.register(pool)
        store.put([b"k"], [data])
        # Memory that may be pinned is pinned after a few uses.
        for _ in range(30):
            pool.madvise(mmap.MADV_DONTNEED)
            assert store.get([b"k"], [region]) == [True] and pool[:] == data
        pool.madvise(mmap.MADV_DONTNEED)
        pool[:] = data[::-1]
        assert store.put([b"k"], [region]) == store.get([b"k"], [into := bytearray(1 << 20)])
        assert into == data[::-1]


@pytest.mark.parametrize("pin", [False, True])
def test_a_region_is_pinned_only_if_asked(tmp_path, pin):
    with tutti.Runtime(tmp_path) as runtime:
        target = runtime.create("file://a", "1MiB")
        region = runtime.register(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE), pin=pin)
        for _ in range(30):
            runtime.write([(target, 0, region)])
        [backend] = runtime.statistics()
        if backend["engine"] != "io_uring" or backend["fallbacks"]:
            pytest.skip("needs io_uring, and a memlock limit with room")
        assert backend["counters"]["registered_buffer_bytes"] == pin << 20
