"""One request's blocks: which of them the drives have, and which have yet to be saved."""

import time
from collections.abc import Iterator
from typing import Any

from .._native import Pin
from ._groups import Group, hit_lengths
from ._identity import Origin
from ._index import Index
from ._messages import Blocks

# A block's group, its place in the request, its key, and vLLM's block that holds it.
Unsaved = tuple[Group, int, bytes, Any]


class Prefix:
    def __init__(
        self, request: Any, origin: Origin, namespace: str, groups: list[Group], manager: Any
    ) -> None:
        self.request, self.origin, self.namespace = request, origin, namespace
        self._groups, self._manager = groups, manager
        # For each group: the keys of the blocks that it has now, and whether the store has them.
        self.keys = [
            group.keys(request, origin, range(self._hashed_tokens() // group.block_tokens))
            for group in groups
        ]
        self.forget_hits()
        self.pins: list[Pin] = []
        # For each group, how many blocks have been considered for saving.
        self._saved_blocks = [0] * len(groups)
        # What the GPU's own cache has of it, and how far the store could take it.
        self.have_tokens = self.hit_tokens = self.offered_tokens = 0
        self.is_loaded_here = False
        # Until then, vLLM's count of its computed tokens includes those that any connector is loading.
        self.has_run = False

    def forget_hits(self) -> None:
        self._present, self.looked_up_at = [[False] * len(keys) for keys in self.keys], 0.0

    def look_up(self, index: Index, pin: bool) -> None:
        """Every block counts as used, so that a prefix which the GPU always hits stays on the drives."""
        self.looked_up_at = time.monotonic()
        for number, keys in enumerate(self.keys):
            wanted, pins = Blocks(number, keys), self.pins if pin else None
            if found := index.find(self.namespace, wanted, touch=True, pins=pins):
                self._present[number] = found

    def hit_lengths(self) -> list[int]:
        """Longest first.

        Where only a window or a state is missing, it has vLLM keep that this time, to be saved.
        """
        request, every = self.request, range(len(self._groups))
        lengths = list(self._hit_lengths(list(every)))
        full = [at for at in every if self._groups[at].is_full_attention]
        if 0 < len(full) < len(every):
            shared = next(self._hit_lengths(full), 0)
            if shared > max(self.have_tokens, *lengths[:1], request.shared_prefix_boundary):
                request.shared_prefix_boundary = shared
        return lengths

    def unsaved_blocks(self, computed_tokens: int) -> Iterator[Unsaved]:
        """Those that are full, of tokens that are confirmed, and not known to be on the drives."""
        tokens = min(computed_tokens, self.request.num_tokens, self._hashed_tokens())
        tokens = self._manager.coordinator.get_num_cacheable_tokens(tokens)
        for group, present in zip(self._groups, self._present, strict=True):
            blocks = range(self._saved_blocks[group.number], tokens // group.block_tokens)
            if not blocks or group.is_mamba:
                continue
            self._saved_blocks[group.number] = blocks.stop
            # vLLM hashes only those blocks of a window that a later hit can use.
            needs_hash = self._manager.enable_caching and not group.is_full_attention
            keys = group.keys(self.request, self.origin, blocks)
            table = group.table(self.request)[blocks.start : blocks.stop]
            for at, key, block in zip(blocks, keys, table, strict=False):
                is_wanted = not block.is_null and (block.block_hash is not None or not needs_hash)
                if is_wanted and not (at < len(present) and present[at]):
                    yield group, at, key, block

    def mamba_states(self, states: list[tuple[int, int, int]]) -> Iterator[Unsaved]:
        """vLLM moves them about in the block table, and so names the block of each."""
        for number, block, tokens in states:
            group = self._groups[number]
            at, rest = divmod(tokens - group.block_tokens, group.block_tokens)
            if block and not rest and tokens <= self._hashed_tokens():
                [key] = group.keys(self.request, self.origin, range(at, at + 1))
                yield group, at, key, self._manager.block_pool.blocks[block]

    def _hit_lengths(self, numbers: list[int]) -> Iterator[int]:
        groups, present = [self._groups[n] for n in numbers], [self._present[n] for n in numbers]
        most = min(self.request.num_tokens - 1, self._hashed_tokens())
        step = self._manager.coordinator.scheduler_block_size
        return hit_lengths(groups, present, self.have_tokens, most, step)

    def _hashed_tokens(self) -> int:
        hashed: int = len(self.request.block_hashes) * self._manager.block_pool.hash_block_size
        return min(hashed, self.origin.tokens_max)
