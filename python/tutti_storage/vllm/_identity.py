"""Which weights a request's KV comes from. It lives in the engine core.

A block's hash covers its tokens, and a LoRA adapter's name and path. So after any change of weights,
the GPU's own cache has blocks that look current and are not. They must not be saved, and nor must
anything that is computed from them.
"""

import re
import secrets
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from . import _fingerprint, _weights
from ._log import logger

# A hash of an image's content, after the name of an adapter that the vision tower uses.
_CONTENT_HASH = re.compile(r"(.*:)?[0-9a-f]{64,}")
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Origin:
    """What decides a request's KV, besides its blocks' hashes."""

    model: str
    adapter: bytes
    # The hashes name the content only this far.
    tokens_max: int


class Identity:
    def __init__(self, scheduler: Any, call_workers: Callable[..., list[Any]]) -> None:
        self._scheduler, self._call_workers = scheduler, call_workers
        self.model: str | None = None
        self.changes = 0
        self._is_due, self._was_updated = True, False
        # The digest of each adapter that the workers are known to hold, by id.
        self._held: dict[int, str] = {}
        # The digest that the GPU's blocks with an adapter's name and path come from.
        self._cached: dict[tuple[str, str], str | None] = {}
        self._adapters: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        # Requests whose KV may come from two sets of weights.
        self._mixed: weakref.WeakSet[Any] = weakref.WeakSet()

    def doubt_weights(self, was_updated: bool) -> None:
        self._is_due, self._was_updated = True, self._was_updated or was_updated

    def doubt_adapters(self) -> None:
        self._held = {}

    def refresh(self) -> None:
        """Fingerprints the weights, if they may have changed. They must not be asleep."""
        if not self._is_due:
            return
        start = time.monotonic()
        digests = self._call_workers(_weights.fingerprint, self._was_updated)
        self._is_due = self._was_updated = False
        model = _fingerprint.digest(digests)[:32] if all(digests) else None
        if model != self.model:
            self.model = model
            self._invalidate(self._scheduler.requests.values())
            seconds = time.monotonic() - start
            logger.info("The model's fingerprint is %s, and took %.2f s", model, seconds)

    def admit(self, request: Any) -> Origin | None:
        """For a request that has no KV yet. `None` if its blocks are neither to be loaded nor saved."""
        adapter: str | None = ""
        if request.lora_request is not None:
            self._adapters.pop(request, None)
            self.check_adapters([request])
            adapter = self._adapters[request]
        if request not in self._mixed and (self.model is None or adapter is None):
            self._isolate(request)
        # A streaming session can keep the hash of a token that it has discarded.
        if request in self._mixed or request.resumable or self.model is None or adapter is None:
            return None
        return Origin(self.model, bytes.fromhex(adapter)[:16], self._tokens_max(request))

    def is_mixed(self, request: Any) -> bool:
        return request in self._mixed

    def has_mixed_requests(self) -> bool:
        return any(not request.is_finished() for request in self._mixed)

    def check_adapters(self, requests: Iterable[Any]) -> None:
        """Before requests run, as a worker reads an adapter's files again once it has dropped it."""
        requests = [request for request in requests if request.lora_request is not None]
        wanted = {request.lora_request.lora_int_id: request.lora_request for request in requests}
        if not wanted.keys() <= self._held.keys():
            # A worker drops the adapter that it used longest ago, which must not be a running one.
            running = (request.lora_request for request in self._scheduler.running)
            kept = {lora.lora_int_id: lora for lora in running if lora is not None}
            order = [lora for number, lora in kept.items() if number not in wanted]
            answers = self._call_workers(_weights.adapters, [*order, *wanted.values()])
            numbers = set.intersection(*map(set, answers))
            self._held = {n: _fingerprint.digest([held[n] for held in answers]) for n in numbers}
        for request in requests:
            if request.lora_request.load_inplace:
                # The workers read its files at every step, and after this check.
                self._held.pop(request.lora_request.lora_int_id, None)
        for request in requests:
            lora = request.lora_request
            current, name = self._held.get(lora.lora_int_id), (lora.lora_name, lora.lora_path)
            if (
                self._adapters.setdefault(request, current) != current
                and request not in self._mixed
            ):
                self._invalidate([request])
            if request not in self._mixed and self._cached.setdefault(name, current) != current:
                self._cached[name] = current
                self._invalidate(
                    one
                    for one, its in self._adapters.items()
                    if _name(one) == name and its != current
                )

    def empty_gpu_cache(self) -> None:
        """Makes every block that the GPU has cached unreachable. Requests keep their own."""
        pool = self._scheduler.kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})

    def _invalidate(self, requests: Iterable[Any]) -> None:
        self.changes += 1
        self.empty_gpu_cache()
        for request in list(requests):
            # One that was admitted in this step has blocks, though it counts no computed tokens yet.
            if any(self._scheduler.kv_cache_manager.get_block_ids(request.request_id)):
                self._isolate(request)

    def _isolate(self, request: Any) -> None:
        """Gives its blocks, and those that it has yet to compute, hashes that no other request has."""
        self._mixed.add(request)
        request.cache_salt = secrets.token_hex(16)
        request.block_hashes.clear()
        request.update_block_hashes()

    def _tokens_max(self, request: Any) -> int:
        """Up to the first image or sound whose id does not name its embedding."""
        config = self._scheduler.vllm_config
        media = config.model_config.multimodal_config
        for feature in request.mm_features or ():
            # vLLM then numbers them, and may hash the number together with the request's options.
            are_numbered = (
                media.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching
            )
            # An encoder in another process may have other weights.
            is_remote = config.ec_transfer_config is not None
            if are_numbered or is_remote or not _CONTENT_HASH.fullmatch(feature.identifier):
                return int(max(0, feature.mm_position.offset - config.num_hash_lookahead_tokens))
        return _NO_LIMIT


def _name(request: Any) -> tuple[str, str]:
    return request.lora_request.lora_name, request.lora_request.lora_path
