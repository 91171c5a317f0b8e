"""A real S3 server on loopback, and the fixtures that point the `AWS_*` variables at it."""

import contextlib
import http.client
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from s3_proxy import Proxy

ACCESS_KEY, SECRET_KEY = "tutti-test-access-key", "tutti-test-secret-key"
BUCKET = "tutti"
_START_SECONDS = 60


def find_weed():
    return shutil.which(os.environ.get("TUTTI_TEST_WEED") or "weed")


def aws_variables(endpoint):
    """With its own endpoint and keys, a client asks no other host for anything."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def use_endpoint(monkeypatch, endpoint):
    """Replaces all `AWS_*` variables. A store or a runtime reads them when it is opened."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_variables(endpoint).items():
        monkeypatch.setenv(name, value)


def _free_ports():
    """A service's port, and the one 10000 above it, where its clients expect gRPC.

    Both are below the kernel's ephemeral range, so that no connection takes one before a restart.
    """
    while True:
        port = random.SystemRandom().randrange(12000, 22000)
        with socket.socket() as one, socket.socket() as other, contextlib.suppress(OSError):
            one.bind(("127.0.0.1", port))
            other.bind(("127.0.0.1", port + 10000))
            return port, port + 10000


class _Weed:
    """One process of SeaweedFS, with a port and a gRPC port for each of its services."""

    def __init__(self, weed, directory, services):
        self._weed, self._directory, self._process = weed, Path(directory), None
        self._ports = {name: _free_ports() for name in services}
        (self._directory / "data").mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *details):
        self.kill()
        shutil.rmtree(self._directory / "data")

    def kill(self):
        """A clean stop would take half a minute."""
        if self._process:
            self._process.kill()
            self._process.wait()
        # No option moves these sockets.
        for name, (_, port) in self._ports.items():
            Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink(missing_ok=True)

    def _launch(self, command, *options):
        ports = [
            f"-port={port}" if name == command else f"-{name}.port={port}"
            for name, (port, _) in self._ports.items()
        ]
        with (self._directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [self._weed, command, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *ports, *options],
                cwd=self._directory,
                env={"HOME": str(self._directory)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _wait_for(self, service, method, path, body=None):
        deadline, (port, _) = time.monotonic() + _START_SECONDS, self._ports[service]
        while self._process.poll() is None and time.monotonic() < deadline:
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
            with contextlib.closing(connection), contextlib.suppress(OSError):
                connection.request(method, path, body)
                if connection.getresponse().status < 300:
                    return
            time.sleep(0.05)
        log = (self._directory / "log").read_text(errors="replace")
        raise RuntimeError(f"SeaweedFS's {service} did not start:\n{log[-3000:]}")


class Volumes(_Weed):
    """The master and the volume server, which hold the bytes of any number of `S3Server`s.

    A master takes no writes in its first 15 seconds, so tests share one and never restart it.
    """

    def __init__(self, weed, directory):
        super().__init__(weed, directory, ["master", "volume"])
        self.master = f"127.0.0.1:{self._ports['master'][0]}"

    def start(self):
        """Returns at once."""
        self._launch(
            *("server", "-dir=data", "-master.telemetry=false", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=256", "-volume.minFreeSpace=64MiB"),
        )

    def wait_until_writable(self):
        # The master starts to refuse writes only once it has a volume.
        self._wait_for("master", "GET", "/dir/assign")
        self._wait_for("master", "GET", "/dir/assign")


class S3Server(_Weed):
    """An S3 server with the bucket `BUCKET`. After `kill`, `start` has the same port and objects."""

    def __init__(self, volumes, directory):
        super().__init__(volumes._weed, directory, ["filer", "s3"])
        self._volumes, (self.port, _) = volumes, self._ports["s3"]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def new_prefix(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex}"

    def start(self):
        """Returns once the bucket takes writes."""
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        # Without `Admin`, a write does not create a missing bucket, as on other servers.
        user = {"name": "tutti", "credentials": keys, "actions": ["Read", "Write", "List"]}
        (self._directory / "s3.json").write_text(json.dumps({"identities": [user]}))
        self._volumes.wait_until_writable()
        self._launch(
            *("filer", f"-master={self._volumes.master}", f"-filerGroup=group{self.port}"),
            *("-defaultStoreDir=data", "-localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.ip.bind=127.0.0.1"),
        )
        # A file in the filer's folder of buckets makes the bucket.
        self._wait_for("filer", "PUT", f"/buckets/{BUCKET}/ready", bytes(4096))
        self._wait_for("s3", "GET", "/status")

    @contextlib.contextmanager
    def stopped(self):
        """Under SIGSTOP the server's port takes connections, and nothing answers."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="session", autouse=True)
def _s3_volumes(request, tmp_path_factory):
    """Starts with the session, if any of its tests needs it, and warms up while others run."""
    is_needed = any("s3_volumes" in item.fixturenames for item in request.session.items)
    if not is_needed or not find_weed():
        yield None
        return
    with Volumes(find_weed(), tmp_path_factory.mktemp("volumes")) as volumes:
        yield volumes


@pytest.fixture(scope="session")
def s3_volumes(_s3_volumes, tmp_path_factory):
    if not find_weed():
        pytest.skip("needs SeaweedFS; put `weed` on PATH or name it in TUTTI_TEST_WEED")
    if _s3_volumes:
        yield _s3_volumes
        return
    # A test has asked for a server through `getfixturevalue`.
    with Volumes(find_weed(), tmp_path_factory.mktemp("volumes")) as volumes:
        yield volumes


@pytest.fixture(scope="session")
def s3_server(s3_volumes, tmp_path_factory):
    """The server that all tests share. Never stop it: use `s3_proxy` or `private_s3_server`."""
    with S3Server(s3_volumes, tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A fresh `s3://bucket/prefix` on the shared server, which the `AWS_*` variables now name."""
    use_endpoint(monkeypatch, s3_server.endpoint)
    return s3_server.new_prefix()


@pytest.fixture
def s3_proxy(s3_server, bucket, monkeypatch):
    """A `Proxy` before the server of `bucket`. The `AWS_*` variables name the proxy."""
    with Proxy(s3_server.port) as proxy:
        use_endpoint(monkeypatch, proxy.endpoint)
        yield proxy


@pytest.fixture
def private_s3_server(s3_volumes, tmp_path_factory, monkeypatch):
    """A server for this test alone to stop, kill and start. The `AWS_*` variables name it."""
    with S3Server(s3_volumes, tmp_path_factory.mktemp("s3")) as server:
        use_endpoint(monkeypatch, server.endpoint)
        yield server
