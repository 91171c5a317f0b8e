"""`TuttiConnector`, which looks up, loads and saves LMCache's objects in a store."""

import functools
import hashlib
import itertools
import logging
import os
import sys
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._errors import Error, InvalidArgumentError, TimeoutError
from .._native import EventFd, Pending, Store, parse_location
from . import _hooks as hooks
from . import _weights as weights
from ._markers import WorkerMarkers

# The prefix of the store's namespace, so that values under another key scheme are never found.
_KEY_SCHEME = "lmcache-2"
# The layout of plain bytes, such as the output of LMCache's serializers.
_PLAIN_BYTES = ""
_log = logging.getLogger("tutti_storage")

# A batch's id, whether it had no failure, the first failure's message, and a bool for each key.
_Completion = tuple[int, bool, str, list[bool] | None]


@dataclass
class _Batch:
    results: list[bool | Error]
    pending: Pending | None = None
    # The index in `results` of each key that `pending` has.
    submitted: list[int] = field(default_factory=list)
    # LMCache's objects, whose memory `pending` uses.
    pinned: list[Any] = field(default_factory=list)
    # Whether `pending` copies from the bucket. It may have several keys for one result.
    is_prefetch: bool = False

    def note_hits(self, indices: Iterable[int], results: Iterable[bool | Error]) -> None:
        """An object may be under any of several keys, so any hit counts."""
        for index, result in zip(indices, results, strict=True):
            if result is True:
                self.results[index] = True

    def unpin_all(self) -> None:
        while self.pinned:
            hooks.unpin(self.pinned.pop())


class TuttiConnector:
    """Keeps LMCache's objects in a `Store`, which other servers may share. Any thread may call it.

    A submission waits for no transfer. It does ask the process that owns the store, so it can take
    seconds while that one hands over or is stopped. A delete also waits for a shared store's journal.

    `namespace` names the weights. Without it, objects are served only until the connector closes or
    another engine attaches for their model. With `remote`, a lookup copies the objects that the
    drives lack from that bucket, and completes when it has.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        capacity: float | str,
        *,
        namespace: str | None = None,
        name: str = "lmcache",
        scheme: str | None = None,
        ttl: float | str | None = None,
        admission_gate: bool = True,
        remote: str | None = None,
        remote_ttl: float | str | None = None,
    ) -> None:
        if not isinstance(namespace, str | None):
            raise InvalidArgumentError(f"`namespace` is {namespace!r}; write it as a string")
        if not isinstance(admission_gate, bool):
            raise InvalidArgumentError(
                f"`admission_gate` is {admission_gate!r}; write true or false, with no quotes"
            )
        if remote is not None and not namespace:
            raise InvalidArgumentError(
                "`remote` needs `namespace`, as LMCache's keys do not identify a model's weights; "
                "set it to a name for the weights, the same on every node"
            )
        if "lmcache" in sys.modules:
            hooks.install()
            weights.install()
            from . import _adapter

            _adapter.install()
        self._event = EventFd()
        # Queued objects stay in LMCache's L1, whose size bounds the write queue already.
        self._store = Store._for_server(
            path,
            capacity,
            namespace=f"{_KEY_SCHEME}:{namespace or uuid.uuid4().hex}",
            name=name,
            scheme=scheme,
            write_queue=1 << 62,
            ttl=ttl,
            admission_gate=admission_gate,
            remote=remote,
            remote_ttl=remote_ttl,
        )
        self._has_remote = remote is not None
        first_path = os.fsencode(parse_location("`path`", path)[0]).decode(errors="replace")
        # Of its metrics. The store's own namespace may be random, which would suit no label.
        self._labels = {"store": name, "namespace": namespace or "", "path": first_path}
        self._are_weights_named = bool(namespace)
        self._known_layouts: frozenset[str] = frozenset([_PLAIN_BYTES])
        self._lock = threading.Lock()
        # A put hides its keys until it ends. If one saw a key as absent and another then stored it,
        # a lookup could find the key just before the first put hides it. This lock prevents that
        # within one server. Another server's put can still do it, and the load is then a miss.
        self._lookup_lock = threading.Lock()
        self._ids = itertools.count(1)
        self._batches: dict[int, _Batch] = {}
        self._markers = WorkerMarkers(self._store, self._are_weights_named)
        weights.all_markers.add(self._markers)
        if not namespace:
            _log.warning(
                "LMCache's keys do not identify a model's weights, so what is stored now will not "
                "be served after LMCache or the engine restarts; to keep it, set `namespace` in "
                "`adapter_params` to a name for the weights, such as their revision"
            )

    def event_fd(self) -> int:
        """A descriptor that is readable when `drain_completions` may have something."""
        return self._event.fileno()

    def submit_batch_set(self, keys: Sequence[str], memoryviews: Sequence[memoryview]) -> int:
        def start(batch: _Batch) -> None:
            store_keys = self._object_keys(keys, memoryviews)
            with self._lookup_lock:
                # A key determines its value, so a key that is present needs no second write.
                local_sizes = self._store.part_sizes(store_keys, remote=False)
                stored = zip(local_sizes, memoryviews, strict=True)
                batch.results = [sizes == [view.nbytes] for sizes, view in stored]
                if call := hooks.current_call.get():
                    # Ask after making the keys, so that no old object gets a key of after a reset.
                    batch.note_hits(range(len(keys)), map(weights.is_stale, call.keys))
                _start_transfer(batch, self._store.submit_put, store_keys, memoryviews)

        return self._submit(start, len(keys))

    def submit_batch_get(self, keys: Sequence[str], memoryviews: Sequence[memoryview]) -> int:
        def start(batch: _Batch) -> None:
            store_keys = self._object_keys(keys, memoryviews)
            _start_transfer(batch, self._store.submit_get, store_keys, memoryviews)

        return self._submit(start, len(keys))

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        def start(batch: _Batch) -> None:
            indices, store_keys = self._possible_keys(keys)
            with self._lookup_lock:
                batch.note_hits(indices, self._store.contains(store_keys, remote=False))
            missing = [at for at, index in enumerate(indices) if not batch.results[index]]
            if self._has_remote and missing:
                batch.submitted, batch.is_prefetch = [indices[at] for at in missing], True
                batch.pending = self._store.submit_prefetch([store_keys[at] for at in missing])

        return self._submit(start, len(keys))

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        def start(batch: _Batch) -> None:
            indices, store_keys = self._possible_keys(keys)
            batch.note_hits(indices, self._store.delete(store_keys))

        return self._submit(start, len(keys))

    def drain_completions(self) -> list[_Completion]:
        """The batches that have ended since the last call. A miss is no failure."""
        with self._lock:
            self._event.take()
            return [_completion(id, self._batches.pop(id)) for id in self._unpin_ended()]

    def close(self) -> None:
        """Waits for every batch, and flushes."""
        weights.all_markers.discard(self._markers)
        try:
            self._store.close()
        finally:
            with self._lock:
                self._unpin_ended()

    def _submit(self, start: Callable[[_Batch], None], key_count: int) -> int:
        batch = _Batch([False] * key_count)
        try:
            start(batch)
        except Error as error:
            # LMCache never shows a completion's message, so log it.
            _log.warning("refused a batch of LMCache's: %s", error)
            batch.results = [error] * key_count
        finally:
            if batch.pending is None:
                batch.unpin_all()
        with self._lock:
            id = next(self._ids)
            self._batches[id] = batch
            if batch.pending is None:
                os.eventfd_write(self._event.fileno(), 1)
            else:
                batch.pending.notify(self._event)
        return id

    def _unpin_ended(self) -> list[int]:
        """Unpins the objects of the batches that have ended, and returns those batches' ids."""
        ended = [id for id, one in self._batches.items() if not one.pending or one.pending.done()]
        for id in ended:
            self._batches[id].unpin_all()
        return ended

    def _object_keys(self, keys: Sequence[str], memoryviews: Sequence[memoryview]) -> list[str]:
        """The store's key for each object of a put or a get."""
        if len(keys) != len(memoryviews):
            raise InvalidArgumentError(
                f"there are {len(keys)} keys and {len(memoryviews)} buffers; give one for each key"
            )
        call = hooks.current_call.get()
        layouts = [_PLAIN_BYTES] * len(keys)
        if call:
            layouts = [_layout(one.get_shapes(), one.get_dtypes()) for one in call.objects]
            with self._lock:
                self._known_layouts |= set(layouts)
        return [self._store_key(key, layout) for key, layout in zip(keys, layouts, strict=True)]

    def _possible_keys(self, keys: Sequence[str]) -> tuple[list[int], list[str]]:
        """The store's keys that these objects may have, after the index of the object of each."""
        indices, store_keys = [], []
        for index, layouts in enumerate(self._possible_layouts(len(keys))):
            for layout in layouts:
                indices.append(index)
                store_keys.append(self._store_key(keys[index], layout))
        return indices, store_keys

    def _possible_layouts(self, key_count: int) -> list[Collection[str]]:
        """A lookup usually names its layouts. If not, any that this connector has moved may do."""
        call, known = hooks.current_call.get(), self._known_layouts
        if hooks.is_serialized.get():
            return [{_PLAIN_BYTES}] * key_count
        if not call:
            return [known] * key_count
        named = {group: {_layout(one.shapes, one.dtypes)} for group, one in call.layouts.items()}
        return [named.get(key.object_group_id, known) for key in call.keys]

    def _store_key(self, key: str, layout: str) -> str:
        """LMCache's key, plus a digest of the layout and of the latest attach and reset."""
        model_name, history = key.partition("@")[0], weights.history
        attachment = "" if self._are_weights_named else history.attachment_ids.get(model_name, "")
        return key + _key_suffix(layout, attachment, history.reset_id)


def _layout(shapes: Sequence[Sequence[int]], dtypes: Sequence[object]) -> str:
    """The dtypes and shapes of an object. Shapes tell tensor- from pipeline-parallel shards."""
    tensors = [(str(dtype), list(shape)) for dtype, shape in zip(dtypes, shapes, strict=True)]
    if all(dtype == "torch.uint8" and len(shape) == 1 for dtype, shape in tensors):
        return _PLAIN_BYTES
    return repr(tensors)


@functools.lru_cache
def _key_suffix(*qualifiers: str) -> str:
    if not any(qualifiers):
        return ""
    # A key ends with a salt that the client chooses. No salt has a NUL, so none can forge this.
    return "\0" + hashlib.sha256(repr(qualifiers).encode()).hexdigest()[:32]


def _start_transfer(
    batch: _Batch,
    submit: Callable[[list[str], list[memoryview]], Pending],
    keys: list[str],
    memoryviews: Sequence[memoryview],
) -> None:
    """Submits the keys that have not succeeded already, and pins LMCache's objects for them."""
    call = hooks.current_call.get()
    for index in range(len(keys)):
        if batch.results[index]:
            continue
        if call:
            if not hooks.pin(call.objects[index]):
                batch.results[index] = TimeoutError(
                    "LMCache freed an object before submitting it; raise its L1 locks' TTLs"
                )
                continue
            batch.pinned.append(call.objects[index])
        batch.submitted.append(index)
    if indices := batch.submitted:
        batch.pending = submit([keys[i] for i in indices], [memoryviews[i] for i in indices])


def _completion(id: int, batch: _Batch) -> _Completion:
    if batch.pending and batch.is_prefetch:
        # A failed copy is a miss. As a failure, it would make LMCache ignore the batch's hits too.
        batch.note_hits(batch.submitted, batch.pending.results())
    elif batch.pending:
        for index, result in zip(batch.submitted, batch.pending.results(), strict=True):
            batch.results[index] = result
    errors = [str(result) for result in batch.results if isinstance(result, Error)]
    return id, not errors, "".join(errors[:1]), [result is True for result in batch.results]
