"""Follows a server's weight updates, of which SGLang tells a storage backend nothing.

`namespace` names only the weights that the server started with. Each update or clear starts a
*generation*, whose keys no other server has. SGLang's own cache may still hold KV from the old
weights, which would spread to whatever is computed from it. So until that cache is flushed, there
is no current generation, and nothing is loaded or saved.
"""

import functools
import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_exec, get_serving

from .._errors import UnsupportedError
from . import _identity

_log = logging.getLogger("tutti_storage")
# The methods of SGLang's weight updater that may write weights, even if they then fail.
_UPDATES = [
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "plugin_weight_update",
    "begin_weight_update",
    "end_weight_update",
]


class Generations:
    """Every rank gets the same updates and clears, so they all count the same generations."""

    def __init__(self, server_id: str) -> None:
        self._server_id = server_id
        self._lock = threading.Lock()
        self._number = 0
        self._is_updating = self._has_old_kv = self._has_warned = False
        # Without a forward pass or a load since its last flush, SGLang's cache is empty.
        self._passes_at_flush = 0
        self._has_loaded = False

    def current(self, *, for_load: bool = False) -> str | None:
        """The start of every key, or `None` if the store must not be used now."""
        with self._lock:
            if self._is_updating:
                return None
            if self._has_old_kv:
                if not self._has_warned:
                    _log.warning(
                        "SGLang's cache may hold KV from before the weights were updated, so Tutti "
                        "loads and saves nothing; call /flush_cache"
                    )
                self._has_warned = True
                return None
            self._has_loaded |= for_load
            return f"{self._server_id}.{self._number}" if self._number else ""

    def advance(self) -> None:
        with self._lock:
            self._number += 1

    def begin_update(self, forward_passes: int) -> None:
        with self._lock:
            self._number += 1
            self._is_updating = True
            self._has_old_kv |= self._has_loaded or forward_passes != self._passes_at_flush

    def end_update(self) -> None:
        with self._lock:
            self._is_updating = False

    def note_flush(self, forward_passes: int) -> None:
        with self._lock:
            self._passes_at_flush = forward_passes
            self._has_old_kv = self._has_loaded = self._has_warned = False


@functools.cache
def watch() -> Generations:
    """Wraps the scheduler's methods, which is possible only while it starts."""
    callers = _calling_methods()
    if callers and "__init__" not in callers:
        raise UnsupportedError(
            "TuttiHiCache cannot tell whether this server's weights have been updated, as the "
            "server started without it; restart it with `--hicache-storage-backend dynamic`"
        )
    generations = Generations(_identity.of_server().random_id)

    def wrap_update(owner: Any, name: str, may_change_weights: Callable[[Any, Any], bool]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def update(self: Any, recv_req: Any) -> Any:
            if not may_change_weights(self, recv_req):
                return method(self, recv_req)
            generations.begin_update((self if owner is Scheduler else self.scheduler).forward_ct)
            try:
                return method(self, recv_req)
            finally:
                generations.end_update()

        setattr(owner, name, update)

    for name in _UPDATES:
        wrap_update(SchedulerWeightUpdaterManager, name, lambda *_: True)
    wrap_update(SchedulerWeightUpdaterManager, "check_weights", _resets_weights)
    wrap_update(SchedulerWeightUpdaterManager, "resume_memory_occupation", _has_lost_weights)
    wrap_update(Scheduler, "handle_update_weight_version", _names_other_weights)

    flush_cache = Scheduler.flush_cache

    @functools.wraps(flush_cache)
    def flush_and_note(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        has_flushed = flush_cache(scheduler, *arguments, **options)
        # A decode server's offloads have a queue of their own, which a flush does not empty.
        offloads = getattr(scheduler, "decode_offload_manager", None)
        if has_flushed and not (offloads and offloads.ongoing_backup):
            generations.note_flush(scheduler.forward_ct)
        return has_flushed

    Scheduler.flush_cache = flush_and_note

    # A decode server makes the backend for its offloads after it has bound the original methods.
    starting: Any = callers.get("__init__")
    if hasattr(starting, "_request_dispatcher"):
        starting.flush_wrapper._flush_cache = starting.flush_cache
        starting.weight_updater.flush_cache = starting.flush_cache
        starting.init_request_dispatcher()
    return generations


def _calling_methods() -> dict[str, Any]:
    """The scheduler, under the name of each of its methods on the stack. No backend is given it."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return {
        one.f_code.co_name: owner
        for one in frames
        if isinstance(owner := one.f_locals.get("self"), Scheduler)
    }


def _resets_weights(_updater: Any, request: Any) -> bool:
    return bool(request.action == "reset_tensors")


def _has_lost_weights(updater: Any, _request: Any) -> bool:
    """Weights whose memory was released come back as arbitrary bytes, unless they had a backup."""
    features = get_exec().features
    has_backup = features.enable_weights_cpu_backup or not features.enable_memory_saver
    return GPU_MEMORY_TYPE_WEIGHTS in updater.offload_tags and not has_backup


def _names_other_weights(_scheduler: Any, request: Any) -> bool:
    """A trainer that writes straight into the GPU's memory may announce only the new version."""
    return bool(request.new_version != get_serving().weight_version)
