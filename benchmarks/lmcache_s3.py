"""LMCache's own S3 adapter, as a peer for `remote.py`. It needs an endpoint and keys in `AWS_*`."""

import contextlib
import os
import select
import time
from collections.abc import Callable, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", LMCACHE_LOG_LEVEL="ERROR")

import awscrt  # noqa: F401
import torch
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters.s3_l2_adapter import S3L2Adapter, S3L2AdapterConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

TIMEOUT_SECONDS = 300


def open_adapter() -> contextlib.closing[Any]:
    endpoint = urlsplit(os.environ["AWS_ENDPOINT_URL"])
    config = S3L2AdapterConfig(
        s3_endpoint=endpoint.netloc,
        s3_region=os.environ.get("AWS_REGION", "us-east-1"),
        s3_prefer_http2=False,
        disable_tls=endpoint.scheme == "http",
        aws_access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
    )
    return contextlib.closing(S3L2Adapter(config))


def wait(descriptor: int, take: Callable[[], Any]) -> Any:
    while (result := take()) is None:
        if not select.select([descriptor], [], [], TIMEOUT_SECONDS)[0]:
            raise OSError("LMCache's adapter does not answer")
        os.eventfd_read(descriptor)
    return result


class LMCacheS3:
    """Stores `values` when it is entered. Their size must be a multiple of 4 KiB."""

    def __init__(self, url: str, values: Sequence[memoryview]) -> None:
        self._expected = torch.frombuffer(bytearray().join(values), dtype=torch.uint8)
        self._memory = self._expected.clone()
        self._allocator = TensorMemoryAllocator(self._memory)
        sizes = (torch.Size([len(value)]) for value in values)
        self._objects = [self._allocator.allocate(size, torch.uint8) for size in sizes]
        # It knows only virtual-hosted buckets. An object's path starts with its model's name, so a
        # name that starts with the bucket's makes a path-style request.
        model = url.removeprefix("s3://")
        self._keys = [ObjectKey(os.urandom(32), model, 0) for _ in values]

    def __enter__(self) -> Self:
        with open_adapter() as s3:
            task = s3.submit_store_task(self._keys, self._objects)
            stored = wait(s3.get_store_event_fd(), lambda: s3.pop_completed_store_tasks().get(task))
        if not stored.is_successful():
            raise OSError("LMCache's adapter did not store every value")
        return self

    def __exit__(self, *details: object) -> None:
        self._allocator.batched_free(self._objects)

    def load(self) -> float:
        """The bytes a second of a new adapter's lookup and load, as on another node."""
        self._memory.zero_()
        with open_adapter() as s3:
            start, task = time.perf_counter(), s3.submit_lookup_and_lock_task(self._keys, {})
            wait(s3.get_lookup_and_lock_event_fd(), lambda: s3.query_lookup_and_lock_result(task))
            task = s3.submit_load_task(self._keys, self._objects)
            wait(s3.get_load_event_fd(), lambda: s3.query_load_result(task))
            seconds = time.perf_counter() - start
        if not torch.equal(self._memory, self._expected):
            raise OSError("LMCache's adapter did not load every value")
        return len(self._memory) / seconds
