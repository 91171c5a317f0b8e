"""One request's blocks: which of them the drives have, and which have yet to be saved."""

import time
from collections.abc import Iterator
from typing import Any

from .._native import Pin
from ._groups import CacheGroup, hit_lengths
from ._identity import Origin
from ._index import StoreIndex
from ._messages import Blocks

# A block's group, its index in the request, its key, and the vLLM block that holds it.
UnsavedBlock = tuple[CacheGroup, int, bytes, Any]


class Prefix:
    def __init__(
        self, request: Any, origin: Origin, namespace: str, groups: list[CacheGroup], manager: Any
    ) -> None:
        self.request, self.origin, self.namespace = request, origin, namespace
        self._groups, self._manager = groups, manager
        # For each group, the keys of the request's full blocks at the time of the lookup.
        self.keys = [
            group.keys(request, origin, range(self._hashed_tokens() // group.block_tokens))
            for group in groups
        ]
        self.forget_hits()
        self.pins: list[Pin] = []
        # For each group, how many blocks have been considered for saving.
        self._considered_blocks = [0] * len(groups)
        # Prefix lengths: the GPU's hit, the store's longest hit, and the part worth loading.
        self.gpu_tokens = self.hit_tokens = self.load_tokens = 0
        self.has_started_load = False
        # Until it has run, vLLM counts tokens that a connector is still loading as computed.
        self.has_run = False

    def forget_hits(self) -> None:
        self._present, self.looked_up_at = [[False] * len(keys) for keys in self.keys], 0.0

    def look_up(self, index: StoreIndex, pin: bool) -> None:
        """Also marks the blocks as used, so a prefix that always hits in the GPU is not evicted."""
        self.looked_up_at = time.monotonic()
        for number, keys in enumerate(self.keys):
            wanted, pins = Blocks(number, keys), self.pins if pin else None
            if found := index.find(self.namespace, wanted, touch=True, pins=pins):
                self._present[number] = found

    def hit_lengths(self) -> list[int]:
        """The prefix lengths that the store can serve, longest first.

        If full attention hits further than a window or a Mamba state allows, this asks vLLM to keep
        the missing blocks at that length, so that they are saved for the next request.
        """
        request, all_groups = self.request, range(len(self._groups))
        lengths = list(self._hit_lengths(list(all_groups)))
        if 0 < sum(group.is_full_attention for group in self._groups) < len(all_groups):
            shared = self.full_attention_tokens()
            if shared > max(self.gpu_tokens, *lengths[:1], request.shared_prefix_boundary):
                request.shared_prefix_boundary = shared
        return lengths

    def tokens_max(self) -> int:
        """The longest hit that the request could have."""
        step: int = self._manager.coordinator.scheduler_block_size
        tokens: int = min(self.request.num_tokens - 1, self._hashed_tokens())
        return tokens // step * step

    def full_attention_tokens(self) -> int:
        """The longest hit, if windows and Mamba states were no obstacle."""
        full = [group.number for group in self._groups if group.is_full_attention]
        return next(self._hit_lengths(full), 0)

    def lacks_any(self, group: CacheGroup, blocks: range) -> bool:
        return not all(self._present[group.number][blocks.start : blocks.stop])

    def confirmed_tokens(self, computed_tokens: int) -> int:
        """How many of the computed tokens may be saved."""
        tokens = min(computed_tokens, self.request.num_tokens, self._hashed_tokens())
        cacheable: int = self._manager.coordinator.get_num_cacheable_tokens(tokens)
        return cacheable

    def unsaved_blocks(self, computed_tokens: int) -> Iterator[UnsavedBlock]:
        """The full blocks of confirmed tokens that are not known to be on the drives.

        A block that the request computes is offered even if the lookup found it, as another server
        may have evicted it since. The store skips it if it is still there.
        """
        tokens = self.confirmed_tokens(computed_tokens)
        for group, present in zip(self._groups, self._present, strict=True):
            blocks = range(self._considered_blocks[group.number], tokens // group.block_tokens)
            if not blocks or group.is_mamba:
                continue
            self._considered_blocks[group.number] = blocks.stop
            # vLLM hashes only those blocks of a window that a later hit can use.
            needs_hash = self._manager.enable_caching and not group.is_full_attention
            keys = group.keys(self.request, self.origin, blocks)
            table = group.table(self.request)[blocks.start : blocks.stop]
            for at, key, block in zip(blocks, keys, table, strict=False):
                is_wanted = not block.is_null and (block.block_hash is not None or not needs_hash)
                is_cached = at < min(len(present), self.load_tokens // group.block_tokens)
                if is_wanted and not (is_cached and present[at]):
                    yield group, at, key, block

    def mamba_states(self, states: list[tuple[int, int, int]]) -> Iterator[UnsavedBlock]:
        """A state moves about in the block table, so vLLM names its group, block and length."""
        for number, block, tokens in states:
            group = self._groups[number]
            at, rest = divmod(tokens - group.block_tokens, group.block_tokens)
            if block and not rest and tokens <= self._hashed_tokens():
                [key] = group.keys(self.request, self.origin, range(at, at + 1))
                yield group, at, key, self._manager.block_pool.blocks[block]

    def _hit_lengths(self, numbers: list[int]) -> Iterator[int]:
        groups, present = [self._groups[n] for n in numbers], [self._present[n] for n in numbers]
        step = self._manager.coordinator.scheduler_block_size
        return hit_lengths(groups, present, self.gpu_tokens, self.tokens_max(), step)

    def _hashed_tokens(self) -> int:
        hashed: int = len(self.request.block_hashes) * self._manager.block_pool.hash_block_size
        return min(hashed, self.origin.tokens_max)
