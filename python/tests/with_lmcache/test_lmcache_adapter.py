"""The connector inside LMCache's own adapter and storage manager."""

import threading
import types

import pytest
from helpers import wait_until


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
    with server(params={} if is_named else {"namespace": None}) as cache:
        from lmcache.v1.multiprocess.engine_context import LayoutDescRegistry

        engines = LayoutDescRegistry()
        engines.register("org/model", 1, cache.layout)
        cache.write_to_l2(1)
        engines.register("org/other", 1, cache.layout)
        assert cache.is_in_l2(1)
        engines.register("org/model", 1, cache.layout)
        assert cache.read(1) == ({1} if is_named else None)


@pytest.mark.parametrize("outlasts_the_reset", [False, True])
def test_an_object_that_is_being_saved_does_not_survive_a_reset(
    server, monkeypatch, outlasts_the_reset
):
    with server() as cache:
        from lmcache.v1.multiprocess.modules.management import ManagementModule

        handlers = ManagementModule(types.SimpleNamespace(storage_manager=cache.manager))
        stall = Stall(cache.adapter._client)
        cache.write(1)
        assert stall.reached.wait(60)
        if outlasts_the_reset:
            monkeypatch.setattr("tutti_storage.lmcache._hooks._RESET_WAIT_SECONDS", 0)
            handlers.clear()
            stall.resume()
        else:
            threading.Timer(0.1, stall.resume).start()
            handlers.clear()
            assert stall.done()
        wait_until(lambda: cache.l1_bytes() == 0)
        assert cache.read(1) is None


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
    monkeypatch.setattr("tutti_storage.lmcache._hooks.reset_id", "")
    with server() as cache:
        assert [cache.read(1), cache.read(2)] == [{1}, None]
