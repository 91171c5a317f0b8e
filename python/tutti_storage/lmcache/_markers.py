"""Remembers, across restarts of LMCache, which engine workers have the weights that they began with.

An engine outlives a restart of LMCache and attaches again, perhaps with weights that it has updated.
So the store has a *marker* for each worker that has seen no reset, and a reset removes them all.
Losing a marker thus costs only hits, and the worker's next heartbeat puts it back.

A returning worker looks new if LMCache dies between its heartbeat and its attach. So a worker that
has seen a reset gets a marker too, of the opposite kind.

The store is changed in the background, as LMCache answers no heartbeat while a handler waits.
"""

import functools
import logging
import threading
import time

from .._errors import Error, TimeoutError
from .._native import Store

# They serve the whole store, as LMCache may restart with another `namespace`.
_NAMESPACE, _RESET_NAMESPACE = "lmcache-workers-1", "lmcache-reset-workers-1"
_REMOVAL_SECONDS, _RETRY_SECONDS = 30.0, 0.05
_log = logging.getLogger("tutti_storage")


class WorkerMarkers:
    def __init__(self, store: Store, are_weights_named: bool) -> None:
        self._store, self._are_weights_named = store, are_weights_named
        # Those that have seen no reset.
        self._workers: set[int] = set()
        # Those whose marker the background thread has yet to look for.
        self._waiting_workers: set[int] = set()
        # The workers of an earlier process may have some.
        self._may_have_markers = True
        self._wanted_removals = self._removals = 0
        # Held by the background thread, so that no put ends after a removal.
        self._updating = threading.Lock()

    def may_have_reset(self, worker_id: int, is_returning: bool) -> bool:
        has = functools.partial(self._store._has_marker, key=str(worker_id))
        try:
            return has(_RESET_NAMESPACE) or (is_returning and not has(_NAMESPACE))
        except Error:
            return is_returning

    def add(self, worker_id: int) -> None:
        # In this order, a `remove_all` in another thread either drops the worker or leaves the flag.
        self._workers.add(worker_id)
        self._may_have_markers = True
        self.renew(worker_id)

    def renew(self, worker_id: int) -> None:
        """Puts back an attached worker's marker, and retries a removal that failed."""
        self._waiting_workers.add(worker_id)
        self._start_update()

    def remove_all(self) -> None:
        """Other servers' workers lose their markers too, until their next heartbeats."""
        if self._may_have_markers:
            self._may_have_markers = False
            reset_workers = self._workers.copy()
            self._workers.clear()
            self._wanted_removals += 1
            self._waiting_workers |= reset_workers
        self._start_update()
        deadline = time.monotonic() + _REMOVAL_SECONDS
        while self._are_weights_named and self._removals < self._wanted_removals:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    "the store cannot record the engine's reset, so a restart of LMCache would "
                    "undo it; mend what /status shows, and reset again"
                )
            time.sleep(_RETRY_SECONDS)
            self._start_update()

    def _start_update(self) -> None:
        if self._updating.acquire(blocking=False):
            threading.Thread(target=self._update, name="tutti-markers", daemon=True).start()

    def _update(self) -> None:
        try:
            while (wanted := self._wanted_removals) > self._removals or self._waiting_workers:
                if wanted > self._removals:
                    self._store._forget(_NAMESPACE)
                    self._removals = wanted
                else:
                    worker_id = self._waiting_workers.pop()
                    namespace = _NAMESPACE if worker_id in self._workers else _RESET_NAMESPACE
                    self._store._put_marker(namespace, str(worker_id))
        except Error as error:
            # The monitor reports a store that fails.
            _log.debug("cannot update the workers' markers: %s", error)
        finally:
            self._updating.release()
