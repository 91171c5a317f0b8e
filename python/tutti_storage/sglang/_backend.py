"""SGLang's `HiCacheStorage`, on a store."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from .._errors import Error, UnsupportedError
from . import _identity, _metrics, _pools, _settings, _updates
from ._lookup import Lookup

# The prefix of the store's namespace, so that values under another key scheme are never found.
_KEY_SCHEME = "sglang-1"
_log = logging.getLogger("tutti_storage")
_T = TypeVar("_T")


class TuttiHiCache(HiCacheStorage):  # type: ignore[misc]
    """Keeps one rank's pages in a `Store`, which other ranks and servers may share.

    Any thread may call it. A failure of the store is logged, and costs only hits.
    """

    # Makes every rank save its own heads of a draft model, even if one rank saves the MLA pages.
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _options: object = None) -> None:
        settings = _settings.read(config.extra_config or {})
        _check_whole_pages(config)
        self._config = config
        self._generations = _updates.watch()
        server = _identity.of_server()
        # SGLang has only rank 0 save MLA pages, but ranks on other nodes cannot read its drives.
        self.requires_rank_local_backup = server.is_first_on_node
        # SGLang reads this key once it has made the backend, and without it copies every page.
        self._is_zero_copy = bool(config.extra_config.setdefault("interface_v1", 1))
        self._namespace = f"{_KEY_SCHEME}:{settings.namespace}:{server.settings_digest}"
        self._store = settings.open_store(self._namespace)
        self._lookup = Lookup(self._store, has_remote=settings.remote is not None)
        self._pools: dict[str, _pools.Pool] = {}
        self._transfers = _metrics.Transfers(config.enable_storage_metrics)
        self._last_failure: type[Error] | None = None
        self._closed = threading.Event()
        if config.enable_storage_metrics and server.is_first_on_node:
            _metrics.export_statistics(self._store, settings.path[0], self._closed)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        register = _pools.register if self._is_zero_copy else _pools.CopiedPool
        self._pools[PoolName.KV] = register(self._store, mem_pool_host, PoolName.KV, self._config)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if (name := str(host_pool_name)) not in self._pools:
            self._pools[name] = _pools.register(self._store, host_pool, name, self._config)

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return int(self.batch_exists_v2(keys).kv_hit_pages)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        def look_up(generation: str) -> PoolTransferResult:
            def keys_of(name: str) -> list[str]:
                return self._pools[name].store_keys(generation, keys)

            if self._pools[PoolName.KV].page_bytes:
                kv_pages = self._lookup.leading_hits(keys_of(PoolName.KV))
            else:
                # DeepSeek V4's main pool only numbers the pages, and the others have their bytes.
                kv_pages = len(keys) if pool_transfers else 0
            return self._lookup.restorable(kv_pages, pool_transfers or [], keys_of)

        return self._attempt(look_up, PoolTransferResult(0, {}, []))

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._get_pages(PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._set_pages(PoolName.KV, keys, host_indices)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return _by_pool(transfers, self._get_pages)

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return _by_pool(transfers, self._set_pages)

    def clear(self) -> None:
        """Drops this model's pages from this node's drives, and stops sharing pages with others."""
        self._generations.advance()
        self._store._forget(self._namespace)

    def get_stats(self) -> Any:
        return self._transfers.take()

    def close(self) -> None:
        self._closed.set()
        self._store.close()

    # With `"interface_v1": 0`, SGLang copies each page of its main pool, and makes these calls.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(
        self, key: str, target_location: Any = None, target_sizes: object = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: object = None
    ) -> bool:
        return self.batch_set([key], [value])

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: object = None
    ) -> list[torch.Tensor | None]:
        self._check_copies()
        pages = target_locations or [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
        hits = self._get(self._pools[PoolName.KV], keys, lambda ours: self._store.get(ours, pages))
        return [page if is_hit else None for page, is_hit in zip(pages, hits, strict=True)]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        def put(ours: list[str], indices: list[int]) -> list[bool]:
            return self._store.put(ours, [values[index].contiguous() for index in indices])

        self._check_copies()
        return all(self._set(self._pools[PoolName.KV], keys, put))

    def _check_copies(self) -> None:
        if self._is_zero_copy:
            raise UnsupportedError(
                "a copied page has another byte order than the pages that this backend stores; "
                'call batch_get_v1 and batch_set_v1, or set "interface_v1": 0'
            )

    def _get_pages(self, name: str, hashes: list[str], slots: torch.Tensor | None) -> list[bool]:
        pool = self._pools[name]
        return self._get(pool, hashes, lambda keys: pool.get(keys, pool.pages(slots, len(hashes))))

    def _set_pages(self, name: str, hashes: list[str], slots: torch.Tensor | None) -> list[bool]:
        def put(keys: list[str], indices: list[int]) -> list[bool]:
            pages = pool.pages(slots, len(hashes))
            return pool.put(keys, pages if len(indices) == len(hashes) else pages[indices])

        pool = self._pools[name]
        return self._set(pool, hashes, put)

    def _get(
        self, pool: _pools.Pool, hashes: list[str], get: Callable[[list[str]], list[bool]]
    ) -> list[bool]:
        def load(generation: str) -> list[bool]:
            started = time.perf_counter()
            hits = get(pool.store_keys(generation, hashes))
            self._transfers.record("prefetch", sum(hits), pool.page_bytes, started)
            return hits

        if not hashes or not pool.page_bytes:
            return [True] * len(hashes)
        return self._attempt(load, [False] * len(hashes), for_load=True)

    def _set(
        self,
        pool: _pools.Pool,
        hashes: list[str],
        put: Callable[[list[str], list[int]], list[bool]],
    ) -> list[bool]:
        """`put` gets the store's key, and the index in `hashes`, of each absent page."""

        def save(generation: str) -> list[bool]:
            started, keys = time.perf_counter(), pool.store_keys(generation, hashes)
            # A key determines its value, and a second put would hide the page until it ended.
            results = self._store.contains(keys, remote=False)
            if absent := [index for index, is_stored in enumerate(results) if not is_stored]:
                written = put([keys[index] for index in absent], absent)
                self._transfers.record("backup", sum(written), pool.page_bytes, started)
                for index, is_written in zip(absent, written, strict=True):
                    results[index] = is_written
            return results

        if not hashes or not pool.page_bytes:
            return [True] * len(hashes)
        return self._attempt(save, [False] * len(hashes))

    def _attempt(self, call: Callable[[str], _T], miss: _T, *, for_load: bool = False) -> _T:
        """Makes `call` in the current generation. Gives `miss` if there is none, or it fails."""
        if (generation := self._generations.current(for_load=for_load)) is None:
            return miss
        try:
            result = call(generation)
        except Error as error:
            if type(error) is not self._last_failure:
                _log.warning("SGLang's pages miss or are not saved: %s", error)
            self._last_failure = type(error)
            return miss
        self._last_failure = None
        return result


def _by_pool(
    transfers: Sequence[PoolTransfer], move: Callable[[str, list[str], Any], list[bool]]
) -> dict[str, list[bool]]:
    results: dict[str, list[bool]] = {}
    for one in transfers:
        # A pool may come in several transfers.
        results.setdefault(one.name, []).extend(move(one.name, one.keys or [], one.host_indices))
    return results


def _check_whole_pages(config: HiCacheStorageConfig) -> None:
    """SGLang 1.0.1 refuses these for a dynamic backend itself, but a later one may not."""
    unsupported = {
        "--hicache-storage-key-scheme unified": config.unified_suffixes
        or config.unified_pool_plans,
        "--dcp-size": config.dcp_size > 1,
        "--enable-kv-cache-sharding": config.kv_sharded_store,
    }
    for argument, is_used in unsupported.items():
        if is_used:
            raise UnsupportedError(f"TuttiHiCache does not work with `{argument}`; leave it out")
