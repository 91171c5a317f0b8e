"""Follows which of LMCache's objects are on the drives, whichever process saved or dropped them."""

import functools
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from .._errors import Error
from .._native import KeyListing, Store

_PERIOD_SECONDS = 1.0
_WAIT_SECONDS = 30.0
# The thread sleeps after each slice of keys, or LMCache's lookups would queue behind it for the GIL.
_SLICE_KEYS, _PAUSE_SECONDS = 64, 0.0005
_log = logging.getLogger("tutti_storage")
_T = TypeVar("_T")

# The bytes on the drives of each of some objects, by LMCache's key.
Sizes = dict[bytes, int]
# An object has a copy in each layout and for each reset. Each has its key's suffix, and its bytes.
_Copies = tuple[tuple[bytes, int], ...]


class Inventory:
    """Calls `on_stored` and `on_deleted` from a thread of its own, oldest objects first.

    An object that gains or loses a copy is deleted, and then stored with its new size.
    """

    def __init__(
        self, store: Store, on_stored: Callable[[Sizes], None], on_deleted: Callable[[Sizes], None]
    ) -> None:
        self._listing = KeyListing(store)
        self._on_stored, self._on_deleted = on_stored, on_deleted
        # It holds none of LMCache's `ObjectKey`s, as millions of them make the garbage collector
        # stop every thread for seconds.
        self._objects: dict[bytes, _Copies] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_closed = False
        # Whether it has listed all that the store had at the start.
        self.is_complete = False
        self.thread = threading.Thread(target=self._run, name="tutti-inventory", daemon=True)
        self.thread.start()

    def __len__(self) -> int:
        return len(self._objects)

    def store_keys(self, key: str) -> list[str]:
        """The store's key for each copy of an object."""
        return [key + suffix.decode() for suffix, _ in self._objects.get(key.encode(), ())]

    def catch_up(self) -> None:
        """Waits until the changes so far have been reported, unless the store hangs or fails."""
        done = threading.Event()
        self._jobs.put(self._follow)
        self._jobs.put(done.set)
        if not self._is_closed:
            done.wait(_WAIT_SECONDS)

    def replay(self, to: Callable[[Sizes], None], then: Callable[[], None] = lambda: None) -> None:
        """Soon gives every object to `to`, and calls `then` before it reports the next change."""

        def job() -> None:
            for objects in self._slices(self._objects.items()):
                to({key: _size(copies) for key, copies in objects})
            then()

        self._jobs.put(job)

    def stop(self) -> None:
        self._is_closed = True
        self._jobs.put(lambda: None)

    def _run(self) -> None:
        while not (self._is_closed and self._jobs.empty()):
            try:
                job = self._jobs.get(timeout=_PERIOD_SECONDS)
            except queue.Empty:
                job = self._follow
            try:
                job()
            except Error as error:
                # The monitor reports a store that does not answer, and the listing resumes later.
                _log.debug("cannot list the store's keys: %s", error)
            except Exception:  # noqa: BLE001
                _log.exception("cannot tell LMCache what is stored")

    def _follow(self) -> None:
        while not self._is_closed:
            added, removed, is_last = self._listing.next_page()
            for keys in self._slices(added):
                self._apply(keys, is_added=True)
            for keys in self._slices(removed):
                self._apply(keys, is_added=False)
            if is_last:
                self.is_complete = True
                return

    def _slices(self, items: Iterable[_T]) -> Iterator[list[_T]]:
        rest = iter(items)
        while not self._is_closed and (some := list(itertools.islice(rest, _SLICE_KEYS))):
            yield some
            time.sleep(_PAUSE_SECONDS)

    def _apply(self, store_keys: list[tuple[bytes, int]], is_added: bool) -> None:
        before: dict[bytes, _Copies] = {}
        for store_key, size in store_keys:
            key, separator, digest = store_key.partition(b"\0")
            before.setdefault(key, self._objects.get(key, ()))
            copies = list(self._objects.get(key, ()))
            (copies.append if is_added else copies.remove)((separator + digest, size))
            if copies:
                self._objects[key] = _interned(tuple(copies))
            else:
                self._objects.pop(key, None)
        deleted = {key: _size(copies) for key, copies in before.items() if copies}
        stored = {key: _size(self._objects[key]) for key in before if key in self._objects}
        for report, sizes in (self._on_deleted, deleted), (self._on_stored, stored):
            try:
                report(sizes)
            except Exception:  # noqa: BLE001
                # The rest of the page must still be applied, as the listing gives it only once.
                _log.exception("one of LMCache's L2 listeners has failed")


@functools.lru_cache
def _interned(copies: _Copies) -> _Copies:
    """Most objects have equal copies, so they can share one tuple."""
    return copies


def _size(copies: _Copies) -> int:
    return sum(size for _, size in copies)
