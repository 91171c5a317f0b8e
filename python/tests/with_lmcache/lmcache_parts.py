"""Parts of LMCache, which run in the test's own process."""

import argparse
import os
import random
import socket
import threading
import time
from types import SimpleNamespace

from helpers import wait_readable, wait_until

SIZES = [2112, 9344, 65_536, 1 << 20]


def spare_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def take_signal(descriptor):
    wait_readable(descriptor)
    os.eventfd_read(descriptor)


def parse_config(arguments):
    from lmcache.v1.distributed import config

    parser = config.add_storage_manager_args(argparse.ArgumentParser())
    return config.parse_args_to_config(parser.parse_args(arguments))


class Cache:
    """LMCache's L2 adapter alone, with an object of each of `SIZES`."""

    def __init__(self, adapter, torch):
        from lmcache.v1.distributed.api import ObjectKey
        from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

        self.adapter = adapter
        self.keys = [ObjectKey(bytes([n]) * 32, "org/model", 0) for n in range(len(SIZES))]
        self.allocator = TensorMemoryAllocator(torch.zeros(8 << 20, dtype=torch.uint8))
        self.objects = [self.allocator.allocate(torch.Size([n]), torch.uint8) for n in SIZES]
        self.views = [memoryview(one.byte_array).cast("B") for one in self.objects]

    def store(self):
        for view in self.views:
            view[:] = random.Random(len(view)).randbytes(len(view))
        task = self.adapter.submit_store_task(self.keys, self.objects)
        take_signal(self.adapter.get_store_event_fd())
        return self.adapter.pop_completed_store_tasks()[task]

    def used_bytes(self):
        """What the adapter reports once it has caught up with the store."""
        self.adapter._inventory.catch_up()
        return self.adapter.get_usage().total_bytes_used

    def look_up(self):
        task = self.adapter.submit_lookup_and_lock_task(self.keys, {})
        take_signal(self.adapter.get_lookup_and_lock_event_fd())
        return self.adapter.query_lookup_and_lock_result(task).get_indices_list()

    def load(self):
        task = self.adapter.submit_load_task(self.keys, self.objects)
        take_signal(self.adapter.get_load_event_fd())
        hits = self.adapter.query_load_result(task).get_indices_list()
        assert all(self.views[n] == random.Random(SIZES[n]).randbytes(SIZES[n]) for n in hits)
        return hits


class Server:
    """LMCache's storage manager, with both levels. Key `n` has an object whose bytes are all `n`."""

    def __init__(self, arguments, torch):
        from lmcache.v1.distributed import api, storage_manager
        from lmcache.v1.multiprocess.modules.management import ManagementModule

        self.manager = storage_manager.StorageManager(parse_config(arguments))
        [(_, self.adapter)] = self.manager.l2_adapters()
        self.api, self.owners, self.torch = api, storage_manager.l1_owners_of, torch
        self.context = SimpleNamespace(storage_manager=self.manager)
        self.management = ManagementModule(self.context)
        self.reset = self.management.clear
        self.use_layout()

    def attach(self, worker):
        """Calls a GPU worker's handler. LMCache takes the worker as known, and so needs no GPU."""
        from lmcache.v1.multiprocess.modules import lmcache_driven_transfer as transfer

        known = {"_cache_contexts": {worker: SimpleNamespace()}, "_lock": threading.Lock()}
        module = SimpleNamespace(_ctx=self.context, **known)
        transfer.LMCacheDrivenTransferModule.register_kv_cache(
            module, worker, [], "org/model", 1, None, {}, []
        )

    def is_marked(self, worker, namespace="lmcache-workers-1"):
        return self.adapter._client._store._has_marker(namespace, str(worker))

    def use_layout(self, shape=(2, 4, 256, 64), dtype="bfloat16"):
        shapes, dtypes = [self.torch.Size(shape)], [getattr(self.torch, dtype)]
        self.layout = self.api.MemoryLayoutDesc(shapes, dtypes)

    def key(self, n):
        return self.api.ObjectKey(bytes([n]) * 32, "org/model", 0)

    def reserve(self, n):
        reserved = self.manager.reserve_write([self.key(n)], self.layout)
        reserved[self.key(n)].tensor.view(self.torch.uint8).fill_(n)
        return reserved

    def write(self, n):
        reserved = self.reserve(n)
        self.manager.finish_write(list(reserved), self.owners(reserved))

    def evict(self, n):
        wait_until(lambda: self.manager.delete_l1_keys([self.key(n)]) == (1, 0))

    def write_to_l2(self, n):
        self.write(n)
        wait_until(lambda: self.is_in_l2(n))
        self.evict(n)

    def is_in_l2(self, n):
        return self.look_up(n, {0: self.layout})

    def look_up(self, n, layouts):
        task = self.adapter.submit_lookup_and_lock_task([self.key(n)], layouts)
        while (found := self.adapter.query_lookup_and_lock_result(task)) is None:
            time.sleep(0.01)
        return found.popcount() == 1

    def start_read(self, n):
        keys = self.api.GroupedObjectKeys([self.key(n)], 0, self.layout)
        return self.manager.submit_prefetch_task(self.api.PrefetchTaskSpec([keys]))

    def read(self, n):
        """The distinct bytes of an object that only L2 has, or None for a miss."""
        prefetch, keys = self.start_read(n), [self.key(n)]
        assert self.manager.wait_prefetch_status(prefetch, 60)
        result = self.manager.query_prefetch_status(prefetch)
        assert result.l1_hit_count == 0
        if not result.l2_hit_count:
            return None
        with self.manager.read_prefetched_results(keys) as [found]:
            content = set(bytes(found.byte_array))
        self.manager.finish_read_prefetched(keys)
        return content

    def l1_bytes(self):
        return self.manager.get_l1_usage()[0]
