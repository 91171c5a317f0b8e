"""vLLM's connector interface, which forwards to `_scheduler` or `_worker`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from .._errors import UnsupportedError
from . import _log, _metrics, _settings, _support
from ._messages import Plan, Results
from ._scheduler import Scheduler
from ._worker import Worker

if TYPE_CHECKING:
    from ._engine import EngineHooks


class TuttiConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Keeps KV blocks in a store on the drives, and loads them straight into the GPU's cache."""

    _cache_hit_source = CacheHitSource.DISK

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log.forward_store_records()
        self.settings = _settings.read(vllm_config.kv_transfer_config)
        _support.check(vllm_config, kv_cache_config, self.settings)
        self._scheduler: Scheduler | None = None
        if role is KVConnectorRole.WORKER:
            self.worker = Worker(self.settings, vllm_config, kv_cache_config)

    @property
    def is_attached(self) -> bool:
        return self._scheduler is not None

    def attach(self, engine: "EngineHooks", call_workers: Callable[..., list[Any]]) -> Scheduler:
        self._scheduler = Scheduler(
            self.settings, self._vllm_config, self._kv_cache_manager, engine, call_workers
        )
        return self._scheduler

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            raise UnsupportedError(
                "TuttiConnector cannot see this engine's weights; run it under vLLM's own engine "
                "core, alone or in MultiConnector"
            )
        return self._scheduler

    def shutdown(self) -> None:
        if self.role is KVConnectorRole.WORKER:
            self.worker.close()

    # The connector's capabilities.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return not self.settings.is_layerwise

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return _settings.choice(extra_config, "load") == "layerwise"

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> _metrics.Stats:
        return _metrics.Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> _metrics.Exporter:
        return _metrics.Exporter(*arguments)

    # Called in the engine core, by the scheduler.

    def may_load_async(self, request: Any) -> bool:
        return self.settings.loads and not self.settings.is_layerwise

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self.scheduler.match_prefix(request, num_computed_tokens)
        return tokens, bool(tokens) and not self.settings.is_layerwise

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.plan_load(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self.scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if results := connector_output.kv_connector_worker_meta:
            self.scheduler.apply_results(results)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self.scheduler.finish(request)
        return False, None

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        return self.scheduler.saves.note_shortage()

    def has_pending_push_work(self) -> bool:
        return self.is_attached and self.scheduler.has_work()

    def reset_cache(self) -> bool:
        return self.scheduler.reset()

    def take_events(self) -> Iterable[Any]:
        return self.scheduler.events.take()

    def get_kv_connector_stats(self) -> _metrics.Stats | None:
        return self.scheduler.take_stats() if self.is_attached else None

    # Called in each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self.worker.cancel_all()

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        """The earliest hook of a step. Starting here overlaps transfers with the step's compute."""
        self.worker.start_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        if layerwise := self.worker.layerwise:
            layerwise.wait_for(layer_name)

    def finish_forward(self) -> None:
        self.worker.end_forward()

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        finished, failed = self.worker.poll()
        return KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self.worker.take_failed_blocks()

    def build_connector_worker_meta(self) -> Results | None:
        return self.worker.take_results()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """Does nothing. MultiConnector calls it, and the default refuses pipeline parallelism."""
