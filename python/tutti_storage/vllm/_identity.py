"""Tracks which weights each request's KV comes from, so that stale KV is never saved or served.

vLLM's block hash covers the tokens and a LoRA adapter's name and path, but no weights. So after the
weights change, the GPU's own cache has blocks that look current and are not. Neither they nor
anything computed from them may be saved. A request that has such blocks is called *mixed*.
"""

import secrets
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._vllm_media import count_hashed_items
from . import _fingerprint, _weights
from ._log import logger

_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Origin:
    """All that determines a request's KV, besides its block hashes."""

    model: str  # The fingerprint of the weights and settings.
    adapter: bytes  # The digest of its LoRA adapter, or empty.
    # Its block hashes identify the content of only this many tokens.
    tokens_max: int


class Identity:
    def __init__(self, scheduler: Any, call_workers: Callable[..., list[Any]]) -> None:
        self._scheduler, self._call_workers = scheduler, call_workers
        self.model: str | None = None
        # Goes up each time that the model or an adapter is found to have changed.
        self.generation = 0
        self._needs_fingerprint, self._was_updated = True, False
        # The digest of each adapter that the workers are known to hold, by id.
        self._worker_adapters: dict[int, str] = {}
        # By name and path, the digest of the adapter that computed the GPU's cached blocks.
        self._gpu_adapters: dict[tuple[str, str], str | None] = {}
        self._request_adapters = weakref.WeakKeyDictionary[Any, str | None]()
        # Requests whose KV may come from two sets of weights.
        self._mixed: weakref.WeakSet[Any] = weakref.WeakSet()

    def suspect_weights(self, was_updated: bool) -> None:
        self._needs_fingerprint, self._was_updated = True, self._was_updated or was_updated

    def suspect_adapters(self) -> None:
        self._worker_adapters = {}

    def refresh(self) -> None:
        """Fingerprints the weights if they may have changed. The workers must be awake."""
        if not self._needs_fingerprint:
            return
        start = time.monotonic()
        digests = self._call_workers(_weights.fingerprint, self._was_updated)
        self._needs_fingerprint = self._was_updated = False
        model = _fingerprint.digest(digests)[:32] if all(digests) else None
        if model != self.model:
            self.model = model
            self._invalidate(self._scheduler.requests.values())
            seconds = time.monotonic() - start
            logger.info("The model's fingerprint is %s, and took %.2f s", model, seconds)

    def admit(self, request: Any) -> Origin | None:
        """The origin of a request that has no KV yet, or `None` if it must not load or save."""
        adapter: str | None = ""
        if request.lora_request is not None:
            self._request_adapters.pop(request, None)
            self.check_adapters([request])
            adapter = self._request_adapters[request]
        if request not in self._mixed and (self.model is None or adapter is None):
            self._isolate(request)
        # A streaming (`resumable`) session can keep the hash of a token that it has discarded.
        if request in self._mixed or request.resumable or self.model is None or adapter is None:
            return None
        return Origin(self.model, bytes.fromhex(adapter)[:16], self._tokens_max(request))

    def is_mixed(self, request: Any) -> bool:
        return request in self._mixed

    def has_mixed_requests(self) -> bool:
        return any(not request.is_finished() for request in self._mixed)

    def check_adapters(self, requests: Iterable[Any]) -> None:
        """Call it before requests run: a worker that dropped an adapter rereads its files."""
        requests = [request for request in requests if request.lora_request is not None]
        wanted = {request.lora_request.lora_int_id: request.lora_request for request in requests}
        if not wanted.keys() <= self._worker_adapters.keys():
            # Touch the running adapters too, as a worker evicts the least recently used one.
            running = (request.lora_request for request in self._scheduler.running)
            kept = {lora.lora_int_id: lora for lora in running if lora is not None}
            order = [lora for lora_id, lora in kept.items() if lora_id not in wanted]
            by_worker = self._call_workers(_weights.adapters, [*order, *wanted.values()])
            ids = set.intersection(*map(set, by_worker))
            self._worker_adapters = {
                lora_id: _fingerprint.digest([held[lora_id] for held in by_worker])
                for lora_id in ids
            }
        for request in requests:
            if request.lora_request.load_inplace:
                # The workers reread it at every step, after this check, so its digest is unknown.
                self._worker_adapters.pop(request.lora_request.lora_int_id, None)
        for request in requests:
            lora = request.lora_request
            current, name = self._worker_adapters.get(lora.lora_int_id), _adapter_name(request)
            if (
                self._request_adapters.setdefault(request, current) != current
                and request not in self._mixed
            ):
                self._invalidate([request])
            if (
                request not in self._mixed
                and self._gpu_adapters.setdefault(name, current) != current
            ):
                self._gpu_adapters[name] = current
                self._invalidate(
                    other
                    for other, digest in self._request_adapters.items()
                    if _adapter_name(other) == name and digest != current
                )

    def empty_gpu_cache(self) -> None:
        """Makes every block that the GPU has cached unreachable. Requests keep their own."""
        pool = self._scheduler.kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})

    def _invalidate(self, requests: Iterable[Any]) -> None:
        self.generation += 1
        self.empty_gpu_cache()
        for request in list(requests):
            # Test for blocks, as a request admitted in this step has some but no computed tokens.
            if any(self._scheduler.kv_cache_manager.get_block_ids(request.request_id)):
                self._isolate(request)

    def _isolate(self, request: Any) -> None:
        """Marks a request as mixed, and salts its hashes so that no other request hits its KV."""
        self._mixed.add(request)
        request.cache_salt = secrets.token_hex(16)
        request.block_hashes.clear()
        request.update_block_hashes()

    def _tokens_max(self, request: Any) -> int:
        """The tokens before the first image or sound whose id does not determine its embedding."""
        if others := (request.mm_features or ())[count_hashed_items(request) :]:
            lookahead = self._scheduler.vllm_config.num_hash_lookahead_tokens
            return int(max(0, others[0].mm_position.offset - lookahead))
        return _NO_LIMIT


def _adapter_name(request: Any) -> tuple[str, str]:
    return request.lora_request.lora_name, request.lora_request.lora_path
