"""The store's calls, on host buffers."""

import array
import asyncio
import ctypes
import mmap
import os
import pickle
import random

import numpy as np
import pytest
import tutti_storage as tutti
from helpers import on_backends

SIZES = [0, 1, 2112, 4096, 8448, 9344, 10_496, 18_432, 65_536, 2 << 20]


def test_real_block_sizes_come_back_on_every_backend(location):
    keys = [b"key %d" % size for size in SIZES]
    values = [random.Random(size).randbytes(size) for size in SIZES]
    with tutti.Store(location, capacity="64MiB", namespace="model") as store:
        assert store.put(keys, values) == [True] * len(keys)
        buffers = [bytearray(size) for size in [*SIZES, 5]]
        assert store.get([*keys, b"absent"], buffers) == [True] * len(keys) + [False]
        assert buffers == [*values, bytes(5)]
        assert store.delete([keys[1], b"absent"]) == [True, False]
        assert store.contains(keys[:3]) == [True, False, True]


def test_every_kind_of_buffer_is_taken(store):
    data = random.Random(0).randbytes(8)
    kinds = [
        bytearray,
        lambda data: memoryview(bytearray(b"xy" + data))[2:],
        lambda data: array.array("i", data),
        lambda data: np.frombuffer(bytearray(data), np.float16).reshape(2, 2),
        lambda data: np.frombuffer(bytearray(data), np.int64).reshape(()),
        lambda data: np.frombuffer(bytearray(data), [("One", "i4"), ("two", "f4")]),
        lambda data: (ctypes.c_ubyte * 8).from_buffer_copy(data),
    ]
    for kind in kinds:
        assert store.put(["k"], [kind(data)]) == [True]
        into = kind(bytes(8))
        assert store.get([b"k"], [into]) == [True]
        assert memoryview(into).tobytes() == data


def test_an_array_is_a_value_for_each_row(store):
    rows = np.arange(3 * 1000).reshape(3, 1000)
    assert store.put(["a", "b", "c"], rows) == [True] * 3
    into = np.zeros_like(rows)
    assert store.get(["c", "b", "a"], into) == [True] * 3
    assert (into == rows[::-1]).all()


def test_parts_are_gathered_and_fetched_alone(store):
    assert store.put([b"k"], [[b"zero", [b"o", b"ne"], b"", b"three"]]) == [True]
    assert store.part_sizes([b"k", b"x"]) == [[4, 3, 0, 5], None]
    for parts, expected in [(None, b"zeroonethree"), (1, b"one"), (range(1, 4), b"onethree")]:
        head, tail = bytearray(2), bytearray(len(expected) - 2)
        assert store.submit_get([b"k"], [[head, tail]], parts=parts).wait() == [True]
        assert head + tail == expected


def test_a_region_is_used_in_slices_and_released_with_its_last(store):
    pool = mmap.mmap(-1, 8192)
    pool[:4096] = data = random.Random(1).randbytes(4096)
    region = store.register(pool)
    assert store.put([b"k"], [region[:4096]]) == [True]
    assert store.get([b"k"], [region[4000:][96:]]) == [True]
    assert pool[4096:] == data and len(region) == 8192
    for bounds in [slice(0, 8193), slice(-1, None), slice(5, 4)]:
        with pytest.raises(tutti.OutOfRangeError, match="stay within"):
            region[bounds]
    with pytest.raises(BufferError):
        pool.close()
    del region
    pool.close()


def test_a_buffer_is_released_when_its_call_returns(store):
    buffer = bytearray(1 << 20)
    calls = [
        lambda: store.put([b"k"], [buffer]),
        lambda: store.get([b"k"], [buffer]),
        lambda: store.submit_put([b"k"], [buffer]).wait(),
        lambda: store.submit_get([b"k"], [buffer]).wait(),
    ]
    for call in calls * 20:
        assert call() == [True]
        buffer.append(0)
        buffer.pop()
    with pytest.raises(TypeError):
        store.put([b"k", b"l"], [buffer, 7])
    buffer.clear()


def test_asyncio_can_wait_on_an_event(store):
    async def put():
        event, ended = tutti.EventFd(), asyncio.Event()
        asyncio.get_running_loop().add_reader(event, ended.set)
        pending = store.submit_put([b"k"], [b"value"])
        pending.notify(event)
        await ended.wait()
        return event.take(), pending.done(), pending.wait(0), pending.elapsed() == pending.elapsed()

    assert asyncio.run(put()) == (1, True, [True], True)


def test_another_namespace_never_hits(tmp_path):
    for namespace, hits in [("a", False), ("b", False), ("", False), ("a", True)]:
        with tutti.Store(tmp_path, "8MiB", namespace=namespace) as store:
            into = bytearray(1)
            assert store.get([b"k"], [into]) == [hits]
            assert into == (b"a" if hits else b"\0")
            store.put([b"k"], [namespace.encode().ljust(1)])


@on_backends("memfs")
def test_stores_share_a_runtime_and_keep_it_alive(location):
    runtime = tutti.Runtime(location)
    first, second = (tutti.Store(runtime, "8MiB", name=name) for name in "ab")
    del runtime
    first.put([b"k"], [b"v"])
    first.close()
    assert second.contains([b"k"]) == [False]
    assert second.put([b"k"], [b"v"]) == [True]


def test_statistics_are_a_dict_and_prometheus_text(store):
    store.put([b"k"], [b"value"])
    store.get([b"k", b"x"], [bytearray(5), bytearray(5)])
    counts = store.statistics()
    assert [counts[name] for name in ["keys", "hits", "misses", "read_bytes"]] == [1, 1, 1, 5]
    assert 'tutti_store_hits_total{store="kv",namespace=""} 1\n' in store.prometheus()


@pytest.mark.parametrize(
    "buffer, error, cause",
    [
        (bytearray(7), tutti.InvalidArgumentError, "has 8 bytes and the buffer has 7"),
        (bytearray(9), tutti.InvalidArgumentError, "has 8 bytes and the buffer has 9"),
        (bytes(8), tutti.InvalidArgumentError, "is read-only"),
        (np.frombuffer(bytes(8)), tutti.InvalidArgumentError, "is read-only"),
        (memoryview(bytearray(16))[::2], tutti.InvalidArgumentError, "not contiguous"),
        (np.zeros((2, 4), np.uint8).T, tutti.InvalidArgumentError, "not contiguous"),
        (np.array([None]), tutti.InvalidArgumentError, "holds Python objects"),
        (np.zeros(1, "datetime64[s]"), tutti.InvalidArgumentError, "gives no bytes"),
        ("8 letter", TypeError, "has the type str"),
        ([[[bytearray(8)]]], TypeError, "has the type list"),
    ],
)
def test_a_wrong_buffer_is_a_clear_error_and_loses_nothing(store, buffer, error, cause):
    store.put([b"a", b"b"], [b"12345678"] * 2)
    with pytest.raises(error, match=f"key 1.*{cause}"):
        store.get([b"a", b"b"], [bytearray(8), buffer])
    assert store.get([b"b"], [bytearray(8)]) == [True]


def test_wrong_arguments_are_clear_errors(store):
    shared = bytearray(1)
    store.put([b"k"], [b"v"])
    for call, error, cause in [
        (lambda: store.contains("key"), TypeError, "a list of keys"),
        (lambda: store.contains([b"k", 7]), TypeError, "key 1 has the type int"),
        (lambda: store.contains([b""]), ValueError, "key 0 has 0 bytes"),
        (lambda: store.put([b"a", b"b"], [b"v"]), ValueError, "2 keys and 1 values"),
        (lambda: store.put([b"a"], [bytes(65 << 20)]), tutti.OutOfRangeError, "raise the capacity"),
        (lambda: store.get([b"k", b"k"], [shared, shared]), ValueError, "overlap"),
        (lambda: store.get([b"k"], [shared], parts=1), tutti.OutOfRangeError, "has 1 parts"),
        (lambda: store.get([b"k"], [shared], parts=-1), ValueError, "cannot be -1"),
        (lambda: store.get([b"k"], [store.register(b"v")]), ValueError, "read-only"),
        (lambda: store.put([b"k"], {b"k": b"v"}), TypeError, "a list in the order of the keys"),
        (lambda: store.put([b"k"], {b"v"}), TypeError, "a list in the order of the keys"),
        (lambda: store.put([b"k"], b"v"), TypeError, "a list in the order of the keys"),
        (lambda: store.submit_put([], []).wait(-1), ValueError, "a timeout cannot be"),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_wrong_locations_and_sizes_are_clear_errors(tmp_path):
    for location, capacity, error, cause in [
        (tmp_path / "unmounted/kv", "1GiB", tutti.NotReadyError, "unmounted does not exist"),
        (tmp_path / "absent.YAML", "1GiB", tutti.InvalidArgumentError, "absent.YAML"),
        ([], "1GiB", tutti.InvalidArgumentError, "list is empty"),
        ("", "1GiB", tutti.InvalidArgumentError, "location is empty"),
        ("file://kv", "8MiB", ValueError, "is a URI"),
        (None, "1GiB", TypeError, "a list of directories"),
        (tmp_path, "lots", tutti.InvalidArgumentError, "capacity: `lots`"),
        (tmp_path, -1, tutti.InvalidArgumentError, "capacity: `-1`"),
        (tmp_path, 100, tutti.InvalidArgumentError, "capacity of 100 bytes"),
    ]:
        with pytest.raises(error, match=cause):
            tutti.Store(location, capacity)
    assert os.listdir(tmp_path) == []


def test_paths_and_sizes_are_taken_as_people_write_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = 'a b: {"ü"} #1.yaml.d'
    for location, capacity in [(f"~/{name}/", " 1.5 gib"), (os.fsencode(tmp_path / name), 1e9)]:
        with tutti.Store(location, capacity) as store:
            assert store.contains([b"k"]) == [capacity == 1e9]
            store.put([b"k"], [b"v"])


def test_a_closed_store_is_not_ready(store):
    store.close()
    store.close()
    for call in [store.flush, lambda: store.contains([b"k"]), lambda: store.put([b"k"], [b"v"])]:
        with pytest.raises(tutti.NotReadyError):
            call()
    with pytest.raises(tutti.NotReadyError, match="store is closed"):
        store.get([b"k"], [bytearray(1)])


def test_each_status_has_a_class_that_pickles():
    kinds = tutti.Error.__subclasses__()
    assert len({kind.status for kind in kinds}) == 13
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("cause")))
        assert type(copy) is getattr(tutti, kind.__name__) and str(copy) == "cause"
