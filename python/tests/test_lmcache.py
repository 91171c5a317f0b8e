"""The connector inside LMCache's own adapter, built from the manual's command."""

import argparse
import contextlib
import json
import random
import select
import threading
import time
import types

import pytest
import tutti_storage as tutti
from helpers import other_process, wait_until
from tutti_storage.lmcache import TuttiConnector

SIZES = [2112, 9344, 65_536, 1 << 20]


def wait_readable(descriptor):
    assert select.select([descriptor], [], [], 30)[0]


def open_connector(path, **options):
    return contextlib.closing(TuttiConnector(path, "8MiB", **options))


def completion(connector, batch):
    """Whether the only batch under way succeeded, its message, and each key's result."""
    wait_readable(connector.event_fd())
    [(number, *rest)] = connector.drain_completions()
    assert number == batch
    return rest


def finish(connector, batch):
    return completion(connector, batch)[2]


def test_each_batch_signals_the_descriptor_once(tmp_path):
    connector = TuttiConnector(tmp_path, "8MiB")

    def ended(batch):
        found = completion(connector, batch)
        assert not select.select([connector.event_fd()], [], [], 0)[0]
        return found

    assert ended(connector.submit_batch_set(["a"], [memoryview(b"value")])) == [True, "", [True]]
    assert ended(connector.submit_batch_exists(["a", "b"])) == [True, "", [True, False]]
    views = [memoryview(bytearray(size)) for size in (5, 5, 4)]
    ok, message, hits = ended(connector.submit_batch_get(["a", "b", "a"], views))
    assert (ok, hits, views[0]) == (False, [True, False, False], b"value")
    assert "the buffer has 4" in message
    ok, message, stored = ended(connector.submit_batch_set(["c"], [memoryview(bytes(9 << 20))]))
    assert (ok, stored) == (False, [False]) and "raise the capacity" in message
    assert ended(connector.submit_batch_delete(["a", "b"])) == [True, "", [True, False]]
    connector.close()
    tutti.Store(tmp_path, "8MiB", name="lmcache").close()


def test_a_present_key_is_not_written_again(tmp_path):
    with open_connector(tmp_path) as connector:
        finish(connector, connector.submit_batch_set(["a", "b"], [memoryview(b"1")] * 2))
        views = [memoryview(value) for value in [b"1", b"longer", b"new"]]
        assert finish(connector, connector.submit_batch_set(["a", "b", "c"], views)) == [True] * 3
        assert connector._store.statistics()["puts"] == 4
        into = [memoryview(bytearray(len(view))) for view in views]
        assert finish(connector, connector.submit_batch_get(["a", "b", "c"], into)) == [True] * 3
        assert into == views


@pytest.mark.parametrize(
    "first, second, is_hit",
    [("v1", "v1", True), ("v1", "v2", False), (None, None, False), ("", "", False)],
)
def test_only_named_weights_hit_after_a_restart(tmp_path, caplog, first, second, is_hit):
    with open_connector(tmp_path, namespace=first) as connector:
        finish(connector, connector.submit_batch_set(["a"], [memoryview(b"1")]))
        assert finish(connector, connector.submit_batch_exists(["a"])) == [True]
    assert caplog.text.count("set `namespace`") == (not first)
    with open_connector(tmp_path, namespace=second) as connector:
        assert finish(connector, connector.submit_batch_exists(["a"])) == [is_hit]


@pytest.mark.parametrize("namespace", ["", "v1"])
def test_values_under_lmcaches_bare_keys_are_not_served(tmp_path, namespace):
    with tutti.Store(tmp_path, "8MiB", name="lmcache", namespace=namespace) as store:
        store.put(["a"], [b"of any dtype"])
    with open_connector(tmp_path, namespace=namespace) as connector:
        assert finish(connector, connector.submit_batch_exists(["a"])) == [False]


def test_a_namespace_must_be_a_string(tmp_path):
    with pytest.raises(tutti.InvalidArgumentError, match="write it as a string"):
        TuttiConnector(tmp_path, "8MiB", namespace=0)


def test_the_gate_must_be_a_boolean(tmp_path):
    with pytest.raises(tutti.InvalidArgumentError, match="write true or false"):
        TuttiConnector(tmp_path, "8MiB", admission_gate="false")


@pytest.mark.parametrize("options", [{}, {"admission_gate": False}])
def test_a_refused_object_misses_until_it_is_offered_again(tmp_path, options):
    views = [memoryview(bytes(64 << 10))]
    with open_connector(tmp_path, **options) as connector:
        # A loop over twice the capacity never hits, which closes the gate.
        for number in 2 * list(range(256)):
            assert finish(connector, connector.submit_batch_set([str(number)], views)) == [True]
        for is_stored in (bool(options), True):
            assert finish(connector, connector.submit_batch_set(["new"], views)) == [True]
            assert finish(connector, connector.submit_batch_exists(["new"])) == [is_stored]


def test_an_expired_object_misses_and_is_written_again(tmp_path):
    views = [memoryview(bytearray(b"1"))]
    with open_connector(tmp_path, ttl="50ms") as connector:
        finish(connector, connector.submit_batch_set(["a"], views))
        wait_until(lambda: finish(connector, connector.submit_batch_exists(["a"])) == [False])
        assert finish(connector, connector.submit_batch_get(["a"], views)) == [False]
        finish(connector, connector.submit_batch_set(["a"], views))
        assert connector._store.statistics()["puts"] == 2


def test_a_missing_directory_is_not_made(tmp_path):
    with pytest.raises(tutti.NotReadyError, match="kv does not exist; mount the drive"):
        TuttiConnector(tmp_path / "kv", "8MiB")
    (tmp_path / "a").mkdir()
    with open_connector([tmp_path / "kv", str(tmp_path / "a")]) as connector:
        assert finish(connector, connector.submit_batch_set(["a"], [memoryview(b"1")])) == [True]
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_servers_share_a_store_and_outlive_its_owner(tmp_path):
    into = memoryview(bytearray(5))
    with (
        other_process(tmp_path, name="lmcache") as owner,
        open_connector(tmp_path, namespace="v1") as first,
        open_connector(tmp_path, namespace="v1") as second,
    ):
        for connector in (first, second):
            batch = connector.submit_batch_set(["a"], [memoryview(b"value")])
            assert finish(connector, batch) == [True]
        assert second._store.statistics()["puts"] == 1
        owner.kill()
        wait_until(lambda: finish(second, second.submit_batch_get(["a"], [into])) == [True])
        assert into == b"value"
        assert finish(second, second.submit_batch_delete(["a"])) == [True]
        assert finish(first, first.submit_batch_exists(["a"])) == [False]


def test_batches_miss_and_fail_while_the_owner_is_stopped(tmp_path):
    views = [memoryview(bytearray(b"1"))]
    with other_process(tmp_path, name="lmcache") as owner, open_connector(tmp_path) as connector:
        finish(connector, connector.submit_batch_set(["a"], views))
        with owner.stopped():
            assert finish(connector, connector.submit_batch_exists(["a"])) == [False]
            assert finish(connector, connector.submit_batch_get(["a"], views)) == [False]
            ok, message, stored = completion(connector, connector.submit_batch_set(["b"], views))
            assert (ok, stored) == (False, [False]) and "does not answer" in message
        wait_until(lambda: finish(connector, connector.submit_batch_exists(["a"])) == [True])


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
        wait_readable(self.adapter.get_store_event_fd())
        return self.adapter.pop_completed_store_tasks()[task]

    def look_up(self):
        task = self.adapter.submit_lookup_and_lock_task(self.keys, {})
        wait_readable(self.adapter.get_lookup_and_lock_event_fd())
        return self.adapter.query_lookup_and_lock_result(task).get_indices_list()

    def load(self):
        task = self.adapter.submit_load_task(self.keys, self.objects)
        wait_readable(self.adapter.get_load_event_fd())
        hits = self.adapter.query_load_result(task).get_indices_list()
        assert all(self.views[n] == random.Random(SIZES[n]).randbytes(SIZES[n]) for n in hits)
        return hits


@pytest.fixture
def cache(documented, torch):
    pytest.importorskip("lmcache")
    from lmcache.v1.distributed import l2_adapters

    @contextlib.contextmanager
    def cache():
        [settings] = parse_config(documented("lmcache")[2:]).l2_adapter_config.adapters
        with contextlib.closing(l2_adapters.create_l2_adapter(settings)) as adapter:
            yield Cache(adapter, torch)

    return cache


def test_objects_come_back_after_a_restart(cache):
    with cache() as first:
        assert first.store().is_successful()
        first.adapter.delete(first.keys[2:3])
    with cache() as second:
        assert second.look_up() == second.load() == [0, 1, 3]


def test_a_flipped_bit_is_one_miss(cache, tmp_path, flip):
    with cache() as first:
        first.store()
        flip(tmp_path / "kv", first.views[1])
    with cache() as second:
        assert second.load() == second.look_up() == [0, 2, 3]


@pytest.mark.parametrize("version", ["0.5.5", "0.6.0", "unknown"])
def test_an_lmcache_that_may_reuse_held_memory_is_refused(run, tmp_path, version):
    program = f"""
        import types
        from tutti_storage.lmcache import TuttiConnector
        sys.modules["lmcache"] = types.SimpleNamespace(__version__={version!r})
        TuttiConnector(".", "8MiB")
    """
    assert f"this is {version}; run `pip install" in run(program, status=1).stderr
    assert not any(tmp_path.iterdir())


class Stall:
    """Stands in for a store whose drive does not start the next transfer until `resume`."""

    def __init__(self, connector):
        self.connector, self.store, self.reached = connector, connector._store, threading.Event()
        self.pending = None
        connector._store = self

    def __getattr__(self, name):
        method = getattr(self.store, name)

        def submit(*arguments):
            self.start, self.connector._store = lambda: method(*arguments), self.store
            return self

        return submit if name.startswith("submit_") else method

    def notify(self, event):
        self.event = event
        self.reached.set()

    def done(self):
        return self.pending is not None and self.pending.done()

    def results(self):
        return self.pending.results()

    def resume(self):
        self.pending = self.start()
        self.pending.notify(self.event)
        return self.pending.wait()


class Server:
    """LMCache's storage manager, with both levels. Key `n` has an object whose bytes are all `n`."""

    def __init__(self, arguments, torch):
        from lmcache.v1.distributed import api, storage_manager

        self.manager = storage_manager.StorageManager(parse_config(arguments))
        [(_, self.adapter)] = self.manager.l2_adapters()
        self.api, self.owners, self.torch = api, storage_manager.l1_owners_of, torch
        self.use_layout()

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


@pytest.fixture
def server(documented, torch, monkeypatch):
    pytest.importorskip("lmcache")
    monkeypatch.setattr("tutti_storage._lmcache_hooks.reset_id", "")

    @contextlib.contextmanager
    def server(*arguments, is_named=True, **settings):
        *command, text = documented("lmcache")[2:]
        adapter = json.loads(text) | settings
        if not is_named:
            del adapter["adapter_params"]["namespace"]
        small = ["--l1-size-gb=0.0625", "--no-l1-use-lazy"]
        started = Server([*command, json.dumps(adapter), *small, *arguments], torch)
        with contextlib.closing(started.manager):
            yield started

    return server


def test_a_put_that_outlasts_its_lock_stores_its_own_bytes(server):
    with server("--l1-read-ttl-seconds=1") as cache:
        stall = Stall(cache.adapter._client)
        cache.write(1)
        assert stall.reached.wait(60)
        cache.evict(1)
        cache.write_to_l2(2)
        assert stall.resume() == [True]
        wait_until(lambda: cache.l1_bytes() == 0)
        assert [cache.read(1), cache.read(2)] == [{1}, {2}]


def test_a_get_that_outlasts_its_lock_spares_other_objects(server):
    with server("--l1-write-ttl-seconds=1") as cache:
        cache.write_to_l2(1)
        stall = Stall(cache.adapter._client)
        cache.start_read(1)
        assert stall.reached.wait(60)
        cache.evict(1)
        [other] = cache.reserve(2).values()
        assert stall.resume() == [True]
        assert set(bytes(other.byte_array)) == {2}
        cache.evict(2)
        wait_until(lambda: cache.l1_bytes() == 0)


def test_a_forced_clear_frees_memory_only_after_its_last_transfer(server):
    with server() as cache:
        [(key, one)] = cache.reserve(1).items()
        stalls = []
        for _ in range(2):
            stalls.append(Stall(cache.adapter._client))
            cache.adapter.submit_store_task([key], [one])
        cache.manager.clear(force=True)
        stalls[0].resume()
        wait_until(lambda: len(cache.adapter._client._batches) == 1)
        assert one.is_valid()
        stalls[1].resume()
        wait_until(lambda: cache.l1_bytes() == 0)


def test_an_object_that_is_freed_before_its_submission_is_not_stored(cache):
    with cache() as first:
        first.allocator.free(first.objects[1])
        assert not first.store().is_successful()
        assert first.look_up() == [0, 2, 3]


def test_a_refused_batch_holds_no_memory(server):
    with server() as cache:
        [one] = cache.reserve(1).values()
        cache.adapter.submit_load_task([cache.api.ObjectKey(b"1", "long" * 300, 0)], [one])
        cache.manager.clear(force=True)
        assert cache.l1_bytes() == 0


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"shape": (2, 2, 256, 128)}], ids=str)
def test_another_dtype_or_parallel_split_of_the_same_size_misses(server, change):
    with server() as cache:
        cache.write_to_l2(1)
    with server() as cache:
        cache.use_layout(**change)
        assert not cache.is_in_l2(1) and cache.read(1) is None
        cache.write_to_l2(1)
        cache.use_layout()
        assert cache.read(1) == {1}


def test_calls_that_name_no_layout_find_the_objects(server):
    with server() as cache:
        cache.write_to_l2(1)
        assert cache.look_up(1, {})
        cache.adapter.delete([cache.key(1)])
        assert not cache.is_in_l2(1)


def test_serialized_objects_hit(server):
    with server(serde={"type": "fp8"}) as cache:
        cache.write_to_l2(0)
    with server(serde={"type": "fp8"}) as cache:
        assert cache.read(0) == {0}


@pytest.mark.parametrize("is_named", [False, True])
def test_a_new_engine_hits_only_if_the_weights_are_named(server, is_named):
    with server(is_named=is_named) as cache:
        from lmcache.v1.multiprocess.engine_context import LayoutDescRegistry

        engines = LayoutDescRegistry()
        engines.register("org/model", 1, cache.layout)
        cache.write_to_l2(1)
        engines.register("org/other", 1, cache.layout)
        assert cache.is_in_l2(1)
        engines.register("org/model", 1, cache.layout)
        assert cache.read(1) == ({1} if is_named else None)


def test_an_engines_reset_hides_what_is_stored_and_clearing_l1_does_not(server, monkeypatch):
    with server() as cache:
        from lmcache.v1.multiprocess.modules.management import ManagementModule
        from lmcache.v1.multiprocess.server import MPCacheServer

        context = types.SimpleNamespace(storage_manager=cache.manager)
        handlers = ManagementModule(context)
        cache.write_to_l2(1)
        MPCacheServer(context, [handlers]).clear()
        assert cache.is_in_l2(1)
        handlers.clear()
        assert cache.read(1) is None
        cache.write_to_l2(2)
    # A new process has seen no reset, and its engine has the weights that the namespace names.
    monkeypatch.setattr("tutti_storage._lmcache_hooks.reset_id", "")
    with server() as cache:
        assert [cache.read(1), cache.read(2)] == [{1}, None]
