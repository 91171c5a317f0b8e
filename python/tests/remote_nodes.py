"""Nodes for the tests of the remote level: each is a directory, and all have one bucket."""

import random

import pytest
import tutti_storage as tutti

SIZE = 64 << 10


@pytest.fixture
def node(tmp_path, bucket, s3_proxy):
    """Opens a store on the drives of the node with this name."""
    stores = []

    def node(directory, capacity="64MiB", opener=tutti.Store, **options):
        (tmp_path / directory).mkdir(exist_ok=True)
        stores.append(opener(tmp_path / directory, capacity, **{"remote": bucket, **options}))
        return stores[-1]

    yield node
    s3_proxy.heal()
    for store in reversed(stores):
        store.close()


def keys(count):
    return [f"key {number}" for number in range(count)]


def value(seed):
    return random.Random(seed).randbytes(SIZE)


def fetch(store, keys, size=SIZE):
    """Each key's bytes, or `None`."""
    buffers = [bytearray(size) for _ in keys]
    hits = store.get(keys, buffers)
    return [bytes(buffer) if hit else None for buffer, hit in zip(buffers, hits, strict=True)]


def objects(bucket):
    with tutti.Runtime("s3://") as runtime:
        return sorted(runtime.list(f"{bucket}/"))
