"""Finds how much of a request's prefix is stored, with few requests to the bucket."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransferResult

from .._errors import UnsupportedError
from .._native import Store

# Each round trip to the bucket asks for this many times as many keys as the one before.
_GROWTH = 32


class Lookup:
    def __init__(self, store: Store, has_remote: bool) -> None:
        self._store, self._has_remote = store, has_remote

    def leading_hits(self, keys: list[str]) -> int:
        """Asks the bucket for the first missing key alone, so a new prefix costs one request."""
        is_local = self._store.contains(keys, remote=False)
        missing = [index for index, is_hit in enumerate(is_local) if not is_hit]
        count = 1
        while missing and self._has_remote:
            hits = self._store.contains([keys[index] for index in missing[:count]])
            if not all(hits):
                return missing[hits.index(False)]
            missing, count = missing[count:], count * _GROWTH
        return missing[0] if missing else len(keys)

    def restorable(
        self, kv_pages: int, transfers: Sequence[Any], keys_of: Callable[[str], list[str]]
    ) -> PoolTransferResult:
        """The lengths, up to `kv_pages`, at which every other pool has what a request needs."""
        lengths, pool_hits = set(range(1, kv_pages + 1)), {PoolName.KV: kv_pages}
        # Trailing pools go last, as they cost the most requests and the others may shorten them.
        for one in sorted(
            transfers, key=lambda one: one.hit_policy == PoolHitPolicy.TRAILING_PAGES
        ):
            if not lengths:
                break
            keys = keys_of(one.name)[: max(lengths)]
            if one.hit_policy == PoolHitPolicy.ALL_PAGES:
                own = set(range(1, self.leading_hits(keys) + 1))
            elif one.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                own = self._window_ends(keys, max(1, len(one.keys or ())))
            elif one.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
                # Such a pool has one value for each block of pages, under the block's last key.
                step = max(1, one.block_pages)
                own = set(range(step, self.leading_hits(keys[step - 1 :: step]) * step + 1, step))
            else:
                raise UnsupportedError(f"the hit policy {one.hit_policy} is new; use SGLang 1.0.1")
            pool_hits[one.name] = max(own, default=0)
            lengths &= own
        return PoolTransferResult(max(lengths, default=0), pool_hits, sorted(lengths))

    def _window_ends(self, keys: list[str], window: int) -> set[int]:
        """The lengths whose last `window` pages are all stored.

        Most pages have no such value. So the bucket is asked only for lengths beyond the longest
        local one, and for the whole length before the others.
        """
        is_stored = self._store.contains(keys, remote=False)
        ends = _ends_of_runs(is_stored, window)
        stop = len(keys)
        for shortest in (len(keys), max(ends, default=0) + 1):
            if len(keys) in ends or not self._has_remote:
                break
            start = max(0, shortest - window)
            missing = [index for index in range(start, stop) if not is_stored[index]]
            for index in itertools.compress(
                missing, self._store.contains(keys[i] for i in missing)
            ):
                is_stored[index] = True
            ends, stop = _ends_of_runs(is_stored, window), start
        return ends


def _ends_of_runs(is_stored: list[bool], window: int) -> set[int]:
    runs = itertools.accumulate(is_stored, lambda run, hit: run + 1 if hit else 0, initial=0)
    return {length for length, run in enumerate(runs) if run and run >= min(window, length)}
