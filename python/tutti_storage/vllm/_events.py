"""vLLM's KV events for the blocks on the drives, which routers use to find a prefix."""

import itertools
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys

from ._groups import CacheGroup
from ._index import StoreIndex
from ._messages import Blocks

# The store does not say which keys are evicted or expire. So when it counts any, a sweep looks up
# the published keys again, this many at a time, and retracts those that are gone.
_SWEEP_KEYS, _SWEEP_SECONDS = 2048, 0.05


@dataclass(slots=True)
class BlockEvent:
    key: bytes
    event: Any


class EventQueue:
    def __init__(self, manager: Any, index: StoreIndex) -> None:
        self._manager, self._index = manager, index
        self.is_enabled: bool = manager.enable_kv_cache_events
        self._queue: list[Any] = []
        # The block hash that was published for each namespace, group and key.
        self._published: OrderedDict[tuple[str, int, bytes], Any] = OrderedDict()
        self._unswept, self._swept_at = 0, 0.0
        # Whether a sweep has passed over keys because the store did not answer.
        self._has_skipped_keys = False

    def prepare(self, request: Any, group: CacheGroup, block: int, key: bytes) -> BlockEvent | None:
        if not self.is_enabled:
            return None
        pool, lora = self._manager.block_pool, request.lora_request
        start, end = block * group.block_tokens, (block + 1) * group.block_tokens
        *parent, block_hash = map(
            maybe_convert_block_hash, group.hashes(request, range(max(0, block - 1), block + 1))
        )
        kind, window = self._manager.kv_cache_event_metadata[group.number]
        event = BlockStored(
            block_hashes=[block_hash],
            parent_block_hash=parent[0] if parent else None,
            token_ids=request.all_token_ids[start:end],
            block_size=group.block_tokens,
            lora_id=lora and lora.adapter_id,
            lora_name=lora and lora.name,
            medium=MEDIUM_STORAGE,
            extra_keys=to_event_extra_keys(
                [pool.generate_event_extra_keys(request, start, end, 0)[0]]
            ),
            group_idx=group.number,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=[pool.get_lookahead_token_ids(request, end)]
            if pool.num_hash_lookahead_tokens
            else None,
        )
        return BlockEvent(key, event)

    def publish_if_present(self, namespace: str, stored_events: list[BlockEvent]) -> None:
        """Only a lookup can tell: the gate may refuse a save, and any server may evict a block."""
        for group, run in itertools.groupby(stored_events, lambda one: one.event.group_idx):
            events = list(run)
            wanted = Blocks(group, [one.key for one in events])
            if found := self._index.find(namespace, wanted, touch=False):
                self._publish(namespace, list(itertools.compress(events, found)))

    def note_statistics(self, has_removals: bool) -> None:
        if has_removals or self._has_skipped_keys:
            self._unswept, self._has_skipped_keys = len(self._published), False

    def retract_all(self) -> None:
        self._retract(list(self._published))

    def has_work(self) -> bool:
        return bool(self._queue or self._unswept)

    def take(self) -> list[Any]:
        if self._unswept and time.monotonic() - self._swept_at > _SWEEP_SECONDS:
            self._sweep()
        events, self._queue = self._queue, []
        return events

    def _publish(self, namespace: str, stored_events: list[BlockEvent]) -> None:
        for stored in stored_events:
            name = namespace, stored.event.group_idx, stored.key
            if name not in self._published:
                self._published[name] = stored.event.block_hashes[0]
                self._queue.append(stored.event)
        # Extend a running sweep to the new keys, as a small store may have evicted some already.
        self._unswept += len(stored_events) if self._unswept else 0

    def _sweep(self) -> None:
        names = list(itertools.islice(self._published, min(self._unswept, _SWEEP_KEYS)))
        self._unswept, self._swept_at = max(0, self._unswept - _SWEEP_KEYS), time.monotonic()
        for name in names:
            self._published.move_to_end(name)
        for (namespace, group), run in itertools.groupby(sorted(names), lambda name: name[:2]):
            keys = [key for _, _, key in run]
            if (found := self._index.find(namespace, Blocks(group, keys), touch=False)) is not None:
                pairs = zip(keys, found, strict=True)
                self._retract([(namespace, group, key) for key, exists in pairs if not exists])
            else:
                self._has_skipped_keys = True

    def _retract(self, names: list[tuple[str, int, bytes]]) -> None:
        for group, run in itertools.groupby(names, lambda name: name[1]):
            hashes = [self._published.pop(name) for name in run]
            self._queue.append(BlockRemoved(hashes, medium=MEDIUM_STORAGE, group_idx=group))
