"""vLLM's KV events for the blocks on the drives, which routers use to find a prefix."""

import itertools
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys

from ._groups import Group
from ._index import Index
from ._messages import Blocks

# The store does not say which keys it evicts. So after it has dropped any, those that were announced
# are looked up again, this many at a time.
_SWEEP_KEYS, _SWEEP_SECONDS = 2048, 0.05


@dataclass(slots=True)
class Announcement:
    key: bytes
    event: Any


class Events:
    def __init__(self, manager: Any, index: Index) -> None:
        self._manager, self._index = manager, index
        self.are_on: bool = manager.enable_kv_cache_events
        self._queue: list[Any] = []
        # The hash that was published for each namespace, group and key.
        self._announced: OrderedDict[tuple[str, int, bytes], Any] = OrderedDict()
        self._unswept, self._swept_at = 0, 0.0

    def prepare(self, request: Any, group: Group, block: int, key: bytes) -> Announcement | None:
        if not self.are_on:
            return None
        pool, lora = self._manager.block_pool, request.lora_request
        start, end = block * group.block_tokens, (block + 1) * group.block_tokens
        *parent, own = map(
            maybe_convert_block_hash, group.hashes(request, range(max(0, block - 1), block + 1))
        )
        kind, window = self._manager.kv_cache_event_metadata[group.number]
        event = BlockStored(
            block_hashes=[own],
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
        return Announcement(key, event)

    def announce(self, namespace: str, announcements: list[Announcement]) -> None:
        for one in announcements:
            name = namespace, one.event.group_idx, one.key
            if name not in self._announced:
                self._announced[name] = one.event.block_hashes[0]
                self._queue.append(one.event)
        # A small store may have evicted some of them already.
        self._unswept += len(announcements) if self._unswept else 0

    def note_removals(self) -> None:
        self._unswept = len(self._announced)

    def retract_all(self) -> None:
        self._retract(list(self._announced))

    def has_work(self) -> bool:
        return bool(self._queue or self._unswept)

    def take(self) -> list[Any]:
        if self._unswept and time.monotonic() - self._swept_at > _SWEEP_SECONDS:
            self._sweep()
        events, self._queue = self._queue, []
        return events

    def _sweep(self) -> None:
        names = list(itertools.islice(self._announced, min(self._unswept, _SWEEP_KEYS)))
        self._unswept, self._swept_at = max(0, self._unswept - _SWEEP_KEYS), time.monotonic()
        for name in names:
            self._announced.move_to_end(name)
        for (namespace, group), run in itertools.groupby(sorted(names), lambda name: name[:2]):
            keys = [key for _, _, key in run]
            if (found := self._index.find(namespace, Blocks(group, keys), touch=False)) is not None:
                pairs = zip(keys, found, strict=True)
                self._retract([(namespace, group, key) for key, is_there in pairs if not is_there])

    def _retract(self, names: list[tuple[str, int, bytes]]) -> None:
        for group, run in itertools.groupby(names, lambda name: name[1]):
            hashes = [self._announced.pop(name) for name in run]
            self._queue.append(BlockRemoved(hashes, medium=MEDIUM_STORAGE, group_idx=group))
