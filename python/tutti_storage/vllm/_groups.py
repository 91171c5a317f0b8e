"""vLLM's KV cache groups: the keys of their blocks, and which blocks a hit needs."""

import itertools
from collections.abc import Iterator
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

from ._identity import Origin


class CacheGroup:
    def __init__(self, number: int, manager: Any, block_bytes: int) -> None:
        self.number, self.block_bytes, self._manager = number, block_bytes, manager
        self.block_tokens: int = manager.block_size
        self._hashes_per_block: int = manager.block_size // manager.block_pool.hash_block_size
        self.is_full_attention = type(manager) is FullAttentionManager
        self.is_mamba = type(manager) is MambaManager

    def hashes(self, request: Any, blocks: range) -> list[bytes]:
        """Each block's last hash, which covers every token up to the block's end."""
        step = self._hashes_per_block
        return list(request.block_hashes[(blocks.start + 1) * step - 1 : blocks.stop * step : step])

    def keys(self, request: Any, origin: Origin, blocks: range) -> list[bytes]:
        tag = self.number.to_bytes(2, "little") + origin.adapter
        return [tag + block_hash for block_hash in self.hashes(request, blocks)]

    def table(self, request: Any) -> list[Any]:
        return self._manager.req_to_blocks.get(request.request_id, [])  # type: ignore[no-any-return]

    def needed(self, gpu_tokens: int, tokens: int) -> range:
        """The blocks that a hit of `tokens` loads: all, the last window's, or one Mamba state."""
        first = max(gpu_tokens, self._manager.get_num_skipped_tokens(tokens))
        return range(first // self.block_tokens, tokens // self.block_tokens)


def hit_lengths(
    groups: list[CacheGroup], present: list[list[bool]], gpu_tokens: int, tokens_max: int, step: int
) -> Iterator[int]:
    """Yields each multiple of `step` for which every group has its blocks, longest first."""
    sparse = []
    for group, found in zip(groups, present, strict=True):
        if group.is_full_attention:
            end = [*found, False].index(False, min(gpu_tokens // group.block_tokens, len(found)))
            tokens_max = min(tokens_max, end * group.block_tokens)
        else:
            sparse.append((group, [0, *itertools.accumulate(found)]))
    for tokens in range(tokens_max // step * step, gpu_tokens, -step):
        spans = ((group.needed(gpu_tokens, tokens), counts) for group, counts in sparse)
        if not sparse or all(
            counts[span.stop] - counts[span.start] == len(span) for span, counts in spans
        ):
            yield tokens
