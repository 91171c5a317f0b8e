"""Follows the events after which an engine may have other weights, as LMCache's keys omit those.

An engine's attach and its reset each get a random id, which the connector adds to its keys. A reset
also hides what LMCache's clear leaves in L1, and `_markers` makes it outlast this process.
"""

import contextlib
import functools
import logging
import uuid
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ._hooks import setting, wrap
from ._markers import WorkerMarkers


@dataclass
class History:
    """What has happened in this process."""

    # The id of the latest reset, or empty if there has been none.
    reset_id: str = ""
    # By model name, the id of the latest time that an engine attached.
    attachment_ids: dict[str, str] = field(default_factory=dict)
    attached_workers: set[int] = field(default_factory=set)
    # Those that have sent a heartbeat before attaching, as only an earlier process's workers do.
    returning_workers: set[int] = field(default_factory=set)
    # The L1 managers that have had a reset.
    reset_l1s: set[Any] = field(default_factory=set)


history = History()
# Those of each open connector.
all_markers: set[WorkerMarkers] = set()
_is_clearing_l1_only = ContextVar("is_clearing_l1_only", default=False)
_log = logging.getLogger("tutti_storage")


@functools.cache
def install() -> None:
    modules = "multiprocess.modules"
    gpu = f"{modules}.lmcache_driven_transfer.LMCacheDrivenTransferModule"
    cpu = f"{modules}.engine_driven_transfer.EngineDrivenTransferModule"
    wrap(f"{gpu}.register_kv_cache", _attach_worker)
    wrap(f"{cpu}.register_kv_cache_engine_driven_context", _attach_worker_by_payload)
    wrap(f"{modules}.management.ManagementModule.ping", _ping)
    wrap(f"{modules}.management.ManagementModule.clear", _clear)
    wrap("multiprocess.engine_context.LayoutDescRegistry.register", _attach_engine)
    wrap("multiprocess.server.MPCacheServer.clear", _clear_over_http)


def is_stale(key: Any) -> bool:
    """Whether L1's object for this `ObjectKey` dates from before a reset."""
    return any(hasattr(l1._objects.get(key), "is_stale") for l1 in history.reset_l1s.copy())


def _attach_engine(register: Callable[..., Any], model_name: str, *rest: Any, **more: Any) -> Any:
    history.attachment_ids[model_name] = uuid.uuid4().hex
    return register(model_name, *rest, **more)


def _attach_worker(
    register: functools.partial[Any], instance_id: int, *rest: Any, **more: Any
) -> Any:
    _note_worker(register.args[0], instance_id)
    return register(instance_id, *rest, **more)


def _attach_worker_by_payload(register: functools.partial[Any], payload: Any) -> Any:
    _note_worker(register.args[0], payload.instance_id)
    return register(payload)


def _note_worker(module: Any, worker_id: int) -> None:
    if worker_id in history.attached_workers:
        return
    is_returning = worker_id in history.returning_workers
    if any(markers.may_have_reset(worker_id, is_returning) for markers in all_markers.copy()):
        _log.warning(
            "an engine has attached again, and may have updated its weights, so what is stored is "
            "not served; to serve it, restart that engine and then LMCache"
        )
        for markers in all_markers.copy():
            markers.renew(worker_id)
        _reset(module)
    else:
        for markers in all_markers.copy():
            markers.add(worker_id)
        if history.reset_id:
            # This worker lacks the updates under which objects have been saved since the reset.
            _reset(module)
    history.attached_workers.add(worker_id)


def _ping(ping: Callable[..., Any], instance_id: int | None) -> Any:
    if instance_id is not None and instance_id not in history.attached_workers:
        history.returning_workers.add(instance_id)
    elif instance_id is not None:
        for markers in all_markers.copy():
            markers.renew(instance_id)
    return ping(instance_id)


def _clear(clear: functools.partial[Any], *arguments: Any, **options: Any) -> Any:
    try:
        return clear(*arguments, **options)
    finally:
        if not _is_clearing_l1_only.get():
            _reset(clear.args[0])
            for markers in all_markers.copy():
                markers.remove_all()


def _clear_over_http(clear: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`/cache/clear` shares a handler with an engine's reset, but must leave the drives alone."""
    with setting(_is_clearing_l1_only, True):
        return clear(*arguments, **options)


def _reset(module: Any) -> None:
    """Moves to new keys, and hides L1's objects, as a clear spares those that are in use."""
    with contextlib.ExitStack() as locks:
        for l1 in module._ctx.storage_manager._l1_by_tag.values():
            locks.enter_context(l1._lock)
            if l1 not in history.reset_l1s:
                history.reset_l1s.add(l1)
                l1.reserve_read = functools.partial(_reserve_unless_stale, l1, l1.reserve_read)
                l1.unsafe_read = functools.partial(_read_unless_stale, l1, l1.unsafe_read)
            for entry in l1._objects.values():
                # LMCache drops a temporary object when its last reader ends.
                entry.is_stale = entry.is_temporary = True
            for being_written in l1._staging.values():
                for entry in being_written.values():
                    entry.is_stale = True
        history.reset_id = uuid.uuid4().hex


def _read_unless_stale(
    l1: Any, read: Callable[..., Mapping[Any, Any]], keys: list[Any]
) -> dict[Any, Any]:
    """Fails the retrieve of a request whose lookup came before the reset."""
    from lmcache.v1.distributed.error import L1Error

    results = dict(read(keys))
    stale = [key for key in results if hasattr(l1._objects.get(key), "is_stale")]
    return results | dict.fromkeys(stale, (L1Error.KEY_NOT_EXIST, None))


def _reserve_unless_stale(
    l1: Any, reserve: Callable[..., Mapping[Any, Any]], keys: list[Any], read_locks: int = 1
) -> dict[Any, Any]:
    from lmcache.v1.distributed.error import L1Error

    # Test afterwards, as a stale object that was being written can appear at any moment.
    results = dict(reserve(keys, read_locks))
    for key in results:
        entry = l1._objects.get(key)
        if hasattr(entry, "is_stale") and results[key][1] is entry.memory_obj:
            entry.is_temporary = True
            l1.finish_read([key], read_locks)
            results[key] = L1Error.KEY_NOT_EXIST, None
    return results
