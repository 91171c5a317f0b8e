"""Wrappers around LMCache's methods, for what it does not tell a native connector.

LMCache gives such a connector only key strings and bare addresses. That is unsafe in two ways:

- Its lock on an object expires, and it then reuses the memory even if I/O is under way. So the
  connector pins each object for its I/O, and LMCache's free is deferred until the last unpin.
- Its keys omit dtypes and shapes. So `_adapter` passes on the arguments that have them.

The wrappers stay for the life of the process, and change no call to LMCache's other adapters.
"""

import contextlib
import functools
import importlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._errors import UnsupportedError

# Earlier releases give an expired write's memory to another writer without freeing it.
_VERSIONS = re.compile(r"0\.5\.([6-9]|\d\d)")
_T = TypeVar("_T")


@dataclass(frozen=True)
class CallArguments:
    """The arguments of the LMCache call that is submitting a batch."""

    keys: Sequence[Any]
    """An `ObjectKey` for each key of the batch."""
    objects: Sequence[Any] = ()
    """In a store or a load, a `MemoryObj` for each key."""
    layouts: Mapping[int, Any] = field(default_factory=dict)
    """In a lookup, the `MemoryLayoutDesc` of each object group that the caller knows."""


@dataclass
class _Pin:
    count: int = 0
    deferred_free: Callable[[], object] | None = None


current_call: ContextVar[CallArguments | None] = ContextVar("current_call", default=None)
# Whether the current lookup is for objects that a `serde` has turned into plain bytes.
is_serialized = ContextVar("is_serialized", default=False)

# Guards `_pins` and every free, so that no object is freed between its check and its pin.
_pins_lock = threading.Lock()
# By each object's `id`, which stays unique as whoever pinned the object keeps it alive.
_pins: dict[int, _Pin] = {}


def pin(memory_object: Any) -> bool:
    """Keeps an object's memory from reuse until `unpin`. Returns False if it is already freed."""
    with _pins_lock:
        if not memory_object.is_valid():
            return False
        _pins.setdefault(id(memory_object), _Pin()).count += 1
        return True


def unpin(memory_object: Any) -> None:
    """Undoes one `pin`. The last one frees the memory, if LMCache asked for that meanwhile."""
    with _pins_lock:
        entry = _pins[id(memory_object)]
        entry.count -= 1
        if entry.count == 0:
            del _pins[id(memory_object)]
            if entry.deferred_free:
                entry.deferred_free()


@functools.cache
def install() -> None:
    """Wraps LMCache's methods, or refuses a version that may free its memory in other ways."""
    version = importlib.import_module("lmcache").__version__
    if not _VERSIONS.match(version):
        raise UnsupportedError(
            f"Tutti's adapter needs LMCache 0.5.6 or a later 0.5, and this is {version}; "
            "run `pip install 'lmcache>=0.5.6,<0.6'`"
        )
    serde = "distributed.l2_adapters.serde_wrapper.SerdeL2AdapterWrapper"
    wrap(f"{serde}.submit_lookup_and_lock_task", _look_up_serialized)
    wrap("distributed.memory_manager.L1MemoryManager.free", _free)


def wrap(path: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method with `wrapper`, whose first argument is the original, bound."""
    module, class_name, name = path.rsplit(".", 2)
    owner = getattr(importlib.import_module(f"lmcache.v1.{module}"), class_name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return wrapper(functools.partial(original, self), *arguments, **options)

    setattr(owner, name, method)


@contextlib.contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _look_up_serialized(submit: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with setting(is_serialized, True):
        return submit(*arguments, **options)


def _free(free: Callable[..., Any], mem_objs: list[Any]) -> Any:
    with _pins_lock:
        for item in mem_objs:
            if entry := _pins.get(id(item)):
                entry.deferred_free = functools.partial(free, [item])
        return free([item for item in mem_objs if id(item) not in _pins])
