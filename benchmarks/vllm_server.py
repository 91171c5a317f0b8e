"""A `vllm serve` process on the loopback interface, for benchmarks and tests."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 300
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
# With no GPU, a plugin of the tests gives vLLM its kernels.
CPU_ENGINE = str(Path(__file__).resolve().parents[1] / "python/tests/with_vllm/cpu_engine")
CPU_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), CPU_ENGINE])),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # With any value ranks may share a NUMA node, and with this one their threads stay unbound.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


@dataclass(frozen=True)
class Answer:
    first_token_seconds: float
    cached_tokens: int
    tokens: list[int]
    logprobs: list[float]


class Server:
    def __init__(
        self, arguments: Sequence[object], log: Path, environment: Mapping[str, str] = {}
    ) -> None:
        """Returns at once, so that several can start together."""
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port: int = spare.getsockname()[1]
        self.log = log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *map(str, arguments)]
        command += ["--host=127.0.0.1", f"--port={self.port}", "--enable-prompt-tokens-details"]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **ENVIRONMENT, **environment},
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError), self._request("GET", "/health"):
                return
            time.sleep(0.1)
        raise OSError(f"vLLM did not start:\n{self.log.read_text()[-6000:]}")

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.kill()

    def kill(self) -> None:
        """Kills the server, its engine core and its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def post(self, path: str, body: object = None) -> Any:
        with self._request("POST", path, json.dumps(body)) as response:
            return json.loads(response.read() or "null")

    def complete(self, prompt: Sequence[int], tokens: int = 1, **options: object) -> Answer:
        fixed = {"temperature": 0, "ignore_eos": True, "return_token_ids": False, "stream": True}
        fixed |= {"return_tokens_as_token_ids": True, "logprobs": 0}
        body = {"prompt": prompt, "max_tokens": tokens, "stream_options": {"include_usage": True}}
        text, events, first = json.dumps(body | fixed | options), [], 0.0
        start = time.perf_counter()
        with self._request("POST", "/v1/completions", text) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    first = first or time.perf_counter() - start
                    events.append(json.loads(line.removeprefix(b"data:")))
        if errors := [event["error"] for event in events if "error" in event]:
            raise OSError(f"the request failed: {errors[0]}")
        parts = [choice["logprobs"] for event in events for choice in event["choices"]]
        return Answer(
            first,
            (events[-1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            [int(token.partition(":")[2]) for part in parts if part for token in part["tokens"]],
            [logprob for part in parts if part for logprob in part["token_logprobs"]],
        )

    def reset(self, connector: bool = False) -> None:
        """Empties the GPU's cache. vLLM refuses while a transfer holds any of it."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.post(f"/reset_prefix_cache?reset_external={connector}")["success"]:
            if time.monotonic() > deadline:
                raise OSError("vLLM does not reset its cache")
            self.complete([1])

    def metric(self, name: str) -> list[float]:
        """The value for each set of labels."""
        with self._request("GET", "/metrics") as response:
            lines = response.read().decode().splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith(f"{name}{{")]

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise OSError(f"{path} gave {response.status}: {response.read().decode()}")
            yield response
