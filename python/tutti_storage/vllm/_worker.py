"""A worker's side: it moves its shard of each block between its KV cache and its node's store."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vllm.distributed.parallel_state import get_node_count

from .._errors import DeviceError, Error
from .._native import PagedCache, Pending, Runtime, Store, Transfer
from . import _fingerprint, _layout, _old_stores
from ._layerwise import STALL_SECONDS, LayerwiseLoads
from ._log import logger
from ._messages import (
    Blocks,
    Chain,
    Load,
    LoadResult,
    Plan,
    Rank,
    Results,
    Save,
    SaveResult,
    Upload,
    shard_keys,
    this_node,
)
from ._settings import Settings
from ._support import is_full_attention, unsupported

# Blocks that stay unreadable this long are deleted. This many such loads are tracked.
_OUTAGE_SECONDS_MAX, _UNREADABLE_LOADS_MAX = 60.0, 1024
# How long a reset or a sleep waits for the saves in flight.
_DRAIN_SECONDS = 2.0


@dataclass
class _ActiveLoad:
    load: Load
    transfers: list[tuple[Blocks, Transfer]]
    started: float
    # When it last moved any bytes, and how many it had moved by then.
    progress: tuple[float, int]
    is_abandoned: bool = False

    def moved_bytes(self) -> int:
        return sum(transfer.moved_bytes() for _, transfer in self.transfers)


class Worker:
    def __init__(self, settings: Settings, config: Any, cache_config: Any) -> None:
        self._settings, self._cache_config = settings, cache_config
        parallel = config.parallel_config
        rank = parallel.rank % parallel.world_size
        # Pipeline stages can differ in their number of replicas, so a quotient would not be unique.
        self._rank, self._shard = rank, rank - rank % cache_config.kv_tp_replicas
        self._is_saver = True
        try:
            # Only a config can name a backend that ranks cannot share, which takes a runtime to tell.
            runtime = Runtime(settings.paths) if settings.is_config() else None
            self._store = self._open(runtime, parallel)
        except Error as error:
            raise type(error)(f"TuttiConnector's `path`, {settings.location}: {error}") from None
        if rank == 0 and parallel.data_parallel_index == 0:
            _old_stores.report(runtime, settings)
            logger.info("Opened the store `%s` in %s", settings.name, ", ".join(settings.paths))
        self._can_report_blocks = is_full_attention(cache_config)
        # vLLM frees a block once its step has ended, when a drafter may still be writing to it.
        self._loads_wait_for_stream = config.speculative_config is not None
        self._layers: dict[int, dict[str, Any]] = {}
        self._caches: dict[int, PagedCache] = {}
        self._layout_digest = ""
        self.layerwise: LayerwiseLoads | None = None
        self._loads: list[_ActiveLoad] = []
        self._busy_until = 0.0
        self._saves: dict[int, Transfer] = {}
        self._downloads: dict[int, list[Pending]] = {}
        self._failed_blocks: set[int] = set()
        # By a load's first key, the time since which every try has met I/O errors.
        self._unreadable_since: dict[bytes, float] = {}
        self._results = Results()
        self._is_dropping_saves = False
        # A delete waits for the process that owns the store, so it must not run in a step.
        self._deletes = ThreadPoolExecutor(1, "tutti-deletes")

    def _open(self, runtime: Runtime | None, parallel: Any) -> Store:
        settings = self._settings
        if runtime is None or Store._can_share(runtime, settings.name, settings.scheme):
            name, shares = settings.name, max(parallel.nnodes, get_node_count())
        elif parallel.data_parallel_index == 0 and parallel.data_parallel_size == 1:
            name, shares = f"{settings.name}-rank{self._rank}", parallel.world_size
        else:
            what = "data parallelism on a backend that only one process can write"
            raise unsupported(what, "use directories, with no erasure coding or passthrough")
        capacity = settings.capacity_bytes and settings.capacity_bytes // shares
        return Store._for_server(
            runtime or settings.paths,
            capacity,
            name=name,
            scheme=settings.scheme,
            ttl=settings.ttl_seconds,
            admission_gate=settings.has_admission_gate,
            read_only=settings.is_read_only,
            keep_capacity=not settings.saves,
            for_engine=True,
            remote=settings.remote,
            remote_ttl=settings.remote_ttl_seconds,
        )

    def register(self, tensors: dict[str, Any]) -> None:
        self._layers = _layout.pages(self._cache_config, tensors)
        self._layout_digest = _fingerprint.digest(_layout.describe(self._cache_config, tensors))
        # Register the largest pages first, so that other groups share their staging buffers.
        for group in sorted(self._layers, key=lambda group: -max(self._page_bytes(group))):
            self._caches[group] = self._store.register_pages(self._layers[group].values())
        if self._settings.is_layerwise:
            self.layerwise = LayerwiseLoads(list(self._layers[0]))

    def _page_bytes(self, group: int) -> list[int]:
        return [pages.shape[1] for pages in self._layers[group].values()]

    def close(self) -> None:
        self.drain(finish=True)
        self._deletes.shutdown(cancel_futures=True)
        self._store.close()

    # What the engine core calls between steps.

    def describe(self) -> tuple[Rank, str]:
        """This worker's rank, and a digest of how its pages are laid out."""
        block_bytes = {group: sum(self._page_bytes(group)) for group in self._layers}
        addresses = tuple(self._store._addresses())
        rank = Rank(self._rank, self._shard, this_node(), self._store._id(), addresses, block_bytes)
        return rank, self._layout_digest

    def set_savers(self, ranks: list[int]) -> None:
        self._is_saver = self._rank in ranks

    def drain(self, finish: bool, more: Sequence[Save] = ()) -> Results:
        """Starts `more`, then ends every save. With `finish`, they get time before the cancel."""
        for save in more:
            self._start_save(save)
        deadline = time.monotonic() + finish * _DRAIN_SECONDS
        for transfer in self._saves.values():
            with contextlib.suppress(TimeoutError):
                transfer.results(max(0, deadline - time.monotonic()))
            transfer.cancel()
            transfer.results()
        self._poll_saves()
        saves, self._results.saves = self._results.saves, []
        return Results(saves=saves)

    def upload(self, uploads: list[Upload]) -> None:
        for upload in uploads:
            for keys, value_bytes in self._own_chains(upload.chains):
                self._store._upload(upload.namespace, keys, value_bytes)

    def clear(self, namespace: str) -> bool:
        try:
            self._store._forget(namespace)
        except Error as error:
            logger.error("Cannot empty the store: %s", error)
            return False
        return True

    def abandon_loads(self) -> None:
        """Cancels loads without failing their blocks, which may be another request's by then."""
        for loading in self._loads:
            loading.is_abandoned = True
        self._failed_blocks.clear()
        self.cancel_all()

    def cancel_all(self) -> None:
        """Cancels every transfer, and returns once nothing touches the KV cache."""
        for transfer in [*self._load_transfers(), *self._saves.values()]:
            transfer.cancel()
            transfer.results()

    # What vLLM calls in a step.

    def start_step(self, plan: Plan) -> None:
        for number in plan.cancelled:
            if transfer := self._saves.get(number):
                transfer.cancel()
        for load in plan.loads:
            self._start_load(load)
        for save in plan.saves:
            self._start_save(save)
        for download in plan.downloads:
            self._downloads[download.number] = [
                self._store._submit_download(download.namespace, keys, value_bytes)
                for keys, value_bytes in self._own_chains(download.chains)
            ]
        self.upload(plan.uploads)
        if self.layerwise:
            self.layerwise.start(self._load_transfers())

    def end_forward(self) -> None:
        if self.layerwise and not self.layerwise.finish():
            for loading in self._loads:
                self._failed_blocks.update(loading.load.blocks[0].block_ids)

    def poll(self) -> tuple[set[str], set[str]]:
        """The requests whose async loads have ended, and those of them to be recomputed whole."""
        self._poll_saves()
        for number, transfers in list(self._downloads.items()):
            if all(transfer.done() for transfer in transfers):
                del self._downloads[number]
                self._results.downloads.append(number)
        finished, failed, now = set(), set(), time.monotonic()
        for loading in list(self._loads):
            if all(transfer.done() for _, transfer in loading.transfers):
                finished.add(loading.load.request_id)
                if not self._end_load(loading) and not self._can_report_blocks:
                    failed.add(loading.load.request_id)
        self._cancel_stalled_loads(now)
        return (set(), set()) if self.layerwise else (finished, failed)

    def take_failed_blocks(self) -> set[int]:
        blocks, self._failed_blocks = self._failed_blocks, set()
        return blocks if self._can_report_blocks else set()

    def take_results(self) -> Results | None:
        if not (self._results.loads or self._results.saves or self._results.downloads):
            return None
        results, self._results = self._results, Results()
        return results

    def _own_chains(self, chains: list[Chain]) -> Iterator[tuple[list[bytes], int | None]]:
        """This rank's keys of each chain, and the size of their values if they share objects."""
        for chain in chains:
            if self._is_saver and chain.group in self._caches:
                value_bytes = sum(self._page_bytes(chain.group)) if chain.is_whole else None
                yield shard_keys(self._shard, chain.keys), value_bytes

    def _load_transfers(self) -> list[Transfer]:
        return [transfer for loading in self._loads for _, transfer in loading.transfers]

    def _start_load(self, load: Load) -> None:
        by_layer, transfers = self.layerwise is not None, []
        for blocks in load.blocks:
            if cache := self._caches.get(blocks.group):
                transfer = cache.in_namespace(load.namespace).submit_get(
                    shard_keys(self._shard, blocks.keys),
                    blocks.block_ids,
                    by_layer=by_layer,
                    # vLLM may have just queued the zeroing of a synchronous load's blocks.
                    after_stream=by_layer or self._loads_wait_for_stream,
                )
                transfers.append((blocks, transfer))
        now = time.monotonic()
        self._loads.append(_ActiveLoad(load, transfers, now, (now, 0)))

    def _end_load(self, loading: _ActiveLoad) -> bool:
        block_ids = (block_id for blocks, _ in loading.transfers for block_id in blocks.block_ids)
        failed = self._failed_blocks.intersection(block_ids)
        for blocks, transfer in [] if loading.is_abandoned else loading.transfers:
            results = transfer.results()
            pairs = zip(blocks.block_ids, results, strict=True)
            failed.update(block_id for block_id, hit in pairs if hit is not True)
            self._delete_unreadable(loading.load.namespace, blocks, results)
        self._failed_blocks |= failed
        seconds = max((transfer.elapsed() for _, transfer in loading.transfers), default=0)
        ended, busy_since = loading.started + seconds, max(self._loads[0].started, self._busy_until)
        self._busy_until = max(ended, self._busy_until)
        self._loads.remove(loading)
        request_id, moved = loading.load.request_id, loading.moved_bytes()
        result = LoadResult(request_id, not failed, moved, seconds, max(0, ended - busy_since))
        self._results.loads.append(result)
        return not failed

    def _delete_unreadable(
        self, namespace: str, blocks: Blocks, results: list[bool | Error]
    ) -> None:
        """Deletes blocks that met I/O errors, so that their recomputed copies can be saved.

        If nothing could be read, the drive may be away only for a moment, and would refuse the
        saves too. Then the blocks are kept until the same load has failed for
        `_OUTAGE_SECONDS_MAX`.
        """
        pairs = zip(blocks.keys, results, strict=True)
        keys = [key for key, result in pairs if isinstance(result, DeviceError)]
        first = b"".join(blocks.keys[:1])
        if not keys or not self._settings.saves:
            self._unreadable_since.pop(first, None)
            return
        now = time.monotonic()
        since = self._unreadable_since.setdefault(first, now)
        if len(self._unreadable_since) > _UNREADABLE_LOADS_MAX:
            del self._unreadable_since[next(iter(self._unreadable_since))]
        if True in results or now - since >= _OUTAGE_SECONDS_MAX:
            self._unreadable_since.pop(first, None)
            self._deletes.submit(self._store._delete_in, namespace, shard_keys(self._shard, keys))

    def _cancel_stalled_loads(self, now: float) -> None:
        """Loads queue behind each other, so they count as stalled only if none of them moves."""
        for loading in self._loads:
            if (moved := loading.moved_bytes()) != loading.progress[1]:
                loading.progress = now, moved
        if not self._loads:
            return
        moved_at = [one.progress[0] for one in self._loads if one.progress[1]]
        if now - max(self._loads[0].started, self._busy_until, *moved_at) > STALL_SECONDS:
            logger.warning("No load has moved for %d s, so they are recomputed", STALL_SECONDS)
            for transfer in self._load_transfers():
                transfer.cancel()

    def _start_save(self, save: Save) -> None:
        if self._is_saver and (cache := self._caches.get(save.blocks.group)):
            keys = shard_keys(self._shard, save.blocks.keys)
            cache = cache.in_namespace(save.namespace)
            self._saves[save.number] = cache.submit_put(keys, save.blocks.block_ids, replace=False)
        else:
            self._results.saves.append(SaveResult(save.number, [], 0, 0))

    def _poll_saves(self) -> None:
        for number in [number for number, transfer in self._saves.items() if transfer.done()]:
            transfer = self._saves.pop(number)
            results = transfer.results()
            dropped = [index for index, result in enumerate(results) if result is not True]
            if dropped and not self._is_dropping_saves:
                logger.warning("Dropping saves until the drives keep up: %s", results[dropped[0]])
            self._is_dropping_saves = bool(dropped)
            result = SaveResult(number, dropped, transfer.moved_bytes(), transfer.elapsed())
            self._results.saves.append(result)
