#!/usr/bin/env python
"""Compares Tutti with SGLang's file backends, saving and loading the pages of a real host pool.

Each is driven by the functions that SGLang's controller uses for it. Every loaded byte is checked.
"""

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from runs import KIB, Report, Sample, byte_size, report_options, run_script, scratch, skip

if importlib.util.find_spec("sglang") is None:
    skip("SGLang is not installed; run scripts/make_serving_env.sh")
if importlib.util.find_spec("triton") is None:
    sys.path.append(str(Path(__file__).parents[1] / "python/tests/with_sglang"))
    importlib.import_module("sglang_on_cpu")

import torch
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageConfig
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs

PAGE_TOKENS, HEAD_SIZE = 16, 128
# A page's K and V in one layer, with one head of two-byte numbers.
LAYER_BYTES = 2 * PAGE_TOKENS * HEAD_SIZE * 2
TUTTI = {"backend_name": "tutti", "module_path": "tutti_storage.sglang"}
TUTTI |= {"class_name": "TuttiHiCache", "namespace": "benchmark"}


def configure_sglang(model: Path) -> None:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (model / "config.json").write_text(json.dumps(config))
    arguments = {"device": "cpu", "page_size": PAGE_TOKENS, "hicache_ratio": 2}
    publish(ServerArgs(model_path=str(model), log_level="error", **arguments), role="test")


class Pages:
    """A host pool of random pages, in the default layout."""

    def __init__(self, page_bytes: int, size: int) -> None:
        self.count, self.bytes = size // page_bytes, size // page_bytes * page_bytes
        tokens, layers = self.count * PAGE_TOKENS, page_bytes // LAYER_BYTES
        shape = (tokens // 2, PAGE_TOKENS, torch.bfloat16, 1, HEAD_SIZE, layers)
        device = MHATokenToKVPool(*shape, device="cpu", enable_memory_saver=False)
        self.host = build_kv_host_pool(kv_pool=device, page_size=PAGE_TOKENS)
        self.memory = self.host.kv_buffer[:, :tokens].view(torch.int64)
        self.expected = self.memory.random_().clone()
        # A server's free pages are scattered.
        order = torch.randperm(self.count)[:, None]
        self.slots = order * PAGE_TOKENS + torch.arange(PAGE_TOKENS)


class Backend:
    def __init__(self, name: str, pages: Pages, directory: Path) -> None:
        self.name, self.pages, self.directory = name, pages, directory
        self.keys = [secrets.token_hex(32) for _ in range(pages.count)]
        settings: dict[str, object] = {"file_storage_path": str(directory)}
        if name == "dynamic":
            settings = {**TUTTI, "path": str(directory), "capacity": 64 * pages.bytes}
        config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "model")
        config.extra_config = settings
        self.storage = StorageBackendFactory.create_backend(name, config, pages.host)
        self.storage.register_mem_pool_host(pages.host)
        self.controller = SimpleNamespace(
            storage_backend=self.storage, storage_host_pool=pages.host, page_size=PAGE_TOKENS
        )

    def batches(self) -> Iterator[tuple[list[str], Any]]:
        for start in range(0, len(self.keys), STORAGE_BATCH_SIZE):
            batch = slice(start, start + STORAGE_BATCH_SIZE)
            yield self.keys[batch], self.pages.slots[batch].flatten()

    def set(self) -> None:
        copy, in_place = HiCacheController._generic_page_set, HiCacheController._page_set_zero_copy
        move = copy if self.name == "file" else in_place
        if not all(move(self.controller, *batch) for batch in self.batches()):
            sys.exit(f"a set of {self.name} failed")

    def get(self) -> None:
        copy, in_place = HiCacheController._generic_page_get, HiCacheController._page_get_zero_copy
        move = copy if self.name == "file" else in_place
        request = SimpleNamespace(request_id="benchmark", is_terminated=lambda: False)
        for keys, slots in self.batches():
            found = self.storage.batch_exists(keys)
            if not found == move(self.controller, request, keys, slots) == len(keys):
                sys.exit(f"a get of {self.name} missed")

    def drop_page_cache(self) -> None:
        os.sync()
        for path in filter(Path.is_file, self.directory.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(work: Callable[[], None], size: int) -> Sample:
    # SGLang never calls a backend on the main thread, where Tutti would poll for Ctrl-C.
    with ThreadPoolExecutor(1) as thread:
        cpu, start = time.process_time(), time.perf_counter()
        thread.submit(work).result()
        seconds = time.perf_counter() - start
        return Sample(size / seconds, (time.process_time() - cpu) / size * 1e9)


def sample_set(backend: Backend, waits_for_drive: bool) -> Sample:
    def work() -> None:
        backend.set()
        if waits_for_drive:
            os.sync()

    backend.keys = [secrets.token_hex(32) for _ in backend.keys]
    os.sync()
    return timed(work, backend.pages.bytes)


def sample_get(backend: Backend, is_cached: bool) -> Sample:
    if is_cached:
        backend.get()
    else:
        backend.drop_page_cache()
    backend.pages.memory.zero_()
    sample = timed(backend.get, backend.pages.bytes)
    if not torch.equal(backend.pages.memory, backend.pages.expected):
        sys.exit(f"{backend.name} gave wrong bytes")
    return sample


def main() -> None:
    parser = report_options(__doc__, "128MiB", pairs=3)
    option = parser.add_argument
    option("--directory", type=Path, default=Path("."), help="on the drive to measure (.)")
    option("--page", type=byte_size, nargs="+", default=[64 * KIB, 2048 * KIB], help="(64KiB 2MiB)")
    options = parser.parse_args()
    if any(page % LAYER_BYTES or not 0 < page <= options.size for page in options.page):
        parser.error("each --page must be a multiple of 8KiB, and at most --size")
    report = Report(options)
    works: dict[str, Callable[[Backend], Sample]] = {
        "set to the drive": functools.partial(sample_set, waits_for_drive=True),
        "set, the peer's files in the page cache": functools.partial(
            sample_set, waits_for_drive=False
        ),
        "get from the drive": functools.partial(sample_get, is_cached=False),
        "get, the peer's files in the page cache": functools.partial(sample_get, is_cached=True),
    }
    with scratch([options.directory]) as [model]:
        configure_sglang(model)
        for page_bytes in options.page:
            pages = Pages(page_bytes, options.size)
            with scratch([model] * 3) as directories, contextlib.ExitStack() as stack:
                names = zip(["dynamic", "file", "fast_file"], directories, strict=True)
                ours, *peers = (Backend(name, pages, directory) for name, directory in names)
                for backend in (ours, *peers):
                    stack.callback(backend.storage.close)
                for work, sample in works.items():
                    sides = {peer.name: functools.partial(sample, peer) for peer in peers}
                    title = f"{page_bytes // KIB} KiB pages, {work}"
                    report.compare(title, functools.partial(sample, ours), sides)
    report.finish()


if __name__ == "__main__":
    run_script(main)
