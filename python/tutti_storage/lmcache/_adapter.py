"""What LMCache's adapter around a `TuttiConnector` does differently from that around any other."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters.native_connector_l2_adapter import (
    NativeConnectorL2Adapter,
    _object_key_to_string,
)
from lmcache.v1.mp_observability.event import Event, EventType

from .._errors import Error
from . import _hooks as hooks
from ._connector import TuttiConnector
from ._inventory import Inventory, Sizes
from ._monitor import Monitor

_HTTP_SERVER = "lmcache.v1.multiprocess.http_server"
# A delete locks the store's index, so it goes this many objects at a time.
_DELETE_KEYS = 1024
# How long a close waits for a thread that a hung drive may be holding.
_JOIN_SECONDS = 5.0
_log = logging.getLogger("tutti_storage")
_open_adapters: list["TuttiAdapter"] = []


class TuttiAdapter(NativeConnectorL2Adapter):  # type: ignore[misc]
    """Takes its usage and its listeners' events from the store, and not from its own calls.

    Its calls do not show evictions, refused saves, other servers' changes or earlier runs.
    """

    def __init__(self, native_client: TuttiConnector, *arguments: Any, **options: Any) -> None:
        super().__init__(native_client, *arguments, **options)
        self._monitor = Monitor(native_client._store, native_client._labels)
        self._inventory = Inventory(
            native_client._store,
            on_stored=functools.partial(_report, super()._notify_keys_stored),
            on_deleted=functools.partial(_report, super()._notify_keys_deleted),
        )
        _open_adapters.append(self)

    def submit_store_task(self, keys: list[Any], objects: list[Any]) -> Any:
        with hooks.setting(hooks.current_call, hooks.CallArguments(keys, objects)):
            return super().submit_store_task(keys, objects)

    def submit_load_task(self, keys: list[Any], objects: list[Any]) -> Any:
        with hooks.setting(hooks.current_call, hooks.CallArguments(keys, objects)):
            return super().submit_load_task(keys, objects)

    def submit_lookup_and_lock_task(
        self, keys: list[Any], group_layout_descs: Mapping[int, Any]
    ) -> Any:
        arguments = hooks.CallArguments(keys, layouts=group_layout_descs or {})
        with hooks.setting(hooks.current_call, arguments):
            return super().submit_lookup_and_lock_task(keys, group_layout_descs)

    def delete(self, keys: list[Any]) -> None:
        """Deletes every copy of each object, and returns once the usage shows that.

        A copy that stayed would keep the usage up, and LMCache would evict other objects for it.
        LMCache's own method is not used, as it holds the lock that lookups need.
        """
        self._inventory.catch_up()
        for start in range(0, len(keys), _DELETE_KEYS):
            names = [_object_key_to_string(key) for key in keys[start : start + _DELETE_KEYS]]
            copies = {copy for name in names for copy in self._inventory.store_keys(name)}
            copies.update(self._client._possible_keys(names)[1])
            try:
                self._client._store.delete(list(copies))
            except Error as error:
                # An exception would end LMCache's eviction thread.
                _log.warning("cannot delete LMCache's objects: %s", error)
                return
        self._inventory.catch_up()

    def register_listener(self, listener: Any) -> None:
        """The listener first hears of the objects that are already stored."""
        register = functools.partial(super().register_listener, listener)
        self._inventory.replay(functools.partial(_report, listener.on_l2_keys_stored), register)

    def report_status(self) -> dict[str, Any]:
        status: dict[str, Any] = super().report_status()
        sample = self._monitor.latest()
        return status | {
            "is_healthy": status["is_healthy"] and not sample.problems,
            "problems": list(sample.problems.values()),
            "stored_object_count": len(self._inventory),
            "current_size_bytes": self.get_usage().total_bytes_used,
            "max_capacity_bytes": sample.capacity_bytes(),
            "is_listing_complete": self._inventory.is_complete,
        }

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            _open_adapters.remove(self)
        self._monitor.stop()
        self._inventory.stop()
        try:
            super().close()
        finally:
            self._monitor.thread.join(_JOIN_SECONDS)
            self._inventory.thread.join(_JOIN_SECONDS)

    def _notify_keys_stored(self, keys: list[Any], sizes: list[int]) -> None:
        """LMCache's completion thread has just noted these sizes, and would keep them for ever."""
        for key in keys:
            self._key_sizes.pop(key, None)

    def _publish_stored(self, keys: list[Any], sizes: list[int]) -> None:
        """Publishes objects on LMCache's event bus, and leaves the usage as it is."""
        identity = {"backend": self._backend_name, "shared": self._shared}
        metadata = {"keys": keys, "sizes": sizes, **identity}
        self._event_bus.publish(Event(event_type=EventType.L2_KEYS_STORED, metadata=metadata))


@functools.cache
def install() -> None:
    """Has LMCache make a `TuttiAdapter` for each `TuttiConnector`."""

    def new(cls: type, native_client: object = None, *_arguments: Any, **_options: Any) -> Any:
        return object.__new__(TuttiAdapter if isinstance(native_client, TuttiConnector) else cls)

    NativeConnectorL2Adapter.__new__ = staticmethod(new)
    hooks.wrap("distributed.storage_manager.StorageManager.publish_capacity", _join_coordinator)
    for module in sys.modules.get(_HTTP_SERVER), sys.modules["__main__"]:
        if module and module.__spec__ and module.__spec__.name == _HTTP_SERVER:
            _extend_healthcheck(module.app)


def _join_coordinator(publish_capacity: Callable[[], None]) -> None:
    """LMCache has registered with a coordinator, which has missed the events so far."""
    publish_capacity()
    for adapter in _open_adapters.copy():
        adapter._inventory.replay(functools.partial(_report, adapter._publish_stored))


def _extend_healthcheck(app: Any) -> None:
    """LMCache's `/healthcheck` asks no adapter.

    Its HTTP status stays as it is. It is a liveness probe, and a restart would mend no drive.
    """
    from lmcache.v1.multiprocess.http_apis.info_api import healthcheck
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def endpoint(request: Any) -> Any:
        answer = await healthcheck(request)
        if not isinstance(answer, dict):
            return answer
        if any(adapter._monitor.latest().problems for adapter in _open_adapters.copy()):
            answer |= {"status": "degraded", "reason": "Tutti's store has a problem; see /status"}
        return JSONResponse(answer)

    app.router.routes.insert(0, Route("/healthcheck", endpoint))


def _report(notify: Callable[[list[Any], list[int]], None], sizes: Sizes) -> None:
    keys, known_sizes = [], []
    # LMCache's policies evict the last key of a list first, so the oldest goes last.
    for name, size in reversed(sizes.items()):
        if (key := _parse_key(name)) is not None:
            keys.append(key)
            known_sizes.append(size)
    if keys:
        notify(keys, known_sizes)


def _parse_key(name: bytes) -> Any:
    """The `ObjectKey` that has this name, or None if another program has put the key there."""
    try:
        model, rank, group, chunk_hash, *salt = name.decode().split("@")
        return ObjectKey(
            chunk_hash=bytes.fromhex(chunk_hash),
            model_name=model,
            kv_rank=int(rank, 16),
            object_group_id=int(group, 16),
            cache_salt="@".join(salt),
        )
    except ValueError:
        return None
