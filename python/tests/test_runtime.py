"""Objects and byte ranges, and plugins."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tutti_storage as tutti
from helpers import REPOSITORY, run_command


def test_ranges_come_back_on_every_backend(location):
    schemes = {"kv": "file", "striped": "striped", "erasure": "ec", "memfs": "memfs"}
    scheme = "striped" if isinstance(location, list) else schemes[location.stem]
    data = random.Random(0).randbytes(100_001)
    with tutti.Runtime(location) as runtime:
        target = runtime.create(f"{scheme}://a", "1MiB")
        runtime.write([(target, 7, data), (target, 0, b""), (target, 500_000, b"end")])
        target.flush()
        del target
        runtime.rename(f"{scheme}://a", f"{scheme}://b")
        assert runtime.list(f"{scheme}://") == {f"{scheme}://b": 1 << 20}
        target, first, second = runtime.open(f"{scheme}://b"), bytearray(100_008), bytearray(3)
        batch = runtime.submit_read([(target, 0, first), (target, 500_000, second)])
        assert batch.results() == [True, True] and batch.done()
        assert (first, second) == (bytes(7) + data, b"end")
        first.clear()
        target.discard(500_000, 2)
        target.resize(500_003)
        runtime.read([(target, target.size() - 3, second)])
        assert second == b"\0\0d"
        assert runtime.statistics()[0]["written_bytes"] == 100_004
        runtime.remove(target.uri)
        assert runtime.list(f"{scheme}://") == {}


def test_failures_have_the_class_of_their_status(tmp_path):
    runtime = tutti.Runtime(tmp_path)
    target = runtime.create("file://a", 10)
    for call, error in [
        (lambda: runtime.open("file://b"), tutti.NotFoundError),
        (lambda: runtime.open("file://../b"), tutti.InvalidArgumentError),
        (lambda: runtime.create("file://a", 1), tutti.AlreadyExistsError),
        (lambda: runtime.read([(target, 5, bytearray(6))]), tutti.OutOfRangeError),
        (lambda: runtime.read([(target, 0, b"read-only")]), tutti.InvalidArgumentError),
        (lambda: runtime.read([("file://a", 0, bytearray(1))]), TypeError),
        (lambda: runtime.read([(target, -1, bytearray(1))]), TypeError),
    ]:
        with pytest.raises(error):
            call()
    runtime.close()
    with pytest.raises(tutti.NotReadyError):
        runtime.open("file://a")


def test_a_failed_request_is_raised_with_its_number(tmp_path):
    with tutti.Runtime(tmp_path) as runtime:
        target = runtime.create("file://a", 8192)
        (tmp_path / "a").write_bytes(bytes(4096))
        requests = [(target, 0, bytearray()), (target, 0, bytearray(1))]
        batch = runtime.submit_read([*requests, (target, 4096, bytearray(4096))])
        assert [result is True for result in batch.results()] == [True, True, False]
        with pytest.raises(tutti.Error, match="request 2"):
            batch.wait()


def test_a_store_runs_on_a_third_party_plugin(tmp_path, run):
    # The Rust tests build plugins there too, so the dependencies are compiled once.
    example, built = REPOSITORY / "examples/mirror", REPOSITORY / "target/tmp/plugin-builds/target"
    settings = os.environ | {"CARGO_PROFILE_DEV_DEBUG": "false", "CARGO_INCREMENTAL": "0"}
    try:
        command = ["cargo", "build", "-q", "--target-dir", built]
        subprocess.run(command, cwd=example, env=settings, check=True)
    except FileNotFoundError:
        pytest.skip("needs cargo")
    for path in ["target/debug", "data/main", "data/backup"]:
        (tmp_path / path).mkdir(parents=True)
    shutil.copy(built / "debug/libtutti_plugin_mirror.so", tmp_path / "target/debug")
    (tmp_path / "mirror.yaml").write_text((example / "mirror.yaml").read_text())
    with tutti.Store(tmp_path / "mirror.yaml", "8MiB") as store:
        for number in range(100):
            assert store.put([str(number)], [bytes([number]) * 100_000]) == [True]
        refused = run("tutti.Store('mirror.yaml', '8MiB')", status=1)
        assert "BusyError" in refused.stderr
    assert sum(file.stat().st_size for file in tmp_path.glob("data/*/*")) <= 8 << 20
    with tutti.Store(tmp_path / "mirror.yaml", "8MiB") as store:
        into = bytearray(100_000)
        assert store.get(["99"], [into]) == [True] and into == b"c" * 100_000


def test_plugins_beside_the_package_come_before_its_own(tmp_path, run):
    package = tmp_path / "tutti_storage"
    package.mkdir()
    for file in Path(tutti.__file__).parent.glob("*.*"):
        (package / file.name).symlink_to(file)
    (package / "libtutti_plugin_local_nvme.so").write_text("not a library")
    assert str(package / "libtutti") in run("tutti.Runtime('kv')", status=1).stderr


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy.stubtest", "tutti_storage._native"]
    command += ["--mypy-config-file", REPOSITORY / "pyproject.toml"]
    done = run_command(command, tmp_path)
    assert done.returncode == 0, done.stdout


def test_importing_needs_no_other_package(run):
    run("sys.exit(any(name in sys.modules for name in ['torch', 'numpy', 'vllm', 'lmcache']))")


def test_a_change_to_a_read_only_runtime_is_a_permission_error(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with tutti.Runtime(tmp_path, read_only=True) as runtime:
        for change in [
            lambda: runtime.write([(runtime.open("file://a"), 0, b"new")]),
            lambda: runtime.create("file://b", 1),
            lambda: runtime.remove("file://a"),
        ]:
            with pytest.raises(PermissionError) as raised:
                change()
            assert raised.value.status == "PERMISSION_DENIED"
    assert (tmp_path / "a").read_bytes() == b"old"
