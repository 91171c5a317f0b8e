"""The scheduler's side: it finds each request's hit, and decides what every step loads and saves.

A request goes through `match_prefix`, `plan_load`, `plan_step` at each of its steps, and `finish`.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._native import Pin
from . import _fingerprint
from ._costs import CostModel
from ._events import BlockEvent, EventQueue
from ._groups import CacheGroup
from ._identity import Origin
from ._index import StoreIndex
from ._messages import Blocks, Load, LoadResult, Plan, Results, savers
from ._metrics import Recorder, Stats
from ._prefix import Prefix, UnsavedBlock
from ._remote import RemoteLevel
from ._saves import SaveQueue
from ._settings import Settings
from ._support import ASYNC_INSTEAD, unsupported

if TYPE_CHECKING:
    from ._engine import EngineHooks

# vLLM asks about a waiting request at every step, so its lookup is reused for this long.
_LOOKUP_SECONDS = 0.1
_STATISTICS_SECONDS = 1.0


@dataclass
class _ActiveLoad:
    load: Load
    tokens: int
    size: int
    stored_events: list[BlockEvent]
    results: list[LoadResult] = field(default_factory=list)


@dataclass
class _Step:
    planned_at: float
    tokens: int
    work: float
    # These keep the blocks of its layer-wise loads from being evicted.
    pins: list[Pin]


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        config: Any,
        manager: Any,
        engine: "EngineHooks",
        call_workers: Callable[..., list[Any]],
    ) -> None:
        self._settings, self._manager, self._engine = settings, manager, engine
        self._identity, self._call_workers = engine.identity, call_workers
        self._generation = self._identity.generation
        described = call_workers("describe")
        ranks = [rank for rank, _ in described]
        call_workers("set_savers", savers(ranks))
        layouts = [[rank.shard, layout] for rank, layout in described]
        self._layout = _fingerprint.digest([settings.namespace, layouts])[:32]
        self._rank_count, self._index = len(ranks), StoreIndex(ranks)
        if settings.is_layerwise and not self._index.has_every_rank:
            what = "layer-wise loads on several nodes, whose hits it cannot pin"
            raise unsupported(what, ASYNC_INSTEAD)
        self._groups = [
            CacheGroup(number, group, sum(rank.block_bytes.get(number, 0) for rank in ranks))
            for number, group in enumerate(manager.coordinator.single_type_managers)
        ]
        overlapped = settings.is_layerwise * config.scheduler_config.max_num_batched_tokens
        self._costs = CostModel(config.model_config.get_hidden_size(), overlapped)
        self._recorder = Recorder(settings.label)
        self.events = EventQueue(manager, self._index)
        self.saves = SaveQueue(manager.block_pool, self._rank_count, self.events, self._recorder)
        self._remote = RemoteLevel(self._groups, self._rank_count, self._costs, self.saves)
        self._prefixes: dict[str, Prefix] = {}
        # Requests whose load failed. They get no second load, which could fail for ever.
        self._failed: set[str] = set()
        # Requests that `match_prefix` has answered in this step, and that have no blocks yet.
        self._matched: set[str] = set()
        self._plan, self._pins = Plan(), list[Pin]()
        self._loading: dict[str, _ActiveLoad] = {}
        self._steps: deque[_Step] = deque()
        self._step_ended_at = self._statistics_at = 0.0
        self._has_old_statistics = False
        self._read_statistics()

    def match_prefix(self, request: Any, gpu_tokens: int) -> int | None:
        """How many tokens to load beyond the GPU's hit. `None` has vLLM ask again next step."""
        # A reset can preempt a request before the step of its layer-wise load has reported.
        if request.request_id in self._loading or self._remote.is_waiting(request.request_id):
            return None
        generation = self._identity.generation
        origin = self._engine.admit(request)
        if gpu_tokens and generation != self._identity.generation:
            # `admit` found a changed adapter, so the GPU's hit may be stale. Have vLLM look again.
            return None
        if request.mm_features and self._engine.has_stale_encoder_outputs():
            return None
        self._matched.add(request.request_id)
        if origin is None:
            self._prefixes.pop(request.request_id, None)
            return 0
        prefix = self._look_up(request, origin)
        prefix.gpu_tokens = prefix.hit_tokens = prefix.load_tokens = gpu_tokens
        if (
            not self._settings.loads
            or request.skip_reading_external_kv
            or request.request_id in self._failed
        ):
            return 0
        lengths = prefix.hit_lengths()
        if self._settings.remote and self._remote.search(prefix, max([gpu_tokens, *lengths[:1]])):
            self._matched.discard(request.request_id)
            del self._prefixes[request.request_id]
            return None
        if not lengths:
            return 0
        if self._is_being_loaded(prefix):
            self._matched.discard(request.request_id)
            return None
        prefix.hit_tokens = lengths[0]
        prefix.load_tokens = self._costs.choose(
            lengths,
            range(gpu_tokens, request.num_tokens),
            lambda tokens: self._load_bytes(gpu_tokens, tokens),
            others=self._engine.count_requests() - 1,
            queued_bytes=sum(loading.size for loading in self._loading.values()),
        )
        return prefix.load_tokens - gpu_tokens

    def plan_load(self, request: Any, tables: Any, tokens: int) -> None:
        """Called once a request has blocks. The second call, after an async load, does nothing."""
        if request.request_id not in self._matched:
            return
        self._matched.remove(request.request_id)
        if (prefix := self._prefixes.get(request.request_id)) is None:
            return
        self._recorder.count("skipped_tokens", prefix.hit_tokens - prefix.load_tokens)
        pins, prefix.pins = prefix.pins, []
        if not tokens:
            return
        self._pins += pins
        prefix.has_started_load = True
        end, wanted, stored_events = prefix.gpu_tokens + tokens, [], list[BlockEvent]()
        for group, keys, table in zip(self._groups, prefix.keys, tables, strict=True):
            blocks = [at for at in group.needed(prefix.gpu_tokens, end) if not table[at].is_null]
            block_ids = [table[at].block_id for at in blocks]
            wanted.append(Blocks(group.number, [keys[at] for at in blocks], block_ids))
            prepared = (self.events.prepare(request, group, at, keys[at]) for at in blocks)
            stored_events += filter(None, prepared if self.events.is_enabled else ())
        load = Load(request.request_id, prefix.namespace, wanted)
        self._plan.loads.append(load)
        size = self._load_bytes(prefix.gpu_tokens, end)
        self._loading[request.request_id] = _ActiveLoad(load, tokens, size, stored_events)

    def plan_step(self, step: Any) -> Plan:
        running = [self._engine.request(request_id) for request_id in step.num_scheduled_tokens]
        self._identity.check_adapters(running)
        self._drop_stale_saves()
        work, prefilled = 0.0, []
        for request, tokens in zip(running, step.num_scheduled_tokens.values(), strict=True):
            end = request.num_computed_tokens + tokens
            work += self._costs.work(end - tokens, end) if tokens > 1 else 1
            if prefix := self._prefixes.get(request.request_id):
                prefix.has_run = True
                self._save(prefix, prefix.unsaved_blocks(end))
                if end - tokens < request.num_prompt_tokens <= end:
                    prefilled.append((prefix, end))
        for request_id, states in step.kv_connector_block_state.boundary_state_offloads.items():
            if prefix := self._prefixes.get(request_id):
                self._save(prefix, prefix.mamba_states(states))
        for prefix, end in prefilled:
            self._share(prefix, end)
        if self._matched:
            # vLLM matched these requests and then could not allocate blocks for them.
            self.saves.note_shortage()
            for request_id in self._matched & self._prefixes.keys():
                self._prefixes[request_id].pins = []
            self._matched.clear()
        plan, self._plan = self._plan, Plan()
        self.saves.plan_step(plan)
        if self._remote.has_work():
            self._remote.plan_step(plan)
        pins, self._pins = self._pins, []
        self._steps.append(_Step(time.monotonic(), step.total_num_scheduled_tokens, work, pins))
        return plan

    def end_step(self) -> None:
        step, now = self._steps.popleft(), time.monotonic()
        self.saves.end_step()
        if not step.pins:
            seconds = now - max(step.planned_at, self._step_ended_at)
            self._costs.note_step(step.tokens, step.work, seconds)
        self._step_ended_at = now

    def apply_results(self, results: Results) -> None:
        for save in results.saves:
            self.saves.apply_result(save)
        for number in results.downloads:
            self._remote.apply_result(number)
        for load in results.loads:
            loading = self._loading[load.request_id]
            loading.results.append(load)
            if len(loading.results) == self._rank_count:
                self._end_load(self._loading.pop(load.request_id))

    def finish(self, request: Any) -> None:
        if (prefix := self._prefixes.pop(request.request_id, None)) and prefix.has_run:
            computed_tokens = request.num_computed_tokens - request.num_in_flight_tokens
            self._save(prefix, prefix.unsaved_blocks(computed_tokens))
            self._share(prefix, computed_tokens)
        self._remote.finish(request.request_id)
        self._failed.discard(request.request_id)

    def has_work(self) -> bool:
        return self.saves.has_work() or self.events.has_work() or self._remote.has_work()

    def end_saves(self, finish: bool) -> None:
        """Releases every block that a save holds. With `finish`, saves first get time to end."""
        self._drop_stale_saves()
        if self.saves.has_work():
            more = self.saves.send_early() if finish else []
            for results in self._call_workers("drain", finish, more):
                self.apply_results(results)
            self.saves.release_all()
        if (uploads := self._remote.take_uploads(self.saves.next_number)) and finish:
            self._call_workers("upload", uploads)

    def abandon_loads(self) -> list[Any]:
        """Cancels all loads, and returns the requests that have started one and not yet run."""
        if self._loading:
            self._call_workers("abandon_loads")
        prefixes = self._prefixes.values()
        return [one.request for one in prefixes if one.has_started_load and not one.has_run]

    def discard_step_kv(self) -> None:
        """Drops the KV of a step that ran on a failed load, whichever connector made the load.

        vLLM drops the blocks of the requests that it fails, but not of one that was aborted
        meanwhile.
        """
        self.saves.drop_unsent()
        self._identity.empty_gpu_cache()

    def reset(self) -> bool:
        if self._engine.pauses or not self._settings.saves or not self._identity.model:
            return True
        self.end_saves(finish=False)
        self.events.retract_all()
        self._statistics_at = 0.0
        for prefix in self._prefixes.values():
            prefix.looked_up_at = 0.0
        return all(self._call_workers("clear", self._namespace(self._identity.model)))

    def take_stats(self) -> Stats | None:
        """Reading the store's statistics blocks the step, so a busy engine seldom does it."""
        self._has_old_statistics |= self._recorder.has_updates()
        is_last_step = self._has_old_statistics and not self._engine.count_requests()
        if is_last_step or time.monotonic() - self._statistics_at > _STATISTICS_SECONDS:
            self._read_statistics()
        return self._recorder.take()

    def _read_statistics(self) -> None:
        self._statistics_at, self._has_old_statistics = time.monotonic(), False
        if statistics := self._index.statistics():
            self.events.note_statistics(self._recorder.note_store(statistics))

    def _namespace(self, model: str) -> str:
        return f"vllm/{model}/{self._layout}"

    def _look_up(self, request: Any, origin: Origin) -> Prefix:
        prefix = self._prefixes.get(request.request_id)
        if prefix and prefix.origin == origin and self._can_reuse_lookup(prefix):
            return prefix
        namespace = self._namespace(origin.model)
        prefix = Prefix(request, origin, namespace, self._groups, self._manager)
        # After a failed load, save every block again: a rank on another node may lack one.
        if request.request_id not in self._failed:
            prefix.look_up(self._index, pin=self._settings.is_layerwise)
        self._prefixes[request.request_id] = prefix
        return prefix

    def _can_reuse_lookup(self, prefix: Prefix) -> bool:
        """Not once the request has run and has more blocks, nor if its load needs new pins."""
        is_outdated = prefix.has_run or prefix.has_started_load or self._settings.is_layerwise
        return not is_outdated and time.monotonic() - prefix.looked_up_at < _LOOKUP_SECONDS

    def _load_bytes(self, gpu_tokens: int, tokens: int) -> int:
        return sum(
            len(group.needed(gpu_tokens, tokens)) * group.block_bytes for group in self._groups
        )

    def _is_being_loaded(self, prefix: Prefix) -> bool:
        """Whether another request is loading its next block, which it can then share on the GPU."""
        group = self._groups[0]
        key = prefix.keys[0][prefix.gpu_tokens // group.block_tokens]
        firsts = (loading.load.blocks[0].keys[:1] for loading in self._loading.values())
        return bool(self._manager.enable_caching) and [key] in firsts

    def _end_load(self, loading: _ActiveLoad) -> None:
        request_id, results = loading.load.request_id, loading.results
        moved_bytes = sum(one.moved_bytes for one in results)
        self._costs.note_load(moved_bytes, max(one.busy_seconds for one in results))
        self._recorder.count("loaded_bytes", moved_bytes)
        self._recorder.observe("load_seconds", max(one.seconds for one in results))
        if all(one.succeeded for one in results):
            self._recorder.count("hit_tokens", loading.tokens)
            return self.events.publish_if_present(loading.load.namespace, loading.stored_events)
        self._recorder.count("failed_loads", 1)
        if prefix := self._prefixes.get(request_id):
            self._failed.add(request_id)
            prefix.forget_hits()
        if self._settings.is_layerwise:
            self.discard_step_kv()

    def _drop_stale_saves(self) -> None:
        if self._generation != self._identity.generation:
            self._generation = self._identity.generation
            self.saves.drop_unsent()
            self.events.retract_all()

    def _may_save(self, prefix: Prefix) -> bool:
        is_in_doubt = self._identity.is_mixed(prefix.request) or self._engine.has_foreign_kv
        return self._settings.saves and not is_in_doubt

    def _share(self, prefix: Prefix, computed_tokens: int) -> None:
        if self._settings.remote and self._may_save(prefix):
            self._remote.share(prefix, computed_tokens)

    def _save(self, prefix: Prefix, blocks: Iterable[UnsavedBlock]) -> None:
        if self._may_save(prefix):
            for group, at, key, block in blocks:
                stored_event = self.events.prepare(prefix.request, group, at, key)
                self.saves.add(prefix.namespace, group.number, key, block, stored_event)
