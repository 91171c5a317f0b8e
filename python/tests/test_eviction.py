"""A store's `ttl` and its admission gate."""

from datetime import timedelta

import numpy as np
import pytest
import tutti_storage as tutti
from helpers import wait_until
from tutti_storage._native import parse_ttl


@pytest.mark.parametrize(
    "seconds, spellings",
    [
        (90, [90, 90.0, np.int64(90), "90", " 90 ", "90s", "90 S", "1m 30s", "1.5m", "90 seconds"]),
        (1800, ["30m", "30M", "30 min", timedelta(minutes=30)]),
        (12 * 3600, ["12h", "12 Hours"]),
        (7 * 86_400, ["7d", "7 D", "1 week", timedelta(days=7)]),
        (0.25, [0.25, "0.25", "250ms", timedelta(milliseconds=250)]),
    ],
)
def test_a_ttl_has_many_spellings(seconds, spellings):
    assert [parse_ttl("ttl", one) for one in spellings] == [seconds] * len(spellings)


@pytest.mark.parametrize(
    "ttl",
    [0, "0s", -1, "-5m", float("nan"), float("inf"), True, False, "", "soon", "5 parsecs", [1]]
    + [timedelta(0), timedelta(seconds=-1)],
)
def test_a_bad_ttl_is_refused_before_anything_is_made(tmp_path, ttl):
    with pytest.raises(tutti.InvalidArgumentError, match="`ttl` is .*; write seconds or text"):
        tutti.Store(tmp_path / "kv", "8MiB", ttl=ttl)
    assert not any(tmp_path.iterdir())


def test_a_value_expires_by_the_ttl_that_it_was_put_with(tmp_path):
    for key, ttl in [("never", None), ("late", 1e18), ("later", "7d"), ("soon", 0.05)]:
        with tutti.Store(tmp_path, "8MiB", ttl=ttl) as store:
            assert store.put([key], [b"v"]) == [True]
    with tutti.Store(tmp_path) as store:
        wait_until(lambda: store.contains(["soon"]) == [False])
        buffers = [bytearray(1) for _ in range(4)]
        assert store.get(["never", "late", "later", "soon"], buffers) == [True, True, True, False]


@pytest.mark.parametrize("options", [{}, {"admission_gate": True}])
def test_only_the_gate_makes_a_new_key_need_two_puts(tmp_path, options):
    value = bytes(64 << 10)
    with tutti.Store(tmp_path, "8MiB", **options) as store:
        # A loop over twice the capacity never hits, which closes the gate.
        for number in 2 * list(range(256)):
            store.put([str(number)], [value])
        for is_stored in (not options, True):
            assert store.put(["new"], [value]) == [True]
            assert store.contains(["new"]) == [is_stored]
        assert (store.statistics()["refused_puts"] > 0) == bool(options)
