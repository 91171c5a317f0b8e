"""Remembers, across restarts of LMCache, which engine workers still have the named weights.

An engine outlives a restart of LMCache and attaches again, perhaps with weights that it has updated.
So the store has a *marker* for each worker that has seen no reset, and a reset removes them all.
Losing a marker thus costs only hits, and the worker's next heartbeat puts it back.
"""

import logging
import threading

from .._errors import Error
from .._native import Store

_log = logging.getLogger("tutti_storage")


class WorkerMarkers:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store, self._namespace = store, namespace
        # Held while the store is changed, so that no put ends after a removal.
        self._lock = threading.Lock()
        self._waiting_workers: set[int] = set()
        self._has_reset = self._needs_removal = False

    def has(self, worker_id: int) -> bool:
        try:
            return self._store._has_marker(self._namespace, str(worker_id))
        except Error:
            return False

    def renew(self, worker_id: int | None) -> None:
        """Marks a worker, or retries a failed removal, in the background: a drive may be hung."""
        if worker_id is not None:
            self._waiting_workers.add(worker_id)
        if self._lock.acquire(blocking=False):
            threading.Thread(target=self._update, name="tutti-markers", daemon=True).start()

    def remove_all(self) -> None:
        """Other servers' workers lose their markers too, until their next heartbeats."""
        self._has_reset = self._needs_removal = True
        with self._lock:
            self._remove()

    def _update(self) -> None:
        try:
            if self._needs_removal:
                self._remove()
            while self._waiting_workers and not self._has_reset:
                self._store._put_marker(self._namespace, str(self._waiting_workers.pop()))
        except Error as error:
            # The monitor reports a store that fails.
            _log.debug("cannot update the workers' markers: %s", error)
        finally:
            self._lock.release()

    def _remove(self) -> None:
        self._store._forget(self._namespace)
        self._needs_removal = False
