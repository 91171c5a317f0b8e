"""Looking inside a store and tending it, in its owner and from another process."""

import contextlib
import random
import shutil

import pytest
import tutti_storage as tutti
from helpers import on_backends, other_process, wait_until

VALUES = {b"%d" % n: random.Random(n).randbytes(10_000) for n in range(8)}


@pytest.fixture(params=["owner", "attached"])
def filled(request, tmp_path):
    """A store on two drives, with `VALUES` in the namespace `ours`."""
    paths = [tmp_path / "a", tmp_path / "b"]
    owner = other_process(*paths) if request.param == "attached" else contextlib.nullcontext()
    with owner, tutti.Store(paths, "64MiB", namespace="ours") as store:
        assert all(store.put(VALUES, list(VALUES.values())))
        yield store


def is_in_files(directory, value):
    return any(value[:64] in path.read_bytes() for path in directory.rglob("*.segment"))


def test_stat_has_the_drives_the_namespaces_and_the_processes(filled, tmp_path):
    stat = filled.stat()
    assert stat.keys() > filled.statistics().keys()
    assert (stat["keys"], stat["bytes"], stat["healthy"]) == (8, 80_000, True)
    assert stat["namespaces"] == [{"name": "ours", "keys": 8, "bytes": 80_000}]
    drives = [(drive["name"], drive["keys"]) for drive in stat["drives"]]
    assert drives == [(str(tmp_path / name), 4) for name in "ab"]
    assert stat["processes"][0]["role"] == "owner"


def test_verify_reports_its_progress_and_drops_a_damaged_value(filled, tmp_path, flip):
    value, steps = VALUES[b"3"], []
    flip(tmp_path / ("a" if is_in_files(tmp_path / "a", value) else "b"), value)
    found = filled.verify(progress=steps.append)
    assert steps[-1] == found and found["finished"]
    assert (found["keys"], found["damaged"], found["bytes_done"]) == (8, 1, 80_000)
    assert filled.contains(VALUES) == [key != b"3" for key in VALUES]
    scrubbed = filled.maintain("scrub")
    assert (scrubbed["bytes_done"], scrubbed["failed_objects"]["count"]) == (70_000, 0)


def test_clear_takes_one_namespace_or_the_whole_store(filled, tmp_path):
    with tutti.Store([tmp_path / "b", tmp_path / "a"]) as unnamed:
        unnamed.put([b"k"], [b"v"])
        filled.clear("")
        assert unnamed.contains([b"k"]) == [False] and all(filled.contains(VALUES))
        unnamed.clear()
    assert not any(filled.contains(VALUES))
    assert not any(is_in_files(tmp_path, value) for value in VALUES.values())


def test_resize_evicts_until_the_store_fits(filled):
    filled.put([b"big %d" % n for n in range(24)], [bytes(1 << 20)] * 24)
    filled.resize("16 MiB")
    counts = filled.statistics()
    assert counts["used_bytes"] <= counts["capacity_bytes"] == 16 << 20 and counts["evictions"] > 0


def test_a_lost_drive_is_unhealthy_until_it_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tutti.Store(["a", "b"], "64MiB") as store:
        store.put(VALUES, list(VALUES.values()))
        assert store.health()["healthy"]
    shutil.move("b", "lost")
    (tmp_path / "b").mkdir()
    with tutti.Store(["a", "b"]) as store:
        health = store.health()
        assert [bool(drive["problem"]) for drive in health["drives"]] == [False, True]
        assert not health["healthy"] and sum(store.contains(VALUES)) == 4
        assert store.maintain()["finished"] and not store.health()["healthy"]
        assert store.maintain(replace=["b"])["finished"]
        wait_until(lambda: store.health()["healthy"])


@on_backends("erasure")
@pytest.mark.parametrize("kind", [tutti.Store, tutti.Runtime])
def test_an_erasure_set_is_rebuilt(location, tmp_path, kind):
    with tutti.Store(location, "64MiB") as store:
        store.put(VALUES, list(VALUES.values()))
    shutil.rmtree(tmp_path / "d0")
    (tmp_path / "d0").mkdir()
    with kind(location) as handle:
        assert not handle.health()["healthy"]
        done = handle.maintain(replace=tmp_path / "d0", progress=(steps := []).append)
        assert steps[-1] == done and done["finished"] and done["bytes_repaired"] > 0
        assert "cursor" not in done and handle.health()["healthy"]
        assert handle.maintain("scrub")["failed_objects"] == {"count": 0, "messages": []}
    shutil.rmtree(tmp_path / "d1")
    with tutti.Store(location, read_only=True) as store:
        into = [bytearray(10_000) for _ in VALUES]
        assert all(store.get(VALUES, into)) and into == list(VALUES.values())


def test_an_exception_from_progress_reaches_the_caller(filled):
    with pytest.raises(ZeroDivisionError):
        filled.verify(progress=lambda _: 1 / 0)
    assert filled.verify()["keys"] == 8


def test_wrong_arguments_are_clear_errors(store, tmp_path):
    with tutti.Store(tmp_path / "kv", read_only=True) as reader, tutti.Runtime(tmp_path) as runtime:
        for call, error, cause in [
            (lambda: store.maintain("repair"), ValueError, 'pass "rebuild" or "scrub"'),
            (lambda: store.maintain("scrub", replace=["a"]), ValueError, "replaces no drive"),
            (lambda: store.maintain(replace=[tmp_path]), ValueError, "is not a drive of the store"),
            (lambda: store.maintain(replace=[7]), TypeError, "`replace` has the type int"),
            (lambda: store.verify(progress=True), TypeError, "`progress` has the type bool"),
            (lambda: store.resize("lots"), ValueError, "capacity: `lots`"),
            (lambda: store.resize(100), ValueError, "capacity of 100 bytes"),
            (reader.clear, PermissionError, "read"),
            (lambda: reader.resize("8MiB"), PermissionError, "read"),
            (runtime.health, tutti.UnsupportedError, "no backend of this runtime keeps redundancy"),
            (lambda: runtime.maintain(scheme="ec"), tutti.NotFoundError, "ec"),
        ]:
            with pytest.raises(error, match=cause):
                call()
