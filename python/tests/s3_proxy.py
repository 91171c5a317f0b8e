"""An HTTP proxy on loopback that counts the requests to an S3 server, and injects faults."""

import contextlib
import http.client
import socket
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = {
    "slow_down": "answers 503 SlowDown",
    "full": "answers a PUT with 507, as a full bucket does",
    "denied": "answers 403, and quotes the request's headers as Amazon does",
    "flip": "flips a bit in the middle of an object's bytes",
    "cut": "sends half of an object's bytes, and closes the connection",
    "short": "sends half of an object's bytes, with a Content-Length to match",
    "trickle": "sends an object's bytes at 20 KiB a second",
    "silent": "never answers",
}
_REFUSALS = {
    "slow_down": (503, "SlowDown"),
    "full": (507, "XMinioStorageFull"),
    "denied": (403, "SignatureDoesNotMatch"),
}
_BODY_FAULTS = {"flip", "cut", "short", "trickle"}


@dataclass(frozen=True)
class Seen:
    method: str
    path: str
    headers: dict

    @property
    def is_read(self):
        """Whether it gets an object's bytes, and not a listing."""
        return self.method == "GET" and "list-type=" not in self.path


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    # For this many tenths of a second before the body, it sends a space in each.
    spaces: int = 0


class Proxy:
    """Passes requests on to `port`. Any thread may change its behaviour while it runs.

    `requests` has every request so far, and `counts` their number by method. Each waits for `delay`
    seconds, and for `before(request)` if that is set. If `before` returns a `Reply`, that is sent.
    """

    def __init__(self, port, tls=None):
        self.requests, self.delay, self.before, self.connections = [], 0, None, 0
        self._port, self._lock, self._closed = port, threading.Lock(), threading.Event()
        self._fault, self._times, self._only = None, None, None
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy, self._sockets = self, set()
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.endpoint = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @property
    def counts(self):
        return Counter(request.method for request in list(self.requests))

    def inject(self, fault, times=None, only=None):
        """Applies one of `FAULTS` until `heal`, or `times` times. `only(request)` picks requests."""
        assert fault in FAULTS
        with self._lock:
            self._fault, self._times, self._only = fault, times, only

    def heal(self):
        with self._lock:
            self._fault, self.delay = None, 0

    def _take_fault(self, request):
        with self._lock:
            fault = self._fault
            if (
                fault is None
                or self._times == 0
                or (fault == "full" and request.method != "PUT")
                or (fault in _BODY_FAULTS and not request.is_read)
                or (self._only and not self._only(request))
            ):
                return None
            if self._times:
                self._times -= 1
            return fault


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy = self.server.proxy
        with self.proxy._lock:
            self.proxy.connections += 1
        self.proxy._sockets.add(self.connection)
        # A client that gives up, or a server that is killed, ends the connection.
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()
        self.proxy._sockets.discard(self.connection)

    def serve(self):
        proxy = self.proxy
        request = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()})
        proxy.requests.append(request)
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        if (before := proxy.before) and isinstance(reply := before(request), Reply):
            headers = {"content-length": reply.spaces + len(reply.body), **reply.headers}
            self.reply(reply.status, headers, b"")
            for _ in range(reply.spaces):
                self.wfile.write(b" ")
                proxy._closed.wait(0.1)
            return self.wfile.write(reply.body)
        proxy._closed.wait(proxy.delay)
        fault = proxy._take_fault(request)
        if fault == "silent":
            # This returns when the client gives up.
            self.rfile.read(1)
            raise ConnectionAbortedError
        if fault in _REFUSALS:
            status, code = _REFUSALS[fault]
            quoted = self.headers if fault == "denied" else ""
            text = f"<Error><Code>{code}</Code><Message>{quoted}</Message></Error>".encode()
            return self.reply(status, {"content-length": len(text)}, text)
        upstream = http.client.HTTPConnection("127.0.0.1", proxy._port, timeout=60)
        with contextlib.closing(upstream):
            # The Host header is passed on as it is, because it is signed.
            upstream.request(self.command, self.path, body or None, request.headers)
            response = upstream.getresponse()
            headers, body = {k.lower(): v for k, v in response.getheaders()}, response.read()
        if headers.pop("transfer-encoding", None):
            headers["content-length"] = len(body)
        return self.reply(response.status, headers, body, fault if response.status < 300 else None)

    def reply(self, status, headers, body, fault=None):
        half = len(body) // 2
        if fault == "flip" and body:
            body = body[:half] + bytes([body[half] ^ 1]) + body[half + 1 :]
        if fault == "short":
            headers["content-length"] = half
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "trickle":
            for at in range(0, len(body), 1024):
                self.wfile.write(body[at : at + 1024])
                self.proxy._closed.wait(0.05)
        elif self.command != "HEAD":
            self.wfile.write(body[:half] if fault in ("cut", "short") else body)
        self.close_connection |= fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *details):
        pass
