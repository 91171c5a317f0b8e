"""`await` for the handles of I/O in flight. An event loop needs one eventfd for all of them."""

import asyncio
import weakref
from typing import Any, TypeAlias

from ._native import Batch, EventFd, Pending

_Handle: TypeAlias = Pending | Batch


class _Watcher:
    """Wakes one loop's tasks. The loop keeps it alive until the I/O has ended or the loop closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._event = loop, EventFd()
        # A handle stays after its tasks are cancelled, as its I/O holds the eventfd until it ends.
        self._waiters: dict[_Handle, list[asyncio.Future[None]]] = {}
        loop.add_reader(self._event.fileno(), self._wake)

    def watch(self, handle: _Handle) -> asyncio.Future[None]:
        if handle not in self._waiters:
            handle.notify(self._event)
        ended = self._loop.create_future()
        others = [one for one in self._waiters.get(handle, ()) if not one.cancelled()]
        self._waiters[handle] = [*others, ended]
        return ended

    def _wake(self) -> None:
        self._event.take()
        for handle in [handle for handle in self._waiters if handle.done()]:
            for ended in self._waiters.pop(handle):
                if not ended.cancelled():
                    ended.set_result(None)
        if not self._waiters:
            self._loop.remove_reader(self._event.fileno())
            del _watchers[self._loop]


_watchers = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Watcher]()


def _watch(handle: _Handle) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    if (watcher := _watchers.get(loop)) is None:
        watcher = _watchers[loop] = _Watcher(loop)
    return watcher.watch(handle)


async def wait(handle: _Handle) -> Any:
    if not handle.done():
        await _watch(handle)
    return handle.wait()
