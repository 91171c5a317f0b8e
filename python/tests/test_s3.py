"""The `s3` backend against a real server, and behind a proxy that injects faults."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
import runs
import tutti_storage as tutti
from s3_proxy import Proxy, Reply
from s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, use_endpoint

MIB = 1 << 20
# Nothing listens here, and the tests that name it make no request.
UNUSED_ENDPOINT = "http://127.0.0.1:1"


@pytest.fixture
def configured(tmp_path):
    """Starts a runtime whose resource has these settings."""

    def configured(**settings):
        text = runs.config_text({"type": "s3", **settings}, "s3", "s3", "s3")
        (path := tmp_path / "s3.yaml").write_text(text)
        return tutti.Runtime(path)

    return configured


@pytest.fixture
def runtime(s3_proxy):
    with tutti.Runtime("s3://") as runtime:
        yield runtime


@pytest.fixture
def impatient(s3_proxy, configured):
    with configured(timeout_seconds=1) as runtime:
        yield runtime


@pytest.fixture
def stored(runtime, bucket, s3_proxy):
    """Stores random bytes, and forgets the requests that this took."""

    def stored(size, name="object"):
        runtime.write_object(uri := f"{bucket}/{name}", data := os.urandom(size))
        s3_proxy.requests.clear()
        return uri, data

    return stored


def read_opened(runtime, uri):
    target = runtime.open(uri)
    runtime.read([(target, 0, buffer := bytearray(target.size()))])
    return buffer


def test_each_call_is_one_request(runtime, bucket, s3_proxy):
    assert not s3_proxy.connections
    runtime.write_object(uri := f"{bucket}/dir/3f00", data := os.urandom(5000))
    assert runtime.read_object(uri, 100, 50) == data[100:150]
    assert runtime.list(f"{bucket}/dir/3f") == {uri: 5000}
    runtime.remove(uri)
    with pytest.raises(tutti.NotFoundError):
        runtime.read_object(uri)
    put, get, listing, delete, miss = s3_proxy.requests
    assert (put.method, put.headers["x-amz-content-sha256"]) == ("PUT", "UNSIGNED-PAYLOAD")
    assert (get.method, get.headers["range"]) == ("GET", "bytes=100-149")
    assert parse_qs(urlsplit(listing.path).query)["prefix"] == [uri.split("/", 3)[3][:-2]]
    assert (delete.method, miss.method) == ("DELETE", "GET")
    [statistics] = runtime.statistics()
    assert (statistics["read_bytes"], statistics["written_bytes"]) == (50, 5000)
    assert statistics["counters"] == {"http_requests": 5, "http_retries": 0}


def test_a_large_object_moves_in_parallel_parts_and_ranges(runtime, bucket, s3_proxy):
    # These requests pass only if all four are in flight together.
    together = threading.Barrier(4, timeout=4)
    starts = [f"bytes={n * 8 * MIB}-" for n in (2, 3, 4, 5)]
    parts = [f"partNumber={n}&" for n in (1, 2, 3, 4)]

    def meet(request):
        if any(text in request.path + request.headers.get("range", "") for text in starts + parts):
            together.wait()

    s3_proxy.before = meet
    runtime.write_object(uri := f"{bucket}/large", data := os.urandom(64 * MIB + 1))
    assert s3_proxy.counts == {"POST": 2, "PUT": 9}
    assert runtime.read_object(uri) == data
    assert read_opened(runtime, uri) == data


def test_adjacent_reads_share_a_request(runtime, stored, s3_proxy):
    uri, data = stored(100_000)
    target, buffers = runtime.open(uri), [bytearray(1000) for _ in range(100)]
    runtime.read([(target, n * 1000, buffers[n]) for n in reversed(range(100))])
    assert b"".join(buffers) == data and s3_proxy.counts == {"GET": 2}


def test_the_connections_of_128_callers_are_kept(runtime, stored, s3_proxy):
    (uri, data), together = stored(100), threading.Barrier(128, timeout=4)
    s3_proxy.before = lambda _: together.wait()
    with ThreadPoolExecutor(128) as threads:
        assert set(threads.map(runtime.read_object, [uri] * 256)) == {data}
    assert s3_proxy.connections < 192


def test_a_listing_follows_its_pages(bucket):
    uris = [f"{bucket}/{number:04}" for number in range(1001)]
    with tutti.Runtime("s3://") as runtime, ThreadPoolExecutor(8) as threads:
        list(threads.map(runtime.write_object, uris, [b""] * len(uris)))
        assert list(runtime.list(f"{bucket}/")) == uris


def test_the_marker_of_a_folder_is_not_listed(runtime, s3_proxy):
    def answer(request):
        if request.method == "HEAD":
            return Reply(200 if request.path == "/b/empty" else 404, headers={"etag": '"1"'})
        rest = "<Size>0</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
        contents = "".join(f"<Contents><Key>{key}</Key>{rest}</Contents>" for key in keys)
        return Reply(200, f"<ListBucketResult>{contents}</ListBucketResult>".encode())

    s3_proxy.before = answer
    keys = ["empty", "empty/", "empty/a", "folder-2", "folder/", "folder/a"]
    listed = [uri.removeprefix("s3://b/") for uri in runtime.list("s3://b")]
    assert listed == ["empty", "empty/a", "folder-2", "folder/a"]
    keys = ["a//b"]
    with pytest.raises(tutti.UnsupportedError, match="list a longer prefix"):
        runtime.list("s3://b")


@pytest.mark.parametrize(
    ("reply", "error", "text"),
    [
        (Reply(404, b"<html>Not here</html>"), tutti.DeviceError, "that of an S3 server"),
        (Reply(200, b"<html>Welcome</html>", {"etag": '"1"'}), tutti.DeviceError, "is not S3's"),
        (
            Reply(301, headers={"x-amz-bucket-region": "eu-west-1", "location": "/elsewhere"}),
            tutti.InvalidArgumentError,
            "set AWS_REGION to eu-west-1",
        ),
    ],
)
def test_a_wrong_server_or_region_is_not_a_miss(runtime, s3_proxy, reply, error, text):
    s3_proxy.before = lambda _: reply
    with pytest.raises(error, match=text):
        runtime.read_object("s3://b/key")
    assert {request.path for request in s3_proxy.requests} == {"/b/key"}


def test_a_missing_bucket_is_not_a_missing_object(runtime):
    uri = "s3://no-such-bucket/key"
    for call in [runtime.read_object, runtime.open, runtime.list]:
        with pytest.raises(tutti.NotReadyError, match="NoSuchBucket; create the bucket"):
            call(uri)
    with pytest.raises((tutti.NotReadyError, tutti.PermissionDeniedError)):
        runtime.write_object(uri, b"")


def test_a_resource_with_a_prefix_reaches_nothing_else(runtime, bucket, configured):
    runtime.write_object(f"{bucket}/inside-not/key", b"other")
    with configured(bucket=BUCKET, prefix=bucket.rpartition("/")[2] + "/inside") as inside:
        inside.write_object("s3://a/b", b"abc")
        assert inside.list("s3://") == {"s3://a/b": 3}
        with pytest.raises(tutti.InvalidArgumentError, match=r"`\.\.`"):
            inside.read_object("s3://../inside-not/key")
    assert runtime.read_object(f"{bucket}/inside/a/b") == b"abc"


def test_a_read_only_runtime_changes_nothing(stored, s3_proxy):
    uri, data = stored(10)
    with tutti.Runtime("s3://", read_only=True) as runtime:
        for change in [runtime.remove, lambda uri: runtime.write_object(uri, b"")]:
            with pytest.raises(tutti.PermissionDeniedError, match="read-only"):
                change(uri)
        assert runtime.read_object(uri) == data and s3_proxy.counts == {"GET": 1}


def test_a_brief_throttle_is_retried_and_a_lasting_one_fails(runtime, impatient, stored, s3_proxy):
    uri, data = stored(1000)
    for call in [runtime.read_object, runtime.list, lambda uri: runtime.write_object(uri, data)]:
        s3_proxy.inject("slow_down", times=3)
        call(uri)
    assert s3_proxy.counts == {"GET": 8, "PUT": 4}
    s3_proxy.inject("slow_down")
    with pytest.raises(tutti.BusyError, match="503 SlowDown"):
        impatient.read_object(uri)


def refusal(status, code):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode())


@pytest.mark.parametrize("reply", [refusal(200, "SlowDown"), Reply(200, b"<html></html>")])
def test_a_reply_that_is_no_listing_is_not_an_empty_one(runtime, s3_proxy, reply):
    s3_proxy.before = lambda _: reply
    with pytest.raises((tutti.BusyError, tutti.DeviceError), match=r"200 SlowDown|is not S3's"):
        runtime.list("s3://b")


def test_a_missing_object_is_removed_even_if_the_server_says_404(runtime, s3_proxy):
    s3_proxy.before = lambda _: refusal(404, "NoSuchKey")
    runtime.remove("s3://b/key")
    assert s3_proxy.counts == {"DELETE": 1}


@pytest.mark.parametrize("code", ["RequestTimeout", "KMS.ThrottlingException"])
def test_a_put_outlasts_a_transient_400(runtime, bucket, s3_proxy, code):
    replies = [refusal(400, code)]
    s3_proxy.before = lambda _: replies and replies.pop()
    runtime.write_object(uri := f"{bucket}/key", b"value")
    assert not replies and runtime.read_object(uri) == b"value"


def test_an_upload_waits_for_its_buffers_and_its_completion(configured, bucket, s3_proxy):
    def answer(request):
        if "partNumber=1&" in request.path:
            time.sleep(1.5)
        if request.method == "POST" and "uploadId=" in request.path:
            return Reply(200, b'<Result><ETag>"1"</ETag></Result>', spaces=20)

    s3_proxy.before = answer
    with configured(timeout_seconds=1) as runtime:
        runtime.write_object(f"{bucket}/key", bytes(64 * MIB + 1))
    assert s3_proxy.counts == {"POST": 2, "PUT": 9}


def test_a_full_bucket_keeps_its_object(runtime, stored, s3_proxy):
    uri, data = stored(1000)
    s3_proxy.inject("full")
    with pytest.raises(tutti.ResourceExhaustedError, match="quota"):
        runtime.write_object(uri, b"new")
    assert s3_proxy.counts == {"PUT": 1} and runtime.read_object(uri) == data


@pytest.mark.parametrize("fault", ["cut", "short"])
def test_a_short_body_is_an_error(impatient, stored, s3_proxy, fault):
    uri, _ = stored(100_000)
    target = impatient.open(uri)
    s3_proxy.inject(fault)
    with pytest.raises((tutti.DeviceError, tutti.TimeoutError)):
        impatient.read_object(uri)
    with pytest.raises((tutti.DeviceError, tutti.TimeoutError)):
        impatient.read([(target, 0, bytearray(100_000))])


def test_a_broken_body_is_resumed_only_from_the_same_version(runtime, stored, s3_proxy):
    uri, data = stored(100_000)
    s3_proxy.inject("cut", times=1)
    assert runtime.read_object(uri) == data
    assert s3_proxy.requests[1].headers["range"] == "bytes=50000-99999"

    def replace(request):
        if request.headers.get("range") == "bytes=50000-99999":
            runtime.write_object(uri, bytes(100_000))

    s3_proxy.before = replace
    s3_proxy.inject("cut", times=1)
    with pytest.raises(tutti.DeviceError):
        runtime.read_object(uri)


def test_an_object_that_is_replaced_between_ranges_is_read_again(runtime, stored, s3_proxy):
    (uri, _), new = stored(9 * MIB), os.urandom(9 * MIB)

    def replace_once(request):
        if request.headers.get("range", "").startswith(f"bytes={8 * MIB}-"):
            s3_proxy.before = None
            runtime.write_object(uri, new)

    s3_proxy.before = replace_once
    assert runtime.read_object(uri) == new


def test_a_silent_server_fails_every_call_once(impatient, stored, s3_proxy):
    uri, data = stored(1000)
    target = impatient.open(uri)
    s3_proxy.inject("silent")
    s3_proxy.requests.clear()
    calls = [impatient.read_object, impatient.open, impatient.list, impatient.remove]
    calls.append(lambda uri: impatient.write_object(uri, data))
    with ThreadPoolExecutor(len(calls)) as threads:
        for future in [threads.submit(call, uri) for call in calls]:
            assert isinstance(future.exception(), tutti.TimeoutError)
            assert "was silent for 1s" in str(future.exception())
    assert len(s3_proxy.requests) == len(calls)
    # Only the reads that were in flight are sent, and the others fail with them.
    batch = impatient.submit_read([(target, 2 * n, bytearray(1)) for n in range(500)])
    assert all(isinstance(result, tutti.TimeoutError) for result in batch.results())
    assert len(s3_proxy.requests) <= len(calls) + 32
    s3_proxy.heal()
    assert read_opened(impatient, uri) == data


def test_one_hung_connection_does_not_fail_a_batch(impatient, stored, s3_proxy):
    uri, data = stored(1000)
    target, buffers = impatient.open(uri), [bytearray(1) for _ in range(8)]
    s3_proxy.inject("silent", times=1)
    impatient.read([(target, 2 * n, buffer) for n, buffer in enumerate(buffers)])
    assert b"".join(buffers) == data[:16:2]


def test_a_slow_transfer_is_cut_off_only_below_the_least_rate(configured, stored, s3_proxy):
    uri, data = stored(30_000)
    s3_proxy.inject("trickle")
    with configured(timeout_seconds=1, min_bytes_per_second="1KiB") as runtime:
        assert runtime.read_object(uri) == data
    with configured(timeout_seconds=1) as runtime, pytest.raises(tutti.TimeoutError, match="slow"):
        runtime.read_object(uri)


def test_a_runtime_outlives_a_stopped_and_a_killed_server(private_s3_server, configured):
    server, uri = private_s3_server, f"{private_s3_server.new_prefix()}/key"
    with tutti.Runtime("s3://") as runtime, configured(timeout_seconds=0.3) as impatient:
        runtime.write_object(uri, b"kept")
        with server.stopped(), pytest.raises(tutti.TimeoutError):
            impatient.write_object(f"{uri}-2", bytes(32 * MIB))
        assert runtime.read_object(uri) == b"kept"
        server.kill()
        with pytest.raises(tutti.DeviceError, match="Connection refused"):
            runtime.read_object(uri)
        server.start()
        assert runtime.read_object(uri) == b"kept"


def test_no_secret_is_in_an_error_or_the_log(s3_proxy, bucket, monkeypatch, caplog):
    caplog.set_level(1)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the-session-token")
    s3_proxy.inject("denied")
    texts = []
    with tutti.Runtime("s3://") as runtime:
        calls = [runtime.read_object, runtime.open, runtime.list, runtime.remove]
        for call in [*calls, lambda uri: runtime.write_object(uri, b"")]:
            with pytest.raises(tutti.PermissionDeniedError, match="SignatureDoesNotMatch") as error:
                call(f"{bucket}/key")
            texts.append(str(error.value))
        text = " ".join([*texts, json.dumps(runtime.statistics()), caplog.text])
    assert all(seen.headers["x-amz-security-token"] for seen in s3_proxy.requests)
    for secret in [ACCESS_KEY, SECRET_KEY, "the-session-token", "Signature="]:
        assert secret not in text


def test_the_server_refuses_a_wrong_key(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with tutti.Runtime("s3://") as runtime, pytest.raises(tutti.PermissionDeniedError, match="403"):
        runtime.read_object(f"{bucket}/key")


def test_missing_credentials_are_not_a_missing_object(s3_proxy, bucket, monkeypatch):
    # The proxy stands in for the instance metadata service, and has no credentials to give.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3_proxy.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "")
    for is_disabled in [True, False]:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", str(is_disabled))
        with (
            tutti.Runtime("s3://") as runtime,
            pytest.raises(tutti.PermissionDeniedError, match="no credentials"),
        ):
            runtime.read_object(f"{bucket}/key")
        assert bool(s3_proxy.requests) != is_disabled


def test_the_most_specific_endpoint_and_region_win(s3_proxy, bucket, monkeypatch, configured):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        wrong = f"http://127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.setenv("AWS_REGION", "")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "default-1")
        for name in ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"]:
            monkeypatch.setenv(name, s3_proxy.endpoint + "/")
            with tutti.Runtime("s3://") as runtime:
                runtime.list(bucket)
            monkeypatch.setenv(name, wrong)
            monkeypatch.setenv("AWS_REGION", "named-1")
        with configured(endpoint=s3_proxy.endpoint, region="config-1") as runtime:
            runtime.list(bucket)
    regions = [seen.headers["authorization"].split("/")[2] for seen in s3_proxy.requests]
    assert regions == ["default-1", "named-1", "named-1", "config-1"]


def test_https_needs_a_trusted_certificate(s3_server, bucket, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    command += " -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with Proxy(s3_server.port, tls) as proxy:
        use_endpoint(monkeypatch, proxy.endpoint)
        with tutti.Runtime("s3://") as runtime, pytest.raises(tutti.DeviceError, match="CA_BUNDLE"):
            runtime.list(bucket)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "cert.pem"))
        with tutti.Runtime("s3://") as runtime:
            runtime.write_object(f"{bucket}/key", data := os.urandom(MIB))
            assert runtime.read_object(f"{bucket}/key") == data


def test_a_forked_child_uses_its_own_runtime_and_spares_its_parents(bucket, run):
    run(f"""
        uri = "{bucket}/key"
        with tutti.Runtime("s3://") as runtime:
            runtime.write_object(uri, b"parent")
            if (child := os.fork()) == 0:
                try:
                    runtime.read_object(uri)
                except tutti.InvalidArgumentError:
                    del runtime
                    with tutti.Runtime("s3://") as own:
                        own.write_object(uri, own.read_object(uri) + b" child")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert runtime.read_object(uri) == b"parent child"
    """)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "http://user:hidden@127.0.0.1:1"),
        ("AWS_ENDPOINT_URL", "user:hidden@127.0.0.1:1"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1?token=hidden"),
        ("AWS_SECRET_ACCESS_KEY", "hidden\n"),
        ("AWS_SECRET_ACCESS_KEY", ""),
        ("AWS_REGION", "us east"),
        ("AWS_CA_BUNDLE", "/no/such/file"),
    ],
)
def test_a_bad_variable_is_named_and_a_secret_is_not_quoted(monkeypatch, name, value):
    use_endpoint(monkeypatch, UNUSED_ENDPOINT)
    monkeypatch.setenv(name, value)
    with pytest.raises(tutti.InvalidArgumentError, match=name) as error:
        tutti.Runtime("s3://")
    assert "hidden" not in str(error.value)


def test_bad_names_and_settings_are_refused_without_a_request(monkeypatch, configured):
    use_endpoint(monkeypatch, UNUSED_ENDPOINT)
    with tutti.Runtime("s3://") as runtime:
        names = ["", "b", "b/", "/key", "b?x/key", "../key", "b/a/", "b//a", "b/a/../c", "b/a\n"]
        for name in [*names, "b/" + "x" * 1025]:
            with pytest.raises(tutti.InvalidArgumentError):
                runtime.write_object(f"s3://{name}", b"")
        assert runtime.statistics()[0]["counters"]["http_requests"] == 0
    with pytest.raises(tutti.InvalidArgumentError, match="name the bucket in each URI"):
        tutti.Runtime("s3://bucket")
    bad = {"bucket": "s3://b", "prefix": "a", "timeout_seconds": 0, "min_bytes_per_second": 0}
    for key, value in bad.items():
        with pytest.raises(tutti.InvalidArgumentError, match=rf"resources\[0\]\.{key}: "):
            configured(**{key: value})
