#!/usr/bin/env python
"""Runs two `vllm serve` processes on one store of three drives, under mixed load and faults.

One server is killed again and again. One drive is full for the second quarter of the time, and another
is lost for the second half. Each answer is compared with an uncached one, and the other server's memory,
threads and descriptors are watched. The drives are tmpfs mounts, so it needs root. With no GPU it uses
the tests' CPU engine.
"""

import argparse
import collections
import contextlib
import http.client
import json
import random
import secrets
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers
from runs import MIB, run, run_script, scratch
from vllm_server import CPU_ENVIRONMENT, Server

HAS_GPU = torch.cuda.is_available()
BLOCK_TOKENS, VOCABULARY, TOKENS_MAX = 32, 512, 1024
DOCUMENTS, CLIENTS_PER_SERVER = 60, 2
DRIVE_BYTES, CAPACITY_BYTES = 96 * MIB, 192 * MIB
# Batches of other shapes round differently. A wrong block moves a logprob by about 1.
TOLERANCE = 0.15 if HAS_GPU else 0.002
KILL_PERIOD_SECONDS = 90


def write_model(path: Path) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(path)


@contextlib.contextmanager
def mounted(path: Path) -> Iterator[Path]:
    path.mkdir()
    run(["mount", "-t", "tmpfs", "-o", f"size={DRIVE_BYTES}", "tutti-soak", path])
    try:
        yield path
    finally:
        if path.is_mount():
            run(["umount", "--lazy", path])


class Soak:
    def __init__(self, home: Path, drives: list[Path], logs: Path) -> None:
        self.home, self.drives, self.logs, self.starts = home, drives, logs, 0
        self.counts, self.lock = collections.Counter[str](), threading.Lock()
        self.worst_difference, self.is_over = 0.0, False
        # The first is the one to be killed, and so the store starts with an owner that dies.
        self.servers: list[Server] = []

    def start_server(self) -> Server:
        extra = {"path": list(map(str, self.drives)), "capacity": CAPACITY_BYTES}
        config = {"kv_connector": "TuttiConnector", "kv_connector_extra_config": extra}
        config |= {"kv_connector_module_path": "tutti_storage.vllm", "kv_role": "kv_both"}
        flags = [f"--kv-transfer-config={json.dumps(config)}", "--load-format=tutti"]
        flags += ["--enforce-eager", "--skip-tokenizer-init", "--disable-uvicorn-access-log"]
        flags += [f"--max-model-len={TOKENS_MAX}", f"--block-size={BLOCK_TOKENS}"]
        flags += ["--max-num-seqs=8", "--kv-cache-memory-bytes=8M", "--gpu-memory-utilization=0.05"]
        if not HAS_GPU:
            flags += ["--dtype=float32", "-cc", json.dumps({"custom_ops": ["none"]})]
        self.starts += 1
        log = self.logs / f"server{self.starts}.log"
        return Server([self.home / "model", *flags], log, {} if HAS_GPU else CPU_ENVIRONMENT)

    def kill_servers(self) -> None:
        for server in self.servers:
            server.kill()

    def serve_client(self, number: int) -> None:
        """Asks about popular documents, at any length and with an ending of its own."""
        own, index = random.Random(number), number % 2
        while not self.is_over:
            document = random.Random(int(DOCUMENTS * own.random() ** 2))
            prompt = document.choices(range(VOCABULARY), k=own.randrange(40, 700))
            prompt += own.choices(range(VOCABULARY), k=own.choice([1, 1, 50, 200]))
            server, tokens = self.servers[index], own.choice([1, 1, 4, 24])
            try:
                cached = server.complete(prompt, tokens)
                uncached = server.complete(prompt, tokens, cache_salt=secrets.token_hex())
            except (OSError, LookupError, http.client.HTTPException):
                if index == 1:
                    raise
                time.sleep(0.5)
                continue
            # After a tie between two tokens, the answers have nothing more in common.
            pairs = zip(cached.tokens, uncached.tokens, strict=False)
            same = next((at for at, (a, b) in enumerate(pairs) if a != b), tokens)
            logprobs = zip(cached.logprobs[: same + 1], uncached.logprobs, strict=False)
            difference = max(abs(a - b) for a, b in logprobs)
            with self.lock:
                self.worst_difference = max(self.worst_difference, difference)
                self.counts.update(answers=1, wrong=int(difference > TOLERANCE))

    def kill_again_and_again(self, end: float) -> None:
        while not self.is_over and time.monotonic() + KILL_PERIOD_SECONDS < end:
            time.sleep(random.uniform(0.1, 1) * KILL_PERIOD_SECONDS)
            self.servers[0].kill()
            self.counts.update(kills=1)
            self.servers[0] = self.start_server()
            self.servers[0].wait_until_ready()

    def inject(self, quarter: int) -> None:
        ballast = self.drives[0] / "ballast"
        if quarter == 1:
            with contextlib.suppress(OSError):
                ballast.write_bytes(bytes(DRIVE_BYTES))
        elif quarter == 2:
            ballast.unlink()
            run(["umount", "--lazy", self.drives[1]])

    def gauges(self) -> dict[str, float]:
        server = psutil.Process(self.servers[1].process.pid)
        processes = [server, *server.children(recursive=True)]
        return {
            "MiB resident": sum(one.memory_info().rss for one in processes) / MIB,
            "threads": sum(one.num_threads() for one in processes),
            "descriptors": sum(one.num_fds() for one in processes),
        }

    def run(self, seconds: float) -> None:
        for _ in range(2):
            self.servers.append(self.start_server())
            self.servers[-1].wait_until_ready()
        start, clients = time.monotonic(), range(2 * CLIENTS_PER_SERVER)
        with ThreadPoolExecutor(len(clients) + 1) as pool:
            tasks = [pool.submit(self.serve_client, number) for number in clients]
            tasks.append(pool.submit(self.kill_again_and_again, start + seconds))
            try:
                for quarter in range(4):
                    self.inject(quarter)
                    samples = []
                    while time.monotonic() < start + seconds * (quarter + 1) / 4:
                        samples.append(self.gauges())
                        time.sleep(1)
                        [task.result() for task in tasks if task.done()]
                    self.report(quarter, samples)
            finally:
                self.is_over = True

    def report(self, quarter: int, samples: list[dict[str, float]]) -> None:
        """Gauges are the quarter's means, and counts are from the start."""
        figures = {name: statistics.mean(one[name] for one in samples) for name in samples[0]}
        for name in ["hit_tokens_total", "evictions_total", "dropped_saves_total", "failed_drives"]:
            figures[name] = sum(self.servers[1].metric(f"vllm:kv_offload_tutti_{name}"))
        text = ", ".join(
            f"{value:.0f} {name}" for name, value in {**figures, **self.counts}.items()
        )
        print(f"Quarter {quarter + 1}: {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="(20)")
    parser.add_argument("--logs", type=Path, help="a directory to keep the servers' logs in")
    options = parser.parse_args()
    with scratch([Path()]) as [home], contextlib.ExitStack() as stack:
        write_model(home / "model")
        drives = [stack.enter_context(mounted(home / f"drive{number}")) for number in range(3)]
        soak = Soak(home, drives, options.logs or home)
        stack.callback(soak.kill_servers)
        soak.run(60 * options.minutes)
        print(f"The largest difference between two logprobs was {soak.worst_difference:.5f}")
        if soak.counts["wrong"] or any(drives[1].iterdir()):
            sys.exit("an answer was wrong, or the lost drive's mount point was written to")


if __name__ == "__main__":
    run_script(main)
