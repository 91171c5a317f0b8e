"""Nodes with drives of their own, which share LMCache's objects through one bucket."""

import threading

import pytest
from helpers import wait_until
from lmcache_parts import SIZES


@pytest.fixture
def node(tmp_path, bucket):
    """The connector's settings on the node with this name."""

    def node(name, **params):
        (tmp_path / name).mkdir(exist_ok=True)
        return {"path": tmp_path / name, "remote": bucket, "remote_ttl": "1h", **params}

    return node


@pytest.mark.parametrize("settings", [{}, {"serde": {"type": "fp8"}}], ids=["plain", "serde"])
def test_a_node_loads_what_another_saved_and_counts_only_its_drives(
    server, node, s3_proxy, settings
):
    with server(params=node("first"), **settings) as first:
        first.write_to_l2(0)
        first.write_to_l2(56)
    with server(params=node("second"), **settings) as second:
        adapter = getattr(second.adapter, "inner_adapter", second.adapter)
        adapter._inventory.catch_up()
        assert adapter.report_status()["stored_object_count"] == 0
        s3_proxy.requests.clear()
        assert second.is_in_l2(0)
        assert len({one.path for one in s3_proxy.requests if one.is_read}) == 1
        # The lookup has put the object on the drives, so nothing more is asked of the bucket.
        s3_proxy.requests.clear()
        assert second.read(0) == {0}
        assert not [one for one in s3_proxy.requests if one.is_read]
        adapter._inventory.catch_up()
        assert adapter.report_status()["stored_object_count"] == 1
        assert second.read(2) is None
        second.use_layout(dtype="float16")
        assert second.is_in_l2(56) == bool(settings)


def test_other_weights_miss_and_a_delete_is_local(cache, node):
    with cache(**node("first")) as first:
        first.store()
    with cache(**node("second", namespace="weights-v2")) as second:
        assert second.look_up() == []
    with cache(**node("first")) as first:
        first.adapter.delete(first.keys[:1])
        assert first.look_up() == [1, 2, 3]
    with cache(**node("third")) as third:
        assert third.look_up() == third.load() == [0, 1, 2, 3]
        assert third.used_bytes() == sum(SIZES)


def test_after_a_reset_a_node_neither_reads_nor_feeds_the_others(server, node):
    with server(params=node("first")) as first:
        first.write_to_l2(1)
    with server(params=node("second")) as second:
        second.reset()
        assert second.read(1) is None
        second.write_to_l2(2)
    with server(params=node("third")) as third:
        assert [third.read(1), third.read(2)] == [{1}, None]


def test_a_silent_bucket_holds_up_no_call_and_no_local_hit(cache, node, s3_proxy):
    with cache(**node("first")) as ours:
        released = threading.Event()
        s3_proxy.before = lambda _: released.wait(60)
        absent = type(ours.keys[0])(b"absent", "org/model", 0)
        task = ours.adapter.submit_lookup_and_lock_task([absent], {})
        wait_until(lambda: s3_proxy.requests)
        assert ours.store().is_successful()
        assert ours.look_up() == ours.load() == [0, 1, 2, 3]
        assert ours.used_bytes() == sum(SIZES) and ours.adapter.report_status()["is_healthy"]
        assert ours.adapter.query_lookup_and_lock_result(task) is None
        released.set()


def test_a_failing_bucket_leaves_a_lookups_local_hits(cache, node, s3_proxy):
    with cache(**node("first")) as ours:
        s3_proxy.inject("denied")
        ours.store()
        ours.keys.append(type(ours.keys[0])(b"absent", "org/model", 0))
        assert ours.look_up() == [0, 1, 2, 3]
