"""The scheduler's view of what the ranks' stores hold."""

import operator
import time
from collections import Counter

from .._errors import Error, TimeoutError
from .._native import Lookups, Pin
from ._log import logger
from ._messages import Blocks, Rank, shard_keys
from ._support import unsupported

# A lookup blocks the scheduler, so after one times out, lookups miss for `_PAUSE_SECONDS`.
_TIMEOUT_SECONDS, _PAUSE_SECONDS = 0.5, 10.0


class StoreIndex:
    """Looks up blocks in this node's stores, and assumes that other nodes have the same ones.

    If another node lacks its shard, the load fails there, and the recomputed blocks are saved
    again.
    """

    def __init__(self, ranks: list[Rank]) -> None:
        self._stores: dict[str, Lookups] = {}
        for store_id, addresses in {(rank.store_id, rank.store_addresses) for rank in ranks}:
            try:
                store = Lookups(addresses, _TIMEOUT_SECONDS)
                if store.id == store_id:
                    self._stores[store_id] = store
            except Error as error:
                logger.debug("Taking a rank to be on another node: %s", error)
        if not self._stores:
            what = "a scheduler that reaches none of its workers' stores"
            raise unsupported(what, "run the engine core on a node with a worker, as the same user")
        local = [rank for rank in ranks if rank.store_id in self._stores]
        self.has_every_rank = len(local) == len(ranks)
        self._shards = {(rank.store_id, rank.shard): rank.block_bytes.keys() for rank in local}
        self._paused_until, self._is_failing = 0.0, False

    def find(
        self, namespace: str, wanted: Blocks, *, touch: bool, pins: list[Pin] | None = None
    ) -> list[bool] | None:
        """Whether every rank has each block. `None` if a store does not answer."""
        present = [True] * len(wanted.keys)
        if time.monotonic() < self._paused_until:
            return None
        try:
            for (store_id, shard), groups in self._shards.items():
                if present and wanted.group in groups:
                    store, keys = self._stores[store_id], shard_keys(shard, wanted.keys)
                    if touch:
                        found, pin = store.touch(namespace, keys, pins is not None)
                        if pins is not None and pin is not None:
                            pins.append(pin)
                    else:
                        found = store.contains(namespace, keys)
                    present = list(map(operator.and_, present, found))
        except Error as error:
            self._note_failure(error)
            return None
        self._is_failing = False
        return present

    def statistics(self) -> Counter[str] | None:
        """Summed over this node's stores."""
        total: Counter[str] = Counter()
        if time.monotonic() < self._paused_until:
            return None
        try:
            for store in self._stores.values():
                total.update(store.statistics())
        except Error as error:
            self._note_failure(error)
            return None
        return total

    def _note_failure(self, error: Error) -> None:
        if isinstance(error, TimeoutError):
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        if not self._is_failing:
            logger.warning("Every lookup misses for now: %s", error)
        self._is_failing = True
