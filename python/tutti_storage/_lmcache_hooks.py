"""Wrappers around LMCache's methods, for what it does not tell a native connector.

LMCache gives such a connector only key strings and bare addresses. That is unsafe in three ways:

- Its lock on an object expires, and it then reuses the memory whether or not I/O is under way. So
  a task's objects are held, and a held object's memory is freed only once it is released.
- Its keys say nothing of dtypes and shapes, which its objects and its lookups do.
- Its keys say nothing of the weights, which may differ after an engine attaches or resets its cache.

The wrappers stay for the life of the process, and change nothing for LMCache's other adapters.
"""

import functools
import importlib
import re
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ._errors import UnsupportedError

# Earlier releases give an expired write's memory to another writer without freeing it.
_VERSIONS = re.compile(r"0\.5\.([6-9]|\d\d)")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Task:
    """The arguments of the LMCache call that is submitting a batch."""

    keys: Sequence[Any]
    """An `ObjectKey` for each key of the batch."""
    objects: Sequence[Any] = ()
    """In a store or a load, a `MemoryObj` for each key."""
    layouts: Mapping[int, Any] = field(default_factory=dict)
    """In a lookup, the `MemoryLayoutDesc` of each object group that the caller knows."""


@dataclass
class _Hold:
    count: int = 0
    deferred_free: Callable[[], object] | None = None


current_task: ContextVar[Task | None] = ContextVar("current_task", default=None)

# A random id of the latest reset that an engine asked for, or empty if there has been none.
reset_id = ""
# By model name, a random id of the latest time that an engine attached.
attachment_ids: dict[str, str] = {}

_is_clearing_l1_only = ContextVar("is_clearing_l1_only", default=False)
# It covers `_holds` and every free, so an object cannot be freed between its check and its hold.
_holds_lock = threading.Lock()
# By the `id` of an object, which its holder keeps alive.
_holds: dict[int, _Hold] = {}


def hold(memory_object: Any) -> bool:
    """Keeps an object's memory from reuse until `release`. False if it is already freed."""
    with _holds_lock:
        if not memory_object.is_valid():
            return False
        _holds.setdefault(id(memory_object), _Hold()).count += 1
        return True


def release(memory_object: Any) -> None:
    """Ends one `hold`. The last one frees the memory, if LMCache has asked for that meanwhile."""
    with _holds_lock:
        held = _holds[id(memory_object)]
        held.count -= 1
        if held.count == 0:
            del _holds[id(memory_object)]
            if held.deferred_free:
                held.deferred_free()


@functools.cache
def install() -> None:
    """Wraps LMCache's methods, or refuses a version that may free its memory in other ways."""
    version = importlib.import_module("lmcache").__version__
    if not _VERSIONS.match(version):
        raise UnsupportedError(
            f"Tutti's adapter needs LMCache 0.5.6 or a later 0.5, and this is {version}; "
            "run `pip install 'lmcache>=0.5.6,<0.6'`"
        )
    adapter = "distributed.l2_adapters.native_connector_l2_adapter.NativeConnectorL2Adapter"
    _wrap(f"{adapter}.submit_store_task", _submit_transfer)
    _wrap(f"{adapter}.submit_load_task", _submit_transfer)
    _wrap(f"{adapter}.submit_lookup_and_lock_task", _submit_lookup)
    _wrap("distributed.memory_manager.L1MemoryManager.free", _free)
    _wrap("multiprocess.engine_context.LayoutDescRegistry.register", _attach_engine)
    _wrap("multiprocess.modules.management.ManagementModule.clear", _clear)
    _wrap("multiprocess.server.MPCacheServer.clear", _clear_over_http)


def _wrap(path: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method with `wrapper`, whose first argument is the original, bound."""
    module, class_name, name = path.rsplit(".", 2)
    owner = getattr(importlib.import_module(f"lmcache.v1.{module}"), class_name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return wrapper(functools.partial(original, self), *arguments, **options)

    setattr(owner, name, method)


def _call_with(variable: ContextVar[_T], value: _T, call: Callable[[], Any]) -> Any:
    token = variable.set(value)
    try:
        return call()
    finally:
        variable.reset(token)


def _submit_transfer(submit: Callable[..., Any], keys: list[Any], objects: list[Any]) -> Any:
    return _call_with(current_task, Task(keys, objects), lambda: submit(keys, objects))


def _submit_lookup(
    submit: Callable[..., Any], keys: list[Any], group_layout_descs: Mapping[int, Any]
) -> Any:
    task = Task(keys, layouts=group_layout_descs or {})
    return _call_with(current_task, task, lambda: submit(keys, group_layout_descs))


def _free(free: Callable[..., Any], mem_objs: list[Any]) -> Any:
    with _holds_lock:
        for one in mem_objs:
            if held := _holds.get(id(one)):
                held.deferred_free = functools.partial(free, [one])
        return free([one for one in mem_objs if id(one) not in _holds])


def _attach_engine(
    register: Callable[..., Any], model_name: str, *arguments: Any, **options: Any
) -> Any:
    attachment_ids[model_name] = uuid.uuid4().hex
    return register(model_name, *arguments, **options)


def _clear(clear: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    global reset_id
    try:
        return clear(*arguments, **options)
    finally:
        # Until L1 is empty, it may still submit objects that the old weights computed.
        if not _is_clearing_l1_only.get():
            reset_id = uuid.uuid4().hex


def _clear_over_http(clear: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """An operator's `/cache/clear` names L1 alone, and runs the same handler as an engine's reset."""
    return _call_with(_is_clearing_l1_only, True, lambda: clear(*arguments, **options))
