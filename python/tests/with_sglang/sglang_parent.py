"""Starts SGLang's servers and ranks. The tests' own process never imports SGLang.

Importing it takes seconds, and needs stand-ins that would break the tests of vLLM. So one process
imports `sglang_child`, and every server and rank is forked from that.
"""

import contextlib
import functools
import http.client
import importlib
import json
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.managers
import os
import random
import signal
import socket
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import tutti_storage as tutti
from helpers import wait_until

PAGE = 64
# The pages, and the tokens, of a `prompt` that can hit.
PAGES = 6
FULL = PAGES * PAGE
ON_CPU = """--device cpu --dtype float32 --attention-backend torch_native --skip-tokenizer-init
    --max-total-tokens 2048 --context-length 1024 --hicache-ratio 2 --skip-server-warmup
    --disable-decode-cuda-graph --disable-prefill-cuda-graph --host 127.0.0.1 --sleep-on-idle
    --hicache-storage-prefetch-policy wait_complete --admin-api-key admin""".split()  # noqa: SIM905
FORKS = multiprocessing.get_context("forkserver")


@functools.cache
def fork_server_log():
    """The stderr of every child that is not a server."""
    return tempfile.NamedTemporaryFile("a", prefix="tutti-sglang-")


def start_fork_server():
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(here)]))
    FORKS.set_forkserver_preload(["sglang_child"])
    # A test that uses a bucket gives its children their own endpoint and keys.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    stderr = os.dup(2)
    try:
        os.dup2(fork_server_log().fileno(), 2)
        with mock.patch.dict(os.environ, kept, clear=True, PYTHONPATH=path):
            multiprocessing.forkserver.ensure_running()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def in_child(name, *arguments):
    return getattr(importlib.import_module("sglang_child"), name)(*arguments)


class Ranks(multiprocessing.managers.BaseManager):
    """A process for one `sglang_child.Rank`."""


Ranks.register("in_child", in_child)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def prompt(seed):
    return random.Random(seed).choices(range(10, 512), k=FULL + 1)


class Server:
    def __init__(self, command, environment, log):
        self._port, self._log = free_port(), log
        command = [*command, "--port", str(self._port)]
        self._process = FORKS.Process(target=in_child, args=("serve", command, environment, log))
        self._process.start()

    def wait_until_ready(self):
        def is_ready():
            assert self._process.is_alive(), self.log()
            with contextlib.suppress(ConnectionError):
                return self.request("GET", "/model_info")[0] == 200

        wait_until(is_ready)
        return self

    def request(self, method, path, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, 60)) as client:
            headers = {"Content-Type": "application/json", "Authorization": "Bearer admin"}
            client.request(method, path, json.dumps(body), headers)
            response = client.getresponse()
            return response.status, response.read().decode()

    def post(self, path, **body):
        status, text = self.request("POST", path, **body)
        assert status == 200, text + self.log()
        return text

    def generate(self, seed, *, flush=True):
        """The tokens that came from storage, and the logprobs. A flush waits for the saves."""
        sampling = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt(seed), "sampling_params": sampling, "return_logprob": True}
        facts = json.loads(self.post("/generate", **body))["meta_info"]
        if flush:
            self.flush()
        logprobs = [logprob for logprob, *_ in facts["output_token_logprobs"]]
        return (facts["cached_tokens_details"] or {}).get("storage", 0), logprobs

    def flush(self):
        self.post("/flush_cache?timeout=60")

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def kill(self):
        if self._process.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


def hit(logprobs):
    """What `generate` gives for a prompt whose pages all come from storage."""
    return FULL, pytest.approx(logprobs, abs=1e-4)


def statistics(path):
    with tutti.Store(path, name="sglang", read_only=True) as store:
        return store.statistics()
