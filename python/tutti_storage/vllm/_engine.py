"""Wraps the engine core's methods, to see what vLLM's connector interface does not show.

That is every RPC that may change the weights, the start and end of each step, and each preemption,
reset and pause. `_identity` decides what a change means for the KV.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.request import RequestStatus

from ._connector import TuttiConnector
from ._identity import Identity, Origin
from ._log import logger
from ._support import ASYNC_INSTEAD, unsupported

# The RPCs that change neither weights nor adapters. Any other, such as a worker extension's, is
# taken to change both.
_READ_ONLY_RPCS = {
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
    "supports_draft_weight_updates",
    "execute_dummy_batch",
    "probe_forward",
}
# These change only which adapters are loaded.
_ADAPTER_RPCS = {"add_lora", "remove_lora", "pin_lora"}
# These can lose or restore the weights, but are not updates.
_SLEEP_RPCS = {"sleep", "wake_up", "discard"}


def attach(core: Any) -> None:
    connectors = list(_leaf_connectors(core.scheduler.get_kv_connector()))
    ours = [connector for connector in connectors if isinstance(connector, TuttiConnector)]
    if ours and not ours[0].is_attached:
        EngineHooks(core, ours, [connector for connector in connectors if connector not in ours])


def _leaf_connectors(connector: Any) -> Iterator[Any]:
    if not hasattr(connector, "sub_connectors"):
        yield connector
    for child in getattr(connector, "sub_connectors", ()):
        yield from _leaf_connectors(child)


def _holds_only_own_kv(connector: Any) -> bool:
    """Whether it is one of vLLM's private tiers, which start empty and which a reset empties."""
    name = type(connector).__name__
    settings = connector._kv_transfer_config.kv_connector_extra_config
    if name == "OffloadingConnector":
        return bool(settings.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec")
    return name == "SimpleCPUOffloadConnector"


def _on_worker(_: Any, position: int, method: str, *arguments: object) -> object:
    """Runs in a worker, and calls a method of the `Worker` of the connector at `position`."""
    connectors = _leaf_connectors(get_kv_transfer_group())
    ours = [connector for connector in connectors if isinstance(connector, TuttiConnector)]
    return getattr(ours[position].worker, method)(*arguments)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    inner = getattr(owner, name)
    setattr(owner, name, functools.wraps(inner)(functools.partial(wrapper, inner)))


class EngineHooks:
    def __init__(self, core: Any, ours: list[TuttiConnector], others: list[Any]) -> None:
        self._scheduler, self._executor = core.scheduler, core.model_executor
        self._others, self._rpc = others, core.model_executor.collective_rpc
        self._choose_failure_policy(ours)
        self.identity = Identity(core.scheduler, self._call_workers)
        self.identity.refresh()
        # The generations at which the other connectors and the encoder cache were last emptied.
        # While one is behind `identity.generation`, that cache may hold data of earlier weights.
        self._others_generation = self.identity.generation
        self._encoder_generation = self.identity.generation
        # How many pauses and sleeps are under way.
        self.pauses = 0
        # Whether another connector has loaded KV whose weights are unknown. Any later block may
        # derive from it, through a hit in the GPU's cache or in RAM.
        self.has_foreign_kv = False
        self._tutti_schedulers = [
            connector.attach(self, functools.partial(self._call_workers, _on_worker, position))
            for position, connector in enumerate(ours)
        ]
        _wrap(core.model_executor, "collective_rpc", self._on_rpc)
        _wrap(core.scheduler, "schedule", self._schedule)
        _wrap(core.scheduler, "update_from_output", self._end_step)
        _wrap(core.scheduler, "_preempt_request", self._preempt)
        _wrap(core.scheduler, "reset_prefix_cache", self._reset)
        for name in ("sleep", "release_kv_cache_memory", "pause_scheduler"):
            _wrap(core, name, self._pause)
        if any(connector.settings.saves for connector in ours):
            for connector in itertools.filterfalse(_holds_only_own_kv, others):
                note = functools.partial(self._note_foreign_load, type(connector).__name__)
                _wrap(connector, "update_state_after_alloc", note)

    def admit(self, request: Any) -> Origin | None:
        # After a failed or abandoned load, vLLM keeps blocks reserved for the request, and counts
        # them against its next load. A request that needs over half the cache would wait for ever.
        self._scheduler._unreserve_parked(request)
        origin = self.identity.admit(request)
        if self._others and self._others_generation != self.identity.generation:
            # Block the others' stale hits: vLLM ignores connectors for a request with any limit.
            request.prefix_cache_hit_limit = request.get_max_cache_hit_length()
        return origin

    def has_stale_encoder_outputs(self) -> bool:
        """Whether vLLM's cache of image embeddings may hold some from earlier weights."""
        return self._encoder_generation != self.identity.generation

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
            raise unsupported(what, "leave out kv_load_failure_policy")
        elif self._others or ours[1:]:
            what = "layer-wise loads beside another connector, which would keep a failed step's KV"
            raise unsupported(what, ASYNC_INSTEAD)

    def _on_rpc(self, inner: Callable[..., Any], method: Any, *rest: Any, **options: Any) -> Any:
        name = method if isinstance(method, str) else None
        if name not in _READ_ONLY_RPCS:
            self.identity.suspect_adapters()
            if name not in _ADAPTER_RPCS:
                self.identity.suspect_weights(was_updated=name not in _SLEEP_RPCS)
        return inner(method, *rest, **options)

    def _note_foreign_load(
        self, name: str, inner: Callable[..., None], request: Any, blocks: Any, tokens: int
    ) -> None:
        if tokens and not self.has_foreign_kv:
            self.has_foreign_kv = True
            logger.warning(
                "%s has loaded KV that may come from other weights, so this server saves no more "
                "blocks, and only loads; save on the servers that compute the prompts",
                name,
            )
        inner(request, blocks, tokens)

    def _schedule(self, inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Fingerprint only when there is work, so that an update made in many calls costs one pass.
        if self._scheduler.has_unfinished_requests():
            self._refresh()
        identity = self.identity
        if self._others_generation != identity.generation and not identity.has_mixed_requests():
            self._others_generation = identity.generation
            for connector in self._others:
                connector.reset_cache()
        # New requests with images wait for this reset, so the old embeddings soon fall out of use.
        encoder = self._scheduler.encoder_cache_manager
        if self.has_stale_encoder_outputs() and not encoder.request_cached_ids:
            self._encoder_generation = identity.generation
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
        has_failed = step.has_sync_kv_loads and transfers and bool(transfers.invalid_block_ids)
        outputs = inner(step, output)
        for scheduler in self._tutti_schedulers:
            if has_failed:
                scheduler.discard_step_kv()
            scheduler.end_step()
        return outputs

    def _preempt(
        self, inner: Callable[..., None], request: Any, *rest: Any, **options: Any
    ) -> None:
        """Evicts blocks that the request will not compute, as a hit on them would be saved.

        vLLM caches a step's blocks when it schedules them. Under the priority policy it can then
        take the request out of that step, and leaves those blocks in its cache.
        """
        manager, computed = self._scheduler.kv_cache_manager, request.num_computed_tokens
        blocks = itertools.chain(*manager.get_blocks(request.request_id).blocks)
        manager.evict_blocks(
            {block.block_id for block in blocks if (block.block_hash_num_tokens or 0) > computed}
        )
        inner(request, *rest, **options)

    def _reset(
        self,
        inner: Callable[..., bool],
        reset_running_requests: bool = False,
        reset_connector: bool = False,
    ) -> bool:
        # Code in this process can change weights with no RPC, and must then reset the cache.
        self.identity.suspect_weights(was_updated=False)
        self._refresh()
        # vLLM refuses to reset while a save or a load holds blocks.
        for scheduler in self._tutti_schedulers:
            scheduler.end_saves(finish=bool(self.pauses) or not reset_connector)
            for request in scheduler.abandon_loads() if reset_running_requests else ():
                self._undo_load(request)
        return inner(reset_running_requests, reset_connector)

    def _undo_load(self, request: Any) -> None:
        """Resets a request as a failed load would, since vLLM preempts only running requests."""
        if request.status is RequestStatus.WAITING_FOR_REMOTE_KVS:
            self._scheduler.failed_recving_kv_req_ids.add(request.request_id)
        self._scheduler.kv_cache_manager.free(request)
        request.num_computed_tokens = 0
        self._scheduler._refresh_queued_workload(request)

    def _pause(self, inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Counts pauses, so that the reset which vLLM makes during one does not empty the store."""

        def end(_: object = None) -> None:
            self.pauses -= 1

        self.pauses, result = self.pauses + 1, None
        try:
            result = inner(*arguments, **options)
        finally:
            result.add_done_callback(end) if isinstance(result, Future) else end()
        return result
