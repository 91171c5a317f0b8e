"""The connector's hooks in the engine core, for all that vLLM's connector interface does not tell."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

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
        self.is_going_to_sleep = False
        self._ours = [
            connector.attach(self, functools.partial(self._call_workers, _on_worker, position))
            for position, connector in enumerate(ours)
        ]
        _wrap(core.model_executor, "collective_rpc", self._call)
        _wrap(core.scheduler, "schedule", self._schedule)
        _wrap(core.scheduler, "update_from_output", self._end_step)
        _wrap(core.scheduler, "reset_prefix_cache", self._reset)
        _wrap(core, "sleep", self._sleep)
        _wrap(core, "release_kv_cache_memory", self._sleep)

    def admit(self, request: Any) -> Origin | None:
        origin = self.identity.admit(request)
        if self._others and self._changes_reset != self.identity.changes:
            # vLLM takes no connector's hit for a request with a limit, whatever that is.
            request.prefix_cache_hit_limit = request.get_max_cache_hit_length()
        return origin

    def request(self, request_id: str) -> Any:
        return self._scheduler.requests[request_id]

    def count_requests(self) -> int:
        return sum(self._scheduler.get_request_counts())

    def _call_workers(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        return list(self._rpc(function, args=arguments))

    def _choose_failure_policy(self, ours: list[TuttiConnector]) -> None:
        config = self._scheduler.vllm_config.kv_transfer_config
        if not any(connector.settings.is_layerwise for connector in ours):
            config.kv_load_failure_policy = "recompute"
            self._scheduler.recompute_kv_load_failures = True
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
        return inner(*arguments, **options)

    def _refresh(self) -> None:
        if not self._executor.is_sleeping:
            self.identity.refresh()

    def _end_step(self, inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        outputs = inner(*arguments, **options)
        for scheduler in self._ours:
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
            scheduler.end_saves(finish=self.is_going_to_sleep or not reset_connector)
        return inner(reset_running_requests, reset_connector)

    def _sleep(self, inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Sleep resets the connector, perhaps later, though the user asked for no such thing."""
        self.is_going_to_sleep, result = True, None
        try:
            result = inner(*arguments, **options)
        finally:
            if isinstance(result, Future):
                result.add_done_callback(lambda _: setattr(self, "is_going_to_sleep", False))
            else:
                self.is_going_to_sleep = False
        return result
