"""A bucket that fails costs remote hits, and nothing else."""

import logging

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
