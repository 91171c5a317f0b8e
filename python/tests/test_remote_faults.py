"""A bucket that fails costs remote hits, and nothing else."""

import logging
from threading import Event

import numpy as np
import pytest
from helpers import wait_until
from remote_nodes import fetch, keys, value

VALUES = [value(number) for number in range(8)]


def warnings(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("fault", ["flip", "cut", "short", "denied", "slow_down", "silent"])
def test_gets_miss_with_one_warning_and_recover_unasked(node, s3_proxy, caplog, fault):
    with node("first") as first:
        first.put(keys(8), VALUES)
    second = node("second")
    assert fetch(second, keys(2)) == VALUES[:2]
    s3_proxy.inject(fault)
    for _ in range(3):
        assert fetch(second, keys(8)) == VALUES[:2] + [None] * 6
    assert second.contains(keys(8), remote=False) == [True] * 2 + [False] * 6
    s3_proxy.heal()
    wait_until(lambda: fetch(second, keys(8)) == VALUES)
    wait_until(lambda: warnings(caplog))
    assert len(warnings(caplog)) == 1 and second.statistics()["remote_errors"]


@pytest.mark.parametrize("fault", ["short", "denied"])
def test_one_bad_reply_costs_one_key(node, s3_proxy, fault):
    with node("first") as first:
        first.put(keys(200), [b"value"] * 200)
    s3_proxy.inject(fault, times=1)
    assert fetch(node("second"), keys(200), 5).count(b"value") >= 199


def test_a_node_uploads_again_what_it_has_missed(node):
    first, layers = node("first"), [np.ones((1, 100), "u1")]
    for _ in range(2):
        node("second").clear()
        first._delete_in("", keys(1))
        assert first.register_pages(layers).get(keys(1), [0]) == [False]
        first.register_pages(layers).put(keys(1), [0], replace=False)
        first.flush()
        assert node("third").contains(keys(1)) == [True]


def test_a_full_bucket_is_still_read_and_gets_the_values_later(node, s3_proxy):
    with node("first") as first:
        first.put(keys(4), VALUES[:4])
    second = node("second")
    s3_proxy.inject("full")
    assert second.put(keys(8)[4:], VALUES[4:]) == [True] * 4
    second.flush()
    assert fetch(second, keys(8)) == VALUES
    s3_proxy.heal()
    third = node("third")
    wait_until(lambda: fetch(third, keys(8)) == VALUES)


def test_an_upload_that_checks_the_bucket_first_outlasts_an_outage(node, s3_proxy):
    first = node("first")
    s3_proxy.inject("denied")
    first.register_pages([np.frombuffer(VALUES[0], "u1")[None].copy()]).put(
        keys(1), [0], replace=False
    )
    wait_until(lambda: first.statistics()["remote_errors"])
    s3_proxy.heal()
    second = node("second")
    wait_until(lambda: fetch(second, keys(1)) == VALUES[:1])


def test_an_upload_that_waits_is_dropped_by_a_delete(node, s3_proxy):
    first = node("first")
    s3_proxy.inject("full")
    first.put(keys(2), VALUES[:2])
    first.flush()
    first.delete(keys(1))
    s3_proxy.heal()
    wait_until(lambda: first.flush() or first.statistics()["remote_uploads"])
    first.close()
    assert fetch(node("second"), keys(2)) == [None, VALUES[1]]


@pytest.mark.parametrize("change", ["replace", "clear"])
def test_a_late_upload_undoes_no_change_of_another_process(node, s3_proxy, change):
    slow, other, held, released = node("first"), node("first"), Event(), Event()

    def hold_the_first_put(request):
        if request.method == "PUT" and not held.is_set():
            held.set(), released.wait(60)

    s3_proxy.before = hold_the_first_put
    slow.put(keys(1), VALUES[:1])
    assert held.wait(60)
    other.put(keys(1), VALUES[1:2]) if change == "replace" else other.clear()
    other.flush(), released.set(), slow.flush()
    assert fetch(node("second"), keys(1)) == [None]


def test_a_bucket_that_does_not_exist_is_named(node, caplog):
    store = node("first", remote="s3://no-such-bucket/kv")
    assert store.put(keys(1), VALUES[:1]) == [True]
    assert fetch(store, keys(2)) == [VALUES[0], None]
    wait_until(lambda: warnings(caplog))
    assert "no-such-bucket" in warnings(caplog)[0].message


def test_a_forked_child_neither_uses_nor_ends_the_remote_level(run, bucket):
    run(f"""
        store = tutti.Store("kv", "64MiB", remote={bucket!r})
        store.put(["a"], [b"1"]), store.flush()
        if not os.fork():
            try:
                store.submit_prefetch(["b"])
            except tutti.Error:
                sys.exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
        store.put(["b"], [b"2"])
    """)
    run(f"assert tutti.Store('other', '64MiB', remote={bucket!r}).contains(['a', 'b']) == [1, 1]")


def test_a_cancelled_get_starts_no_more_requests(node, s3_proxy):
    with node("first") as first:
        first.put(keys(300), [bytes(100)] * 300)
    second, cancelled = node("second"), Event()
    cache = second.register_pages([np.zeros((300, 100), np.uint8)])
    s3_proxy.requests.clear()
    s3_proxy.before = lambda _: cancelled.wait(4)
    transfer = cache.submit_get(keys(300), range(300))
    wait_until(lambda: s3_proxy.requests)
    transfer.cancel()
    cancelled.set()
    assert not any(transfer.wait())
    wait_until(lambda: (counts := second.statistics())["remote_hits"] + counts["remote_misses"])
    assert s3_proxy.counts["GET"] <= 128
