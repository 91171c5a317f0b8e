"""The scheduler's side: it finds each request's hit, and decides what every step loads and saves."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._native import Pin
from . import _fingerprint
from ._costs import Costs
from ._events import Announcement, Events
from ._groups import Group
from ._identity import Origin
from ._index import Index
from ._messages import Blocks, Load, LoadResult, Orders, Results
from ._metrics import Recorder, Stats
from ._prefix import Prefix, Unsaved
from ._saves import Saves
from ._settings import Settings
from ._support import ASYNC_INSTEAD, refuse

if TYPE_CHECKING:
    from ._engine import Engine

# A request that waits for blocks is asked about at every step, and this long a lookup serves again.
_LOOKUP_SECONDS = 0.1
_STATISTICS_SECONDS = 1.0


@dataclass
class _Loading:
    load: Load
    tokens: int
    size: int
    announcements: list[Announcement]
    results: list[LoadResult] = field(default_factory=list)


@dataclass
class _Step:
    planned_at: float
    tokens: int
    work: float
    # Of its layer-wise loads.
    pins: list[Pin]


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        config: Any,
        manager: Any,
        engine: "Engine",
        call_workers: Callable[..., list[Any]],
    ) -> None:
        self._settings, self._manager, self._engine = settings, manager, engine
        self._identity, self._call_workers = engine.identity, call_workers
        self._changes = self._identity.changes
        described = call_workers("describe")
        ranks = [rank for rank, _ in described]
        self._layout = _fingerprint.digest([settings.namespace, [its for _, its in described]])[:32]
        self._ranks, self._index = len(ranks), Index(ranks)
        if settings.is_layerwise and not self._index.has_every_rank:
            raise refuse(
                "layer-wise loads on several nodes, whose hits it cannot pin", ASYNC_INSTEAD
            )
        self._groups = [
            Group(number, its, sum(rank.block_bytes.get(number, 0) for rank in ranks))
            for number, its in enumerate(manager.coordinator.single_type_managers)
        ]
        overlapped = settings.is_layerwise * config.scheduler_config.max_num_batched_tokens
        self._costs = Costs(config.model_config.get_hidden_size(), overlapped)
        self._recorder = Recorder(settings.label)
        self.events = Events(manager, self._index)
        self.saves = Saves(manager.block_pool, self._ranks, self.events, self._recorder)
        self._requests: dict[str, Prefix] = {}
        # Requests that get no second load, which could fail for ever.
        self._failed: set[str] = set()
        self._offered: set[str] = set()
        self._orders, self._pins = Orders(), list[Pin]()
        self._loading: dict[str, _Loading] = {}
        self._steps: deque[_Step] = deque()
        self._step_ended_at = self._statistics_at = 0.0
        self._has_old_statistics = False
        self._read_statistics()

    def offer(self, request: Any, have_tokens: int) -> int | None:
        """How many more tokens to load. `None` has vLLM ask again at the next step."""
        changes = self._identity.changes
        origin = self._engine.admit(request)
        if have_tokens and changes != self._identity.changes:
            # The GPU's hit was found before its blocks were known to be stale.
            return None
        if request.mm_features and self._engine.has_stale_encoder_outputs():
            return None
        self._offered.add(request.request_id)
        if origin is None:
            self._requests.pop(request.request_id, None)
            return 0
        state = self._look_up(request, origin)
        state.have_tokens = state.hit_tokens = state.offered_tokens = have_tokens
        if (
            not self._settings.loads
            or request.skip_reading_external_kv
            or request.request_id in self._failed
        ):
            return 0
        lengths = state.hit_lengths()
        if not lengths:
            return 0
        if self._is_being_loaded(state):
            self._offered.discard(request.request_id)
            return None
        state.hit_tokens = lengths[0]
        state.offered_tokens = self._costs.choose(
            lengths,
            range(have_tokens, request.num_tokens),
            lambda tokens: self._size(have_tokens, tokens),
            others=self._engine.count_requests() - 1,
            queued_bytes=sum(loading.size for loading in self._loading.values()),
        )
        return state.offered_tokens - have_tokens

    def start(self, request: Any, tables: Any, tokens: int) -> None:
        """The request has its blocks. It comes here again when an asynchronous load has ended."""
        if request.request_id not in self._offered:
            return
        self._offered.remove(request.request_id)
        if (state := self._requests.get(request.request_id)) is None:
            return
        self._recorder.count("skipped_tokens", state.hit_tokens - state.offered_tokens)
        pins, state.pins = state.pins, []
        if not tokens:
            return
        self._pins += pins
        state.is_loaded_here = True
        end, wanted, announcements = state.have_tokens + tokens, [], list[Announcement]()
        for group, keys, table in zip(self._groups, state.keys, tables, strict=True):
            blocks = [at for at in group.needed(state.have_tokens, end) if not table[at].is_null]
            wanted.append(
                Blocks(
                    group.number, [keys[at] for at in blocks], [table[at].block_id for at in blocks]
                )
            )
            prepared = (self.events.prepare(request, group, at, keys[at]) for at in blocks)
            announcements += filter(None, prepared if self.events.are_on else ())
        load = Load(request.request_id, state.namespace, wanted)
        self._orders.loads.append(load)
        size = self._size(state.have_tokens, end)
        self._loading[request.request_id] = _Loading(load, tokens, size, announcements)

    def plan_step(self, step: Any) -> Orders:
        running = [self._engine.request(request_id) for request_id in step.num_scheduled_tokens]
        self._identity.check_adapters(running)
        self._drop_stale_saves()
        work = 0.0
        for request, tokens in zip(running, step.num_scheduled_tokens.values(), strict=True):
            end = request.num_computed_tokens + tokens
            work += self._costs.work(end - tokens, end) if tokens > 1 else 1
            if state := self._requests.get(request.request_id):
                state.has_run = True
                self._save(state, state.unsaved_blocks(end))
        for request_id, states in step.kv_connector_block_state.boundary_state_offloads.items():
            if state := self._requests.get(request_id):
                self._save(state, state.mamba_states(states))
        if self._offered:
            # These were asked about, and then got no blocks.
            self.saves.note_shortage()
            for request_id in self._offered & self._requests.keys():
                self._requests[request_id].pins = []
            self._offered.clear()
        orders, self._orders = self._orders, Orders()
        self.saves.plan_step(orders)
        self._steps.append(
            _Step(time.monotonic(), step.total_num_scheduled_tokens, work, self._pins)
        )
        self._pins = []
        return orders

    def end_step(self) -> None:
        step, now = self._steps.popleft(), time.monotonic()
        self.saves.end_step()
        if not step.pins:
            seconds = now - max(step.planned_at, self._step_ended_at)
            self._costs.note_step(step.tokens, step.work, seconds)
        self._step_ended_at = now

    def take_results(self, results: Results) -> None:
        for save in results.saves:
            self.saves.take_result(save)
        for load in results.loads:
            loading = self._loading[load.request_id]
            loading.results.append(load)
            if len(loading.results) == self._ranks:
                self._end_load(self._loading.pop(load.request_id))

    def finish(self, request: Any) -> None:
        if (state := self._requests.pop(request.request_id, None)) and state.has_run:
            computed_tokens = request.num_computed_tokens - request.num_in_flight_tokens
            self._save(state, state.unsaved_blocks(computed_tokens))
        self._failed.discard(request.request_id)

    def has_work(self) -> bool:
        return self.saves.has_work() or self.events.has_work()

    def end_saves(self, finish: bool) -> None:
        """Gives back every block that a save holds."""
        self._drop_stale_saves()
        if self.saves.has_work():
            more = self.saves.send_early() if finish else []
            for results in self._call_workers("drain", finish, more):
                self.take_results(results)
            self.saves.release_all()

    def abandon_loads(self) -> list[Any]:
        """Gives the requests that have been loaded and have not run. Nothing touches their blocks."""
        if self._loading:
            self._call_workers("abandon_loads")
        return [s.request for s in self._requests.values() if s.is_loaded_here and not s.has_run]

    def drop_bad_step(self) -> None:
        """After a step that ran on a failed load, of any connector.

        vLLM drops the blocks of the requests that it fails, but not of one that was aborted meanwhile.
        """
        self.saves.drop_unsent()
        self._identity.empty_gpu_cache()

    def reset(self) -> bool:
        if self._engine.pauses or not self._settings.saves or not self._identity.model:
            return True
        self.end_saves(finish=False)
        self.events.retract_all()
        self._statistics_at = 0.0
        for state in self._requests.values():
            state.looked_up_at = 0.0
        return all(self._call_workers("clear", self._namespace(self._identity.model)))

    def take_stats(self) -> Stats | None:
        """The step waits for the store's figures, so a busy engine seldom asks for them."""
        self._has_old_statistics |= self._recorder.has_news()
        is_last_step = self._has_old_statistics and not self._engine.count_requests()
        if is_last_step or time.monotonic() - self._statistics_at > _STATISTICS_SECONDS:
            self._read_statistics()
        return self._recorder.take()

    def _read_statistics(self) -> None:
        self._statistics_at, self._has_old_statistics = time.monotonic(), False
        if (statistics := self._index.statistics()) and self._recorder.note_store(statistics):
            self.events.note_removals()

    def _namespace(self, model: str) -> str:
        return f"vllm/{model}/{self._layout}"

    def _look_up(self, request: Any, origin: Origin) -> Prefix:
        state = self._requests.get(request.request_id)
        if state and state.origin == origin and self._is_current(state):
            return state
        namespace = self._namespace(origin.model)
        state = Prefix(request, origin, namespace, self._groups, self._manager)
        # After a failure some rank lacks a block, perhaps one that the index does not cover.
        if request.request_id not in self._failed:
            state.look_up(self._index, pin=self._settings.is_layerwise)
        self._requests[request.request_id] = state
        return state

    def _is_current(self, state: Prefix) -> bool:
        """Whether its lookup serves again. One that has run has more blocks, and pins are not kept."""
        has_moved_on = state.has_run or state.is_loaded_here or self._settings.is_layerwise
        return not has_moved_on and time.monotonic() - state.looked_up_at < _LOOKUP_SECONDS

    def _size(self, have_tokens: int, tokens: int) -> int:
        return sum(
            len(group.needed(have_tokens, tokens)) * group.block_bytes for group in self._groups
        )

    def _is_being_loaded(self, state: Prefix) -> bool:
        """Whether another request is loading its next block, which it can then share on the GPU."""
        group = self._groups[0]
        key = state.keys[0][state.have_tokens // group.block_tokens]
        firsts = (loading.load.blocks[0].keys[:1] for loading in self._loading.values())
        return bool(self._manager.enable_caching) and [key] in firsts

    def _end_load(self, loading: _Loading) -> None:
        request_id, results = loading.load.request_id, loading.results
        moved_bytes = sum(one.moved_bytes for one in results)
        self._costs.note_load(moved_bytes, max(one.busy_seconds for one in results))
        self._recorder.count("loaded_bytes", moved_bytes)
        self._recorder.observe("load_seconds", max(one.seconds for one in results))
        if all(one.passed for one in results):
            self._recorder.count("hit_tokens", loading.tokens)
            return self.events.announce(loading.load.namespace, loading.announcements)
        self._recorder.count("failed_loads", 1)
        if state := self._requests.get(request_id):
            self._failed.add(request_id)
            state.forget_hits()
        if self._settings.is_layerwise:
            self.drop_bad_step()

    def _drop_stale_saves(self) -> None:
        if self._changes != self._identity.changes:
            self._changes = self._identity.changes
            self.saves.drop_unsent()
            self.events.retract_all()

    def _save(self, state: Prefix, blocks: Iterable[Unsaved]) -> None:
        if self._settings.saves and not self._identity.is_mixed(state.request):
            for group, at, key, block in blocks:
                announcement = self.events.prepare(state.request, group, at, key)
                self.saves.add(state.namespace, group.number, key, block, announcement)
