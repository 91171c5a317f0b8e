"""Opening a store that exists: with no capacity, or for reading alone."""

import os
import shutil

import pytest
import tutti_storage as tutti
from helpers import on_backends, with_mount

on_drives = on_backends("local", "list", "striped", "erasure")


def snapshot(directory):
    def describe(path):
        status = path.stat()
        return status.st_mode, status.st_mtime_ns, path.is_file() and path.read_bytes()

    return {path: describe(path) for path in directory.rglob("*")}


def fill(location):
    with tutti.Store(location, "24MiB") as store:
        assert store.put([b"k"], [b"value"]) == [True]


def assert_read_changes_nothing(location, directory):
    before = snapshot(directory)
    with tutti.Store(location, read_only=True) as store:
        assert store.get([b"k"], [into := bytearray(5)]) == [True] and into == b"value"
    assert snapshot(directory) == before


@on_drives
def test_with_no_capacity_a_store_keeps_its_previous_capacity(location):
    fill(location)
    with tutti.Store(location) as store:
        assert store.statistics()["capacity_bytes"] == 24 << 20
        assert store.contains([b"k"]) == store.put([b"new"], [b"v"]) == [True]


@on_drives
@pytest.mark.parametrize("capacity", [None, "1MiB"])
def test_reading_changes_no_byte_and_no_mode(location, tmp_path, capacity):
    fill(location)
    for path in tmp_path.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    before = snapshot(tmp_path)
    with tutti.Store(location, capacity, read_only=True) as store:
        assert store.get([b"k"], [into := bytearray(5)]) == [True] and into == b"value"
        for change in [lambda: store.put([b"k"], [b"v"]), lambda: store.delete([b"k"])]:
            with pytest.raises(tutti.PermissionDeniedError):
                change()
    assert snapshot(tmp_path) == before


@on_drives
@pytest.mark.parametrize("options", [{}, {"capacity": "24MiB", "read_only": True}])
@pytest.mark.parametrize("state", ["no directories", "empty directories", "another store"])
def test_a_store_that_is_absent_is_not_made(location, tmp_path, options, state):
    if state != "no directories":
        fill(location)
    if state == "empty directories":
        for drive in filter(os.path.isdir, list(tmp_path.iterdir())):
            shutil.rmtree(drive)
            drive.mkdir()
    before = snapshot(tmp_path)
    with pytest.raises(tutti.NotFoundError, match="there is no store"):
        tutti.Store(location, name="absent", **options)
    assert snapshot(tmp_path) == before


@on_drives
def test_a_store_on_a_read_only_mount_can_be_read(location, tmp_path, run):
    prefix = with_mount('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', tmp_path)
    fill(location)
    paths = list(map(str, location if isinstance(location, list) else [location]))
    program = f"""
        import pytest
        with tutti.Store({paths}, read_only=True) as store:
            assert store.get([b"k"], [into := bytearray(5)]) == [True] and into == b"value"
        with pytest.raises(PermissionError):
            tutti.Store({paths}, "24MiB")
    """
    run(program, prefix=prefix)


@on_backends("erasure")
def test_a_reader_does_not_recreate_a_lost_drive_despite_its_config(location, tmp_path):
    fill(location)
    shutil.rmtree(tmp_path / "d0")
    assert_read_changes_nothing(location, tmp_path)


@on_backends("erasure")
def test_a_reader_needs_no_lock_files(location, tmp_path):
    fill(location)
    locks = [*tmp_path.rglob("locks"), *tmp_path.rglob("*.lock")]
    assert len([path.unlink() for path in locks]) == 6
    with tutti.Store(location, read_only=True) as store:
        assert store.get([b"k"], [bytearray(5)]) == [True]


@on_backends("striped")
def test_a_list_opens_the_store_that_is_striped_over_it(location, tmp_path):
    fill(location)
    assert_read_changes_nothing([tmp_path / f"d{n}" for n in range(3)], tmp_path)


@on_backends("striped")
def test_a_reader_skips_a_segment_that_a_kill_left_half_made(location, tmp_path):
    fill(location)
    with tutti.Runtime(location) as runtime:
        runtime.create("striped://kv.0000000002.segment", 1 << 20)
    [descriptor] = (tmp_path / "d0").rglob("kv.0000000002.segment.stripe")
    descriptor.rename(descriptor.with_suffix(".intent"))
    assert_read_changes_nothing(location, tmp_path)
