"""The scheduler's view of what the ranks' stores hold."""

import operator
import time
from collections import Counter

from .._errors import Error, NotReadyError, TimeoutError
from .._native import Lookups, Pin
from ._log import logger
from ._messages import Blocks, Rank, shard_keys, store_keys, this_node
from ._support import unsupported

# A lookup blocks the scheduler, so after one times out, lookups miss for `_PAUSE_SECONDS`.
_TIMEOUT_SECONDS, _PAUSE_SECONDS = 0.5, 10.0
# At the start, a store that is between two owners is tried for this long.
_HANDOVER_SECONDS = 120.0


def _attach(rank: Rank) -> Lookups | None:
    """Returns `None` if the rank's store is on another node."""
    is_local, deadline = rank.node == this_node(), time.monotonic() + _HANDOVER_SECONDS
    while True:
        try:
            store = Lookups(rank.store_addresses, _TIMEOUT_SECONDS)
        except Error as error:
            if is_local and isinstance(error, NotReadyError) and time.monotonic() < deadline:
                continue
            logger.debug("Taking a rank to be on another node: %s", error)
            return None
        # The same path on another node has another store. Containers may share one.
        return store if is_local or (store.id and store.id == rank.store_id) else None


class StoreIndex:
    """Looks up blocks in this node's stores, and assumes that other nodes have the same ones.

    If another node lacks its shard, the load fails there, and the recomputed blocks are saved
    again.
    """

    def __init__(self, ranks: list[Rank]) -> None:
        pairs = list(zip(store_keys(ranks), ranks, strict=True))
        self._stores: dict[str, Lookups] = {}
        for key, rank in pairs:
            if key not in self._stores and (store := _attach(rank)):
                self._stores[key] = store
        if not self._stores:
            what = "a scheduler that reaches none of its workers' stores"
            raise unsupported(what, "run the engine core on a node with a worker, as the same user")
        local = [(key, rank) for key, rank in pairs if key in self._stores]
        self.has_every_rank = len(local) == len(ranks)
        self._shards = {(key, rank.shard): rank.block_bytes.keys() for key, rank in local}
        self._paused_until, self._is_failing = 0.0, False

    def find(
        self, namespace: str, wanted: Blocks, *, touch: bool, pins: list[Pin] | None = None
    ) -> list[bool] | None:
        """Whether every rank has each block. `None` if a store does not answer."""
        present = [True] * len(wanted.keys)
        if time.monotonic() < self._paused_until:
            return None
        try:
            for (store_key, shard), groups in self._shards.items():
                if present and wanted.group in groups:
                    store, keys = self._stores[store_key], shard_keys(shard, wanted.keys)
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
                statistics = store.statistics()
                # Ranks that have a store each keep them on the same drives.
                for name in ("listed_drives", "failed_drives"):
                    total[name] = max(total[name], statistics.pop(name))
                total.update(statistics)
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
