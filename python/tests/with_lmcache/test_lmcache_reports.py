"""What LMCache is told of the store: its objects, its health and its metrics."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.request

import tutti_storage as tutti
from helpers import other_process, wait_until
from lmcache_parts import SIZES, spare_port

OBJECT_BYTES = 256 << 10


def open_store(path):
    """The manual's store and namespace, as another server has them."""
    return tutti.Store(path, "32MiB", name="lmcache", namespace="lmcache-2:weights-v1")


def put(store, numbers, suffix=""):
    keys = [f"org/model@00000000@0@{f'{n:02x}' * 32}{suffix}" for n in numbers]
    assert all(store.put(keys, [bytes(OBJECT_BYTES)] * len(keys)))


class Listener:
    def __init__(self, adapter):
        self.sizes = {}
        adapter.register_listener(self)

    def on_l2_keys_stored(self, keys, sizes):
        assert self.sizes.keys().isdisjoint(keys)
        self.sizes.update(zip(keys, sizes, strict=True))

    def on_l2_keys_deleted(self, keys):
        for key in keys:
            del self.sizes[key]


def test_usage_and_listeners_follow_saves_evictions_and_other_servers(cache, tmp_path, caplog):
    with cache() as ours, open_store(tmp_path / "kv") as other:
        early = Listener(ours.adapter)
        ours.store()
        ours.store()
        assert ours.used_bytes() == sum(SIZES)
        assert early.sizes == dict(zip(ours.keys, SIZES, strict=True))
        put(other, range(10, 200), "@tenant")
        other.put(["not LMCache's", b"\xff"], [b"1", b"2"])
        stored_bytes = other.stat()["bytes"] - 2
        assert ours.used_bytes() == stored_bytes < 190 * OBJECT_BYTES
        assert ours.adapter.get_usage().bytes_by_cache_salt == {"tenant": stored_bytes}
        late = Listener(ours.adapter)
        assert ours.used_bytes() == sum(early.sizes.values())
        assert late.sizes == early.sizes
        assert not ours.adapter._key_sizes
    assert "listeners has failed" not in caplog.text


def test_a_delete_removes_every_copy_and_the_last_copy_removes_the_object(cache, tmp_path):
    with open_store(tmp_path / "kv") as other, cache() as ours:
        listener = Listener(ours.adapter)
        for suffix in "\0another layout", "\0an earlier reset":
            put(other, [0, 1], suffix)
        assert ours.used_bytes() == 4 * OBJECT_BYTES
        other.delete([f"org/model@00000000@0@{'01' * 32}\0another layout"])
        ours.adapter.delete(ours.keys[:1])
        assert listener.sizes == {ours.keys[1]: OBJECT_BYTES}
        assert ours.adapter.get_usage().total_bytes_used == other.stat()["bytes"] == OBJECT_BYTES


def test_lookups_and_status_go_on_while_a_listener_holds_up_a_delete(cache):
    with cache() as ours:
        listener, is_held, may_go = Listener(ours.adapter), threading.Event(), threading.Event()
        listener.on_l2_keys_deleted = lambda _: (is_held.set(), may_go.wait(60))
        ours.store()
        deleter = threading.Thread(target=ours.adapter.delete, args=[ours.keys[:1]])
        deleter.start()
        assert is_held.wait(60)
        assert ours.look_up() == [1, 2, 3] and ours.adapter.report_status()["is_healthy"]
        assert deleter.is_alive()
        may_go.set()
        deleter.join()


def test_lmcaches_eviction_takes_only_the_excess_and_the_oldest_first(server, tmp_path):
    with open_store(tmp_path / "kv") as other:
        put(other, range(20), "\0an earlier run")
        eviction = {"eviction_policy": "LRU", "trigger_watermark": 1.0, "eviction_ratio": 0.25}
        with server(max_capacity_gb=18 * OBJECT_BYTES / (1 << 30), eviction=eviction) as ours:
            wait_until(lambda: other.statistics()["deletes"])
        assert other.statistics()["deletes"] == 5
        names = [f"org/model@00000000@0@{f'{n:02x}' * 32}\0an earlier run" for n in range(20)]
        assert other.contains(names) == [False] * 5 + [True] * 15
        assert ours.adapter.get_usage().total_bytes_used == 15 * OBJECT_BYTES


def test_lmcaches_eviction_is_idle_while_the_store_evicts_within_its_limit(server, tmp_path):
    limit = {"max_capacity_gb": 1 / 32, "eviction": {"eviction_policy": "LRU"}}
    with server(params={"capacity": "4MiB"}, **limit) as ours:
        for n in range(110):
            ours.write(n)
        statistics = ours.adapter._client._store.statistics
        wait_until(lambda: statistics()["puts"] + statistics()["refused_puts"] == 110)
        ours.adapter._inventory.catch_up()
        assert ours.adapter.get_usage().total_bytes_used == statistics()["keys"] * OBJECT_BYTES
        assert statistics()["evictions"] > 0 == statistics()["deletes"]


def test_it_is_unhealthy_while_the_stores_owner_is_stopped(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("tutti_storage.lmcache._monitor._OVERDUE_SECONDS", 0.5)
    with other_process(tmp_path / "kv", name="lmcache") as owner, cache() as ours:
        with owner.stopped():
            wait_until(lambda: not ours.adapter.report_status()["is_healthy"])
            assert "does not answer" in ours.adapter.report_status()["problems"][0]
        wait_until(lambda: ours.adapter.report_status()["is_healthy"])


@contextlib.contextmanager
def program(*arguments):
    environment = os.environ | {"LMCACHE_TRACK_USAGE": "false", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "lmcache.cli.main", *arguments, "--host=127.0.0.1"]
    with subprocess.Popen(command, env=environment) as process:
        try:
            yield
        finally:
            process.kill()


def fetch(port, path):
    """The page, or None if nothing serves it yet."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}{path}") as page:
        return page.read().decode()


def test_a_whole_server_reports_a_restart_evictions_and_a_dead_drive(arguments, tmp_path):
    from prometheus_client.parser import text_string_to_metric_families

    drives, port, fleet_port = [tmp_path / "a", tmp_path / 'b "2"'], spare_port(), spare_port()
    command = ["server", *arguments({"path": drives}), "--l1-size-gb=0.0625"]
    command += [f"--port={spare_port()}", "--http-host=127.0.0.1", f"--http-port={port}"]
    command += [f"--coordinator-url=http://127.0.0.1:{fleet_port}", "--coordinator-event-reporting"]
    command += ["--coordinator-advertise-ip=127.0.0.1", "--coordinator-heartbeat-interval=0.2"]
    command += ["--coordinator-event-flush-interval=0.1"]

    def samples(name):
        families = text_string_to_metric_families(fetch(port, "/metrics") or "")
        return [one for family in families for one in family.samples if one.name == name]

    def values(name):
        return [sample.value for sample in samples(name)]

    def wait_for_usage(used_bytes):
        wait_until(lambda: values("lmcache_mp_l2_usage_bytes") == [used_bytes])

    def wait_for_fleet(keys):
        wait_until(
            lambda: (
                json.loads(fetch(fleet_port, "/directory/stats") or "{}").get("num_keys") == keys
            )
        )

    with open_store(drives) as earlier:
        put(earlier, range(40))
    with program(*command):
        wait_for_usage(40 * OBJECT_BYTES)
        assert json.loads(fetch(port, "/status"))["is_healthy"]
        assert json.loads(fetch(port, "/healthcheck")) == {"status": "healthy"}
        with program("coordinator", f"--port={fleet_port}"), open_store(drives) as other:
            wait_for_fleet(40)
            put(other, range(40, 200))
            stat = other.stat()
            wait_for_usage(stat["bytes"])
            wait_for_fleet(stat["keys"])
            wait_until(lambda: values("tutti_store_evictions_total") == [200 - stat["keys"]])

        shutil.rmtree(drives[1])
        wait_until(lambda: not json.loads(fetch(port, "/status"))["is_healthy"])
        [adapter] = json.loads(fetch(port, "/status"))["storage_manager"]["l2_adapters"]
        assert str(drives[1]) in adapter["problems"][0]
        assert json.loads(fetch(port, "/healthcheck"))["status"] == "degraded"
        wait_until(lambda: values("tutti_store_failed_drives") == [1])
        health = {one.labels["drive"]: one.value for one in samples("tutti_store_drive_healthy")}
        assert health == {str(drives[0]): 1, str(drives[1]): 0}
        [up] = samples("tutti_store_up")
        labels = {"store": "lmcache", "namespace": "weights-v1", "path": str(drives[0])}
        assert up.value == 1 and labels.items() <= up.labels.items()
        wait_for_usage(stat["drives"][0]["keys"] * OBJECT_BYTES)
