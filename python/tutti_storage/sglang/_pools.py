"""Finds the bytes of a page in each of SGLang's host pools."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from .._errors import InvalidArgumentError
from .._native import Region, Store
from . import _identity


class Pool(ABC):
    """Moves pages between one host pool and the store. A page is one value."""

    def __init__(
        self, store: Store, host: Any, name: str, config: Any, piece_sizes: list[int]
    ) -> None:
        self._store, self._host = store, host
        self._page_slots: int = l3_page_span(host)
        self.page_bytes = sum(piece_sizes)
        # Mamba's state and a draft model's heads are split over the ranks even if the KV is not.
        is_split = name == PoolName.MAMBA or isinstance(host, MambaPoolHost | MHATokenToKVPoolHost)
        share = _identity.of_rank(config, config.is_rank_replicated and not is_split)
        facts = ["layout", "dtype", "start_layer", "end_layer", "storage_format_tag"]
        shape = [type(host).__name__, *(getattr(host, fact, None) for fact in facts), piece_sizes]
        self._id = _identity.digest([name, share, shape, self._page_slots, type(self).__name__])

    def store_keys(self, generation: str, hashes: Sequence[str]) -> list[str]:
        start = f"{generation}/{self._id}/"
        return [start + page_hash for page_hash in hashes]

    def pages(self, slots: torch.Tensor | None, page_count: int) -> torch.Tensor:
        """SGLang's indices, which name a slot for each token, with a row for each page."""
        if slots is None or len(slots) != page_count * self._page_slots:
            raise InvalidArgumentError(
                f"{page_count} pages have {0 if slots is None else len(slots)} host indices; give "
                f"{self._page_slots} for each"
            )
        return slots.reshape(page_count, self._page_slots)

    @abstractmethod
    def get(self, keys: list[str], pages: torch.Tensor) -> list[bool]: ...

    @abstractmethod
    def put(self, keys: list[str], pages: torch.Tensor) -> list[bool]: ...


class ZeroCopyPool(Pool):
    """A pool that gives its pages' addresses, so that the drives read and write them in place."""

    def __init__(
        self, store: Store, host: Any, name: str, config: Any, piece_sizes: list[int]
    ) -> None:
        super().__init__(store, host, name, config, piece_sizes)
        self._piece_count = len(piece_sizes)
        # A buffer may be a view with gaps, such as padded pages, so register all of its storage.
        storages = [buffer.untyped_storage() for buffer in host.get_hybrid_pool_buffer()]
        by_address = {storage.data_ptr(): storage for storage in storages if storage.nbytes()}
        self._starts: list[int] = sorted(by_address)
        self._regions = [
            store.register(torch.empty(0, dtype=torch.uint8).set_(by_address[start]).numpy())
            for start in self._starts
        ]

    def get(self, keys: list[str], pages: torch.Tensor) -> list[bool]:
        return self._store.get(keys, self._values(pages))

    def put(self, keys: list[str], pages: torch.Tensor) -> list[bool]:
        return self._store.put(keys, self._values(pages))

    def _values(self, pages: torch.Tensor) -> list[list[list[Region]]]:
        """Each page as one part, so that its pieces share a checksum and need no padding."""
        pieces = [*map(self._piece, *_addresses_and_sizes(self._host, pages.flatten()))]
        count = self._piece_count
        return [[pieces[at : at + count]] for at in range(0, len(pieces), count)]

    def _piece(self, address: int, size: int) -> Region:
        index = bisect.bisect(self._starts, address) - 1
        offset = address - self._starts[index]
        if offset < 0 or offset + size > len(self._regions[index]):
            raise InvalidArgumentError(
                "a page is outside its host pool; give indices from the pool"
            )
        return self._regions[index][offset : offset + size]


class CopiedPool(Pool):
    """A pool whose pages SGLang can only gather into a flat tensor, and scatter from one."""

    def __init__(self, store: Store, host: Any, name: str, config: Any) -> None:
        page = host.get_data_page(0, flat=True)
        super().__init__(store, host, name, config, [page.nbytes])
        self._dtype = page.dtype

    def get(self, keys: list[str], pages: torch.Tensor) -> list[bool]:
        copies = torch.empty(len(keys), self.page_bytes, dtype=torch.uint8)
        hits = self._store.get(keys, copies)
        for slot, copy, is_hit in zip(pages[:, 0].tolist(), copies, hits, strict=True):
            if is_hit:
                self._host.set_from_flat_data_page(slot, copy.view(self._dtype))
        return hits

    def put(self, keys: list[str], pages: torch.Tensor) -> list[bool]:
        copies = [self._host.get_data_page(slot, flat=True) for slot in pages[:, 0].tolist()]
        return self._store.put(keys, [copy.contiguous() for copy in copies])


def register(store: Store, host: Any, name: str, config: Any) -> Pool:
    try:
        _, sizes = _addresses_and_sizes(host, torch.arange(l3_page_span(host)))
    except (NotImplementedError, ValueError):
        # This is how a pool says that it has no addresses in this layout, or for all its state.
        sizes = []
    if sizes:
        return ZeroCopyPool(store, host, name, config, sizes)
    return CopiedPool(store, host, name, config)


def _addresses_and_sizes(host: Any, slots: torch.Tensor) -> tuple[list[int], list[int]]:
    addresses, sizes = host.get_page_buffer_meta(slots) or ([], [])
    if addresses and isinstance(addresses[0], list):
        # A quantized pool pairs each piece with its scales.
        return [one for pair in addresses for one in pair], [one for pair in sizes for one in pair]
    return addresses, sizes
