"""Ctrl-C in a blocking call, and threads that are inside one as the interpreter exits."""

import os
import textwrap

import pytest
from helpers import REPOSITORY, other_process

PRELUDE = """
import contextlib, mmap, signal
from pathlib import Path

def interrupt(call):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        call()
    except KeyboardInterrupt as stop:
        return "".join(getattr(stop, "__notes__", []))
    sys.exit("the call ended")
"""

# The drive is a new loop device. While it is stalled, it moves next to nothing.
DRIVE = """
import slow_drives

@contextlib.contextmanager
def stalled():
    limit(2)
    try:
        yield
    finally:
        limit(1 << 40)

def buffers(count):
    pool = memoryview(mmap.mmap(-1, count << 20))
    return [pool[n << 20 : (n + 1) << 20] for n in range(count)]

stack = contextlib.ExitStack()
device = stack.enter_context(slow_drives.loop_drive(Path("drive").absolute(), 1 << 30))
with stack:
    try:
        limit = stack.enter_context(slow_drives.throttled([device], 1 << 40))
    except (OSError, StopIteration):
        sys.exit(print("no cgroup"))
    runtime = stack.enter_context(tutti.Runtime("drive"))
    store = stack.enter_context(tutti.Store(runtime, "256MiB", write_queue="1MiB"))
"""


@pytest.fixture
def on_a_drive(run):
    def on_a_drive(program):
        if os.geteuid() != 0 or not os.path.exists("/dev/loop-control"):
            pytest.skip("needs root, for a loop device and a cgroup")
        path = f"sys.path.append({str(REPOSITORY / 'benchmarks')!r})\n"
        done = run(PRELUDE + path + DRIVE + textwrap.indent(textwrap.dedent(program), "    "))
        if "no cgroup" in done.stdout:
            pytest.skip("needs a cgroup that limits I/O")

    return on_a_drive


@pytest.mark.parametrize("count", [1, 24])
def test_an_interrupted_get_cannot_overwrite_a_later_one(on_a_drive, count):
    on_a_drive(f"""
        keys, into = [b"%d" % n for n in range({count})], buffers({count})
        assert all(store.put(keys, [b"a" * (1 << 20)] * {count}))
        with tutti.Store("elsewhere", "8MiB") as other:
            assert other.put([b"k"], [b"b" * (1 << 20)]) == [True]
            with stalled():
                assert "may still fill" in interrupt(lambda: store.get(keys, into))
                assert other.get([b"k"], buffers(1)) == [True]
                interrupt(lambda: other.get([b"k"], into[:1]))
            assert other.get([b"k"], into[:1]) == [True]
        assert all(store.get(keys, buffers({count}))) and into[0] == b"b" * (1 << 20)
    """)


def test_an_interrupted_get_starts_no_more_reads_and_drops_no_value(on_a_drive):
    on_a_drive("""
        # With one core, a batch gets one queue, which takes 32 MiB at a time.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        keys, into = [b"%d" % n for n in range(80)], buffers(80)
        with tutti.Store("drive/narrow", "256MiB") as narrow:
            assert all(narrow.put(keys, [b"a" * (1 << 20)] * 80))
            with stalled():
                interrupt(lambda: narrow.get(keys, into))
            assert all(narrow.get(keys, buffers(80))) and into[-1][0] == 0
    """)


def test_an_interrupted_put_leaves_its_keys_absent(on_a_drive):
    on_a_drive("""
        assert store.put([b"first"], buffers(1)) == [True]
        with stalled():
            interrupt(lambda: store.put([b"in flight"], buffers(1)))
            interrupt(lambda: store.put([b"waiting for room"], buffers(1)))
            interrupt(store.flush)
        store.flush()
        assert store.contains([b"first", b"in flight", b"waiting for room"]) == [True, False, False]
    """)


def test_an_interrupted_write_keeps_its_order(on_a_drive):
    on_a_drive("""
        target, [old], into = runtime.create("file://a", "1MiB"), buffers(1), bytearray(3)
        with stalled():
            assert "may still take effect" in interrupt(lambda: runtime.write([(target, 0, old)]))
            interrupt(lambda: runtime.submit_write([(target, 0, b"new")]))
        runtime.write([(target, 0, b"new")])
        runtime.read([(target, 0, into)])
        assert into == b"new"
        del target
    """)


@pytest.mark.parametrize("call", ["tutti.Runtime('a.yaml')", "tutti.Store('a.yaml', '8MiB')"])
def test_opening_is_interrupted(run, call):
    run(PRELUDE + f"os.mkfifo('a.yaml')\ninterrupt(lambda: {call})")


@pytest.fixture
def with_a_stopped_owner(run, tmp_path):
    """Runs a program whose `store` has an owner that does not answer until `resume()`."""

    def with_a_stopped_owner(program):
        with other_process(tmp_path / "kv") as owner:
            start = f"""
                import threading, time
                store = tutti.Store("kv")
                resume = lambda: os.kill({owner.pid}, signal.SIGCONT)
                os.kill({owner.pid}, signal.SIGSTOP)
                while any(") T " not in task.read_text() for task in Path("/proc/{owner.pid}/task").glob("*/stat")):
                    time.sleep(0.001)
            """
            try:
                run(PRELUDE + textwrap.dedent(start) + textwrap.dedent(program))
            finally:
                owner.kill()

    return with_a_stopped_owner


@pytest.mark.parametrize("change", ["store.clear", "lambda: store.resize('32MiB')"])
def test_maintenance_is_interrupted(with_a_stopped_owner, change):
    with_a_stopped_owner(f"""
        for call in [store.stat, store.health, store.verify, store.maintain, store.statistics]:
            interrupt(call)
        assert "may still take effect" in interrupt({change})
        resume()
        while store.put([b"later"], [b"v"]) != [True]:
            time.sleep(0.01)
        assert store.verify()["keys"] == 1
    """)


@pytest.mark.parametrize("call", ["contains", "part_sizes", "delete"])
def test_other_threads_run_while_a_call_waits_for_the_owner(with_a_stopped_owner, call):
    with_a_stopped_owner(f"""
        # With this interval, the other thread runs only if the call releases the GIL.
        sys.setswitchinterval(1000)
        go, ran = threading.Lock(), []
        go.acquire()
        threading.Thread(target=lambda: (go.acquire(), ran.append(True), resume())).start()
        go.release()
        assert not ran and not any(store.{call}([b"k"])) and ran
    """)


@pytest.mark.parametrize(
    "call",
    [
        "store.contains(stay() for _ in 'k')",
        "store.put([b'k'], (stay() for _ in 'v'))",
        "runtime.read(stay() for _ in 'r')",
        "store.register_pages(stay() for _ in 'l')",
        "tutti.Runtime(Slow())",
        "runtime.create('file://a', Slow())",
    ],
)
def test_a_daemon_thread_inside_a_call_does_not_abort_the_exit(run, call):
    done = run(f"""
        import threading, time
        store, runtime, inside = tutti.Store("kv", "8MiB"), tutti.Runtime("kv"), threading.Event()
        def stay(*_):
            inside.set()
            while True:
                time.sleep(0.001)
        class Slow:
            __fspath__ = __str__ = stay
        class Lingering:
            # This is dropped late in the exit, and gives the thread time to ask for the GIL.
            def __del__(self, sleep=time.sleep):
                sleep(0.1)
        sys.lingering = Lingering()
        threading.Thread(target=lambda: {call}, daemon=True).start()
        inside.wait()
    """)
    assert done.stderr == ""
