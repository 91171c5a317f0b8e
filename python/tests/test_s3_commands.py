"""The `tutti` command on a bucket. The tests are here because the server's fixtures are."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import runs
from helpers import REPOSITORY, wait_until
from remote_nodes import fetch, keys, objects, value
from s3_server import ACCESS_KEY, SECRET_KEY, use_endpoint
from tutti_storage import Store

PROGRAM = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")) / "debug/tutti"
CONFIG = REPOSITORY / "config/s3.yaml"
MIB = 1 << 20

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="needs the `tutti` of `cargo build`")


@pytest.fixture
def tutti(tmp_path):
    def tutti(*arguments, status=0, stdin=b""):
        command = [PROGRAM, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, input=stdin, capture_output=True, timeout=120, check=False
        )
        assert done.returncode == status, (done.stdout[-3000:], done.stderr)
        return done.stderr.decode() if status else done.stdout

    return tutti


@pytest.mark.parametrize("config", [(), ("-c", CONFIG)])
def test_an_object_is_put_listed_fetched_and_removed(tutti, bucket, tmp_path, config):
    (tmp_path / "file").write_bytes(data := os.urandom(17 * MIB))
    tutti("put", *config, "file", uri := f"{bucket}/a b?#%20")
    tutti("put", *config, "-", f"{bucket}/empty")
    tutti("get", *config, uri, "copy")
    assert (tmp_path / "copy").read_bytes() == data
    assert tutti("get", *config, f"{bucket}/empty", "-") == b""
    assert json.loads(tutti("stat", *config, uri, "--json"))["size"] == len(data)
    [listed] = json.loads(tutti("ls", *config, f"{bucket}/a", "--json"))
    assert (listed["uri"], listed["size"]) == (uri, len(data))
    assert abs(listed["modified"]["secs_since_epoch"] - time.time()) < 3600
    tutti("rm", *config, uri)
    assert "NOT_FOUND" in tutti("rm", *config, uri, status=1)
    assert tutti("ls", *config, f"{bucket}/").split() == [b"0", f"{bucket}/empty".encode()]


def test_the_backend_conforms_and_leaves_nothing(tutti, bucket):
    checks = json.loads(tutti("conformance", bucket, "--json"))["checks"]
    ours = [it for it in checks if it["name"].startswith(("whole_objects::", "capabilities::"))]
    assert len(ours) > 10 and all(check["verdict"] == "passed" for check in ours)
    assert tutti("ls", bucket) == b""
    assert b"1 passed" in tutti("conformance", "-c", CONFIG, "bad_uris", bucket)
    assert "s3://bucket/scratch" in tutti("conformance", "-c", CONFIG, status=2)


def test_a_put_that_fails_aborts_its_upload_and_keeps_the_old_object(tutti, bucket, s3_proxy):
    tutti("put", "-", uri := f"{bucket}/key", stdin=b"old")
    s3_proxy.inject("full", only=lambda request: "partNumber=2" in request.path)
    assert "RESOURCE_EXHAUSTED" in tutti("put", "-", uri, stdin=bytes(17 * MIB), status=1)
    assert s3_proxy.counts["DELETE"] == 1 and tutti("get", uri, "-") == b"old"


def test_an_interrupted_put_stores_nothing(tutti, bucket, s3_proxy):
    with subprocess.Popen([PROGRAM, "put", "-", f"{bucket}/key"], stdin=subprocess.PIPE) as put:
        put.stdin.write(bytes(9 * MIB))
        put.stdin.flush()
        # The first part is sent before the input has ended.
        wait_until(lambda: s3_proxy.counts["PUT"])
        put.send_signal(signal.SIGINT)
    assert put.returncode == -signal.SIGINT
    assert s3_proxy.counts["DELETE"] == 1 and tutti("ls", bucket) == b""


def test_check_shows_no_secret(tutti, tmp_path, monkeypatch):
    use_endpoint(monkeypatch, "http://user:hidden@127.0.0.1:1")
    resource = {"type": "s3", "endpoint": "http://user:hidden@127.0.0.1:1"}
    (tmp_path / "bad.yaml").write_text(runs.config_text(resource, "s3", "s3", "s3"))
    text = tutti("check", CONFIG).decode() + tutti("check", "bad.yaml", status=1)
    assert "timeout_seconds = 5" in text and "endpoint: has a user" in text
    assert not any(secret in text for secret in ["hidden", ACCESS_KEY, SECRET_KEY])


def test_any_other_uri_needs_a_config(tutti):
    assert "--config" in tutti("get", "file://a", "-", status=2)
    assert "--config" in tutti("ls", status=2)


def test_store_clear_empties_the_bucket_unless_it_is_local(tutti, node, bucket):
    with node("first") as store:
        store.put(["key"], [value(0)])
    assert json.loads(tutti("store", "stat", "first", "--json"))["remote"] == bucket
    assert json.loads(tutti("store", "clear", "first", "--local", "--json"))["remote"] is None
    assert fetch(node("first"), ["key"]) == [None] and len(objects(bucket)) == 1
    assert b"removed 1 object" in tutti("store", "clear", "first")
    assert not objects(bucket)


def test_store_clear_empties_the_bucket_while_a_drive_is_absent(tutti, bucket, tmp_path):
    drives = [tmp_path / name for name in "abc"]
    [drive.mkdir() for drive in drives]
    for namespace in ["tenant-1", "tenant-2"]:
        with Store(drives, "64MiB", remote=bucket, namespace=namespace) as store:
            store.put(keys(6), map(value, range(6)))
    shutil.rmtree(drives[2])
    clear = ["store", "clear", *"abc", "--namespace-prefix", "tenant-"]
    assert "keeps their bytes" in tutti(*clear, status=1)
    assert not objects(bucket)
    assert json.loads(tutti("store", "stat", *"abc", "--json"))["keys"] == 0
