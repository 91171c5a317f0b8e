"""Work done once in each process: draining the native `GilQueue`, and flushing at exit."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import threading
import weakref

from . import _native
from ._errors import Error, NotReadyError

# A call drains the queue as it returns, so the drain thread waits this long to let it go first.
_DRAIN_DELAY_SECONDS = 0.05

_stores: weakref.WeakSet[_native.Store] = weakref.WeakSet()
_drain_threads: list[threading.Thread] = []
_exiting = threading.Event()


def flush_at_exit(store: _native.Store) -> None:
    if not _stores and multiprocessing.parent_process():
        # A forked worker runs no `atexit` handlers.
        multiprocessing.util.Finalize(None, _flush, exitpriority=0)
    _stores.add(store)


def start_drain_thread() -> None:
    thread = threading.Thread(target=_drain_until_exit, name="tutti-gil-queue", daemon=True)
    # An exiting interpreter starts no thread. Calls still drain the queue as they return.
    with contextlib.suppress(RuntimeError):
        thread.start()
        _drain_threads.append(thread)


def _drain_until_exit() -> None:
    while _native.wait_for_gil_queue() and not _exiting.wait(_DRAIN_DELAY_SECONDS):
        _native.drain_gil_queue()


def _flush() -> None:
    # Stores stay open, as the handlers that run after this one may use them.
    for store in list(_stores):
        try:
            store._flush_at_exit()
        except NotReadyError:
            pass
        except Error as error:
            logging.getLogger("tutti_storage").warning("cannot flush at exit: %s", error)


@atexit.register
def _exit() -> None:
    try:
        _flush()
    finally:
        _exiting.set()
        _native.close_gil_queue()
        for thread in _drain_threads:
            thread.join()


def _after_fork() -> None:
    global _exiting
    _exiting = threading.Event()
    _stores.clear()
    _drain_threads.clear()


os.register_at_fork(after_in_child=_after_fork)
