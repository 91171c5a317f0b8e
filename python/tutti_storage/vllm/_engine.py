"""The connector's hooks in the engine core, for all that vLLM's connector interface does not tell."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.request import RequestStatus

from ._connector import TuttiConnector
from ._identity import Identity, Origin
from ._log import logger
from ._support import ASYNC_INSTEAD, refuse

# Any other call on the workers, such as a worker extension's, may have changed the weights.
_KEEP_EVERYTHING = frozenset(
    [
        "execute_model",
        "sample_tokens",
        "take_draft_token_ids",
        "synchronize_device",
        "check_health",
        "list_loras",
        "get_kv_connector_handshake_metadata",
        "get_supported_tasks",
        "has_incomplete_weight_update",
        "profile",
        "reset_encoder_cache",
        "reset_mm_cache",
        "set_kv_cache_reclaimable",
        "compute_weight_checksums",
    ]
)
# Dummy batches unload the adapters.
_KEEP_WEIGHTS = frozenset(
    ["add_lora", "remove_lora", "pin_lora", "execute_dummy_batch", "probe_forward"]
)
_MOVE_WEIGHTS = frozenset(["sleep", "wake_up", "discard"])


def attach(core: Any) -> None:
    connectors = list(_leaves(core.scheduler.get_kv_connector()))
    ours = [one for one in connectors if isinstance(one, TuttiConnector)]
    if ours and not ours[0].is_attached:
        Engine(core, ours, [one for one in connectors if one not in ours])


def _leaves(connector: Any) -> Iterator[Any]:
    if not hasattr(connector, "sub_connectors"):
        yield connector
    for child in getattr(connector, "sub_connectors", ()):
        yield from _leaves(child)


def _on_worker(_: Any, position: int, method: str, *arguments: object) -> object:
    ours = [one for one in _leaves(get_kv_transfer_group()) if isinstance(one, TuttiConnector)]
    return getattr(ours[position].worker, method)(*arguments)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    inner = getattr(owner, name)
    setattr(owner, name, functools.wraps(inner)(functools.partial(wrapper, inner)))


class Engine:
    def __init__(self, core: Any, ours: list[TuttiConnector], others: list[Any]) -> None:
        self._scheduler, self._executor = core.scheduler, core.model_executor
        self._others, self._rpc = others, core.model_executor.collective_rpc
        self._choose_failure_policy(ours)
        self.identity = Identity(core.scheduler, self._call_workers)
        self.identity.refresh()
        # Whether the other connectors may hold KV of earlier weights is told by this falling behind.
        self._changes_reset = self.identity.changes
        self._encoder_reset = self.identity.changes
        # How many pauses and sleeps are under way.
        self.pauses = 0
        self._ours = [
            connector.attach(self, functools.partial(self._call_workers, _on_worker, position))
            for position, connector in enumerate(ours)
        ]
        _wrap(core.model_executor, "collective_rpc", self._call)
        _wrap(core.scheduler, "schedule", self._schedule)
        _wrap(core.scheduler, "update_from_output", self._end_step)
        _wrap(core.scheduler, "reset_prefix_cache", self._reset)
        for name in ("sleep", "release_kv_cache_memory", "pause_scheduler"):
            _wrap(core, name, self._pause)

    def admit(self, request: Any) -> Origin | None:
        origin = self.identity.admit(request)
        if self._others and self._changes_reset != self.identity.changes:
            # vLLM takes no connector's hit for a request with a limit, whatever that is.
            request.prefix_cache_hit_limit = request.get_max_cache_hit_length()
        return origin

    def has_stale_encoder_outputs(self) -> bool:
        """Whether vLLM's cache of images' embeddings may have some of earlier weights."""
        return self._encoder_reset != self.identity.changes

    def request(self, request_id: str) -> Any:
        return self._scheduler.requests[request_id]

    def count_requests(self) -> int:
        return sum(self._scheduler.get_request_counts())

    def _call_workers(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        return list(self._rpc(function, args=arguments))

    def _choose_failure_policy(self, ours: list[TuttiConnector]) -> None:
        config = self._scheduler.vllm_config.kv_transfer_config
        self._recomputes_synchronous_loads = self._scheduler.recompute_kv_load_failures
        if not any(connector.settings.is_layerwise for connector in ours):
            config.kv_load_failure_policy = "recompute"
            logger.info("kv_load_failure_policy is `recompute`, so a failed load fails no request")
        elif config.kv_load_failure_policy != "fail":
            what = (
                "layer-wise loads with the policy `recompute`, under which vLLM emits wrong tokens"
            )
            raise refuse(what, "leave out kv_load_failure_policy")
        elif self._others or ours[1:]:
            what = "layer-wise loads beside another connector, which would keep a failed step's KV"
            raise refuse(what, ASYNC_INSTEAD)

    def _call(self, inner: Callable[..., Any], method: Any, *rest: Any, **options: Any) -> Any:
        name = method if isinstance(method, str) else None
        if name not in _KEEP_EVERYTHING:
            self.identity.doubt_adapters()
            if name not in _KEEP_WEIGHTS:
                self.identity.doubt_weights(was_updated=name not in _MOVE_WEIGHTS)
        return inner(method, *rest, **options)

    def _schedule(self, inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # An update in many calls is fingerprinted once, when the engine is about to use it.
        if self._scheduler.has_unfinished_requests():
            self._refresh()
        identity = self.identity
        if self._changes_reset != identity.changes and not identity.has_mixed_requests():
            self._changes_reset = identity.changes
            for connector in self._others:
                connector.reset_cache()
        # Requests with images wait for this, so those that use the old embeddings soon end.
        encoder = self._scheduler.encoder_cache_manager
        if self.has_stale_encoder_outputs() and not encoder.request_cached_ids:
            self._encoder_reset = identity.changes
            if encoder.cached:
                self._scheduler.reset_encoder_cache()
                self._executor.reset_encoder_cache()
        return inner(*arguments, **options)

    def _refresh(self) -> None:
        if not self._executor.is_sleeping:
            self.identity.refresh()

    def _end_step(self, inner: Callable[..., Any], step: Any, output: Any) -> Any:
        # `recompute` is safe only for asynchronous loads, so others keep the user's policy.
        recomputes = self._recomputes_synchronous_loads or not step.has_sync_kv_loads
        self._scheduler.recompute_kv_load_failures = recomputes
        transfers = output.kv_connector_output
        is_bad = step.has_sync_kv_loads and transfers and bool(transfers.invalid_block_ids)
        outputs = inner(step, output)
        for scheduler in self._ours:
            if is_bad:
                scheduler.drop_bad_step()
            scheduler.end_step()
        return outputs

    def _reset(
        self,
        inner: Callable[..., bool],
        reset_running_requests: bool = False,
        reset_connector: bool = False,
    ) -> bool:
        # A program in the engine's own process can change weights with no call. It then resets.
        self.identity.doubt_weights(was_updated=False)
        self._refresh()
        # vLLM refuses to reset while blocks are held.
        for scheduler in self._ours:
            scheduler.end_saves(finish=bool(self.pauses) or not reset_connector)
            for request in scheduler.abandon_loads() if reset_running_requests else ():
                self._unload(request)
        return inner(reset_running_requests, reset_connector)

    def _unload(self, request: Any) -> None:
        """Leaves it as a load that failed whole would, as vLLM preempts only requests that run."""
        if request.status is RequestStatus.WAITING_FOR_REMOTE_KVS:
            self._scheduler.failed_recving_kv_req_ids.add(request.request_id)
        self._scheduler.kv_cache_manager.free(request)
        request.num_computed_tokens = 0
        self._scheduler._refresh_queued_workload(request)

    def _pause(self, inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A pause resets the connector, perhaps later, though the user asked for no such thing."""

        def end(_: object = None) -> None:
            self.pauses -= 1

        self.pauses, result = self.pauses + 1, None
        try:
            result = inner(*arguments, **options)
        finally:
            result.add_done_callback(end) if isinstance(result, Future) else end()
        return result
