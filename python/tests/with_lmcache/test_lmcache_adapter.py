"""The connector inside LMCache's own adapter and storage manager."""

import threading
from types import SimpleNamespace

import pytest
from helpers import wait_until
from tutti_storage import Error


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


def test_an_object_that_is_being_saved_does_not_survive_a_reset(server):
    with server() as cache:
        stall = Stall(cache.adapter._client)
        cache.write(1)
        assert stall.reached.wait(60)
        cache.reset()
        assert cache.read(1) is None
        assert stall.resume() == [True]
        wait_until(lambda: cache.l1_bytes() == 0)
        assert cache.read(1) is None


def test_an_object_that_is_being_written_does_not_survive_a_reset(server):
    with server() as cache:
        reserved = cache.reserve(1)
        cache.reset()
        cache.manager.finish_write(list(reserved), cache.owners(reserved))
        assert cache.read(1) is None
        wait_until(lambda: cache.l1_bytes() == 0)
        assert not cache.is_in_l2(1)
        cache.write_to_l2(1)
        assert cache.read(1) == {1}


def test_a_save_that_is_submitted_just_after_a_reset_stores_nothing(server, monkeypatch):
    with server() as cache:
        submit, is_submitted = cache.adapter.submit_store_task, threading.Event()

        def reset_and_submit(*arguments):
            cache.reset()
            task = submit(*arguments)
            is_submitted.set()
            return task

        monkeypatch.setattr(cache.adapter, "submit_store_task", reset_and_submit)
        cache.write(1)
        assert is_submitted.wait(60)
        wait_until(lambda: cache.l1_bytes() == 0)
        assert cache.read(1) is None


def test_an_engines_reset_hides_what_is_stored_and_clearing_l1_does_not(server):
    with server() as cache:
        from lmcache.v1.multiprocess.server import MPCacheServer

        cache.write_to_l2(1)
        MPCacheServer(cache.context, [cache.management]).clear()
        assert cache.is_in_l2(1)
        cache.reset()
        assert cache.read(1) is None
        cache.write_to_l2(2)
    with server() as cache:
        # A new engine has the weights that the namespace names.
        cache.attach(worker=8)
        assert [cache.read(1), cache.read(2)] == [{1}, None]


@pytest.mark.parametrize("event", ["nothing", "reset", "reset with no namespace"])
def test_an_engine_that_outlives_lmcache_hits_only_if_it_has_not_reset(server, event):
    with server() as cache:
        cache.attach(worker=7)
        wait_until(lambda: cache.is_marked(7))
        cache.write_to_l2(1)
        if event == "reset":
            cache.reset()
            cache.management.ping(7)
    if event == "reset with no namespace":
        with server(params={"namespace": None}) as cache:
            cache.reset()
            wait_until(lambda: not cache.is_marked(7))
    with server() as cache:
        cache.management.ping(7)
        cache.attach(worker=7)
        assert cache.read(1) == ({1} if event == "nothing" else None)
        cache.write_to_l2(2)
        # The engine restarts, with the weights that the namespace names.
        cache.attach(worker=8)
        assert cache.read(2) == ({2} if event == "nothing" else None)
        wait_until(lambda: cache.is_marked(8))
        assert cache.is_marked(7) == (event == "nothing")
    with server() as cache:
        cache.management.ping(8)
        cache.attach(worker=8)
        assert [cache.read(1), cache.read(2)] == [{1}, {2} if event == "nothing" else None]


def test_an_engine_that_has_reset_is_known_even_if_it_returns_with_no_heartbeat(server):
    with server() as cache:
        cache.attach(worker=7)
        cache.write_to_l2(1)
        cache.reset()
        wait_until(lambda: cache.is_marked(7, "lmcache-reset-workers-1"))
    with server() as cache:
        cache.attach(worker=7)
        assert cache.read(1) is None


def test_a_lookup_from_before_a_reset_retrieves_nothing(server):
    with server() as cache:
        cache.write_to_l2(1)
        prefetch = cache.start_read(1)
        assert cache.manager.wait_prefetch_status(prefetch, 60)
        assert cache.manager.query_prefetch_status(prefetch).l2_hit_count == 1
        cache.reset()
        with cache.manager.read_prefetched_results([cache.key(1)]) as found:
            assert found is None
        assert cache.manager.unsafe_read([cache.key(1)]) == ([], [])


def test_a_heartbeat_puts_back_a_marker_and_retries_a_failed_removal(server, monkeypatch):
    with server() as cache:
        cache.attach(worker=7)
        wait_until(lambda: cache.is_marked(7))
        cache.adapter._client._store.clear()
        wait_until(lambda: cache.management.ping(7) and cache.is_marked(7))

        def fail(*_):
            raise Error("the owner does not answer")

        with monkeypatch.context() as patch, pytest.raises(Error, match="cannot record"):
            patch.setattr("tutti_storage.lmcache._markers._REMOVAL_SECONDS", 0.1)
            store = SimpleNamespace(_forget=fail, _put_marker=fail)
            patch.setattr(cache.adapter._client._markers, "_store", store)
            cache.reset()
        wait_until(lambda: cache.management.ping(7) and not cache.is_marked(7))
