"""Saves, from the step that computes their blocks until every rank has reported.

A save holds a reference to its blocks, so that no other request overwrites them during the copy.
It is sent only after its step has ended, so that KV computed from a failed load is never saved.
"""

import itertools
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ._events import BlockEvent, EventQueue
from ._messages import Blocks, Plan, Save, SaveResult
from ._metrics import Recorder

# When the engine runs short of blocks, a save that holds otherwise free ones gets this long.
_GRACE_SECONDS = 0.25
# Any save is cancelled after this long, or a hung drive would keep the engine from being idle.
_DEADLINE_SECONDS = 30.0
# After a cancelled save that stored nothing, new saves are dropped for this long.
_PAUSE_SECONDS = 1.0
_FREE_SHARE_MIN = 0.02


@dataclass
class _Job:
    save: Save
    held: list[Any] = field(default_factory=list)
    stored_events: list[BlockEvent] = field(default_factory=list)
    sent_at: float = 0.0
    results: list[SaveResult] = field(default_factory=list)

    def holds_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for block in self.held)


class SaveQueue:
    def __init__(self, pool: Any, ranks: int, events: EventQueue, recorder: Recorder) -> None:
        self._pool, self._ranks, self._events, self._recorder = pool, ranks, events, recorder
        self.next_number = 0
        # A job goes through these four stages in order. `_computing` has a list for each step.
        self._planned: dict[tuple[str, int], _Job] = {}
        self._computing: deque[list[_Job]] = deque()
        self._ready: list[_Job] = []
        self._sent: dict[int, _Job] = {}
        self._queued_keys: set[bytes] = set()
        self._is_short = False
        self._paused_until = 0.0

    def has_work(self) -> bool:
        return bool(self._planned or self._ready or self._sent or any(self._computing))

    def oldest_number(self) -> int:
        """Every save with a lower number has ended, or has been cancelled."""
        jobs = [*self._unsent(), *self._sent.values()]
        return min((job.save.number for job in jobs if job.held), default=self.next_number)

    def add(
        self, namespace: str, group: int, key: bytes, block: Any, stored_event: BlockEvent | None
    ) -> None:
        """Queues a block that will be complete at the end of the step now being planned."""
        if key in self._queued_keys:
            return
        if self._paused_until and time.monotonic() < self._paused_until:
            return self._recorder.count("dropped_saves", 1)
        if (job := self._planned.get((namespace, group))) is None:
            job = _Job(Save(self.next_number, namespace, Blocks(group)))
            self.next_number += 1
            self._planned[namespace, group] = job
        self._queued_keys.add(key)
        self._pool.touch([block])
        job.held.append(block)
        job.save.blocks.keys.append(key)
        job.save.blocks.block_ids.append(block.block_id)
        if stored_event:
            job.stored_events.append(stored_event)

    def note_shortage(self) -> bool:
        """Notes that an allocation failed. Returns whether blocks will come free as saves end."""
        self._is_short = True
        return any(job.holds_free_blocks() for job in [*self._unsent(), *self._sent.values()])

    def plan_step(self, plan: Plan) -> None:
        self._computing.append(list(self._planned.values()))
        self._planned = {}
        now = time.monotonic()
        is_short = self._is_short or self._pool.get_usage() > 1 - _FREE_SHARE_MIN
        self._is_short = False
        for number, job in self._sent.items():
            age = now - job.sent_at
            blocks_allocation = is_short and age > _GRACE_SECONDS and job.holds_free_blocks()
            if job.held and (blocks_allocation or age > _DEADLINE_SECONDS):
                # Releasing now is safe: this step's blocks are allocated already, and the workers
                # see the cancel before the next step writes anything.
                plan.cancelled.append(number)
                self._release(job)
        plan.saves = self._send(self._ready)
        self._ready = []

    def end_step(self) -> None:
        self._ready += self._computing.popleft()

    def apply_result(self, result: SaveResult) -> None:
        job = self._sent[result.number]
        job.results.append(result)
        if len(job.results) < self._ranks:
            return
        del self._sent[result.number]
        dropped = {index for one in job.results for index in one.dropped}
        if not job.held and len(dropped) == len(job.save.blocks.keys):
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self._release(job)
        self._recorder.count("saved_bytes", sum(one.moved_bytes for one in job.results))
        self._recorder.count("dropped_saves", len(dropped))
        self._recorder.observe("save_seconds", max(one.seconds for one in job.results))
        saved = [one for index, one in enumerate(job.stored_events) if index not in dropped]
        self._events.publish_if_present(job.save.namespace, saved)

    def drop_unsent(self) -> None:
        for job in self._unsent():
            self._recorder.count("dropped_saves", len(job.held))
            self._release(job)
        self._planned, self._ready = {}, []
        for jobs in self._computing:
            jobs.clear()

    def send_early(self) -> list[Save]:
        """Returns the saves whose steps have ended, for a caller that cannot wait for a step."""
        jobs, self._ready = self._ready, []
        if not self._computing:
            jobs += self._planned.values()
            self._planned = {}
        return self._send(jobs)

    def release_all(self) -> None:
        """Call it after the workers have ended every save, even if some have not reported."""
        self.drop_unsent()
        for job in self._sent.values():
            self._release(job)

    def _unsent(self) -> list[_Job]:
        return [*self._planned.values(), *itertools.chain(*self._computing), *self._ready]

    def _send(self, jobs: list[_Job]) -> list[Save]:
        for job in jobs:
            job.sent_at = time.monotonic()
            self._sent[job.save.number] = job
        return [job.save for job in jobs]

    def _release(self, job: _Job) -> None:
        if job.held:
            self._queued_keys.difference_update(job.save.blocks.keys)
            # Free the last block first, so that the GPU's cache evicts a prefix from its end.
            self._pool.free_blocks(reversed(job.held))
            job.held = []
