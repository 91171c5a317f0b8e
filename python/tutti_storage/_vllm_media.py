"""Tells the engine core which of a request's images and sounds vLLM has hashed by their content.

The core cannot tell by itself: a client may choose an item's id, and vLLM then hashes that id
whenever the item has options. So the front end, which did the hashing, sends a count with the
request. An item from anywhere else, such as vLLM's Rust front end, is never counted.

The front end also renames the items that it does not count. One might otherwise have the id of a
hashed item, which would then be given its embedding or its KV from vLLM's own caches.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

# A key of a rendered prompt, and then a trace header, which no client can set.
_CONTENT_HASHES = "tutti-content-hashes"


def count_hashed_items(request: Any) -> int:
    """In the engine core, how many of the request's first items have a hash of their content."""
    return int((request.trace_headers or {}).get(_CONTENT_HASHES, 0))


def wrap_front_end() -> None:
    from vllm.renderers.base import BaseRenderer
    from vllm.utils.jsontree import json_iter_leaves
    from vllm.v1.engine.input_processor import InputProcessor

    render, process = BaseRenderer._process_multimodal, InputProcessor.process_inputs

    @functools.wraps(render)
    def render_and_note(self: Any, prompt: Any, mm_data: Any, mm_uuids: Any, **options: Any) -> Any:
        rendered = render(self, prompt, mm_data, mm_uuids, **options)
        # Some models reorder their items, so one id puts every hash in doubt.
        if _names_tutti(self.config) and not _has_ids(self.config, mm_data, mm_uuids or {}):
            rendered[_CONTENT_HASHES] = set(json_iter_leaves(dict(rendered["mm_hashes"])))
        return rendered

    @functools.wraps(process)
    def process_and_label(self: Any, request_id: str, prompt: Any, *rest: Any, **more: Any) -> Any:
        request = process(self, request_id, prompt, *rest, **more)
        # An encoder in another process may have other weights, and knows the items by their ids.
        is_encoder_local = self.vllm_config.ec_transfer_config is None
        if request.mm_features and is_encoder_local and _names_tutti(self.vllm_config):
            _label_items(
                request, prompt.get(_CONTENT_HASHES, ()) if isinstance(prompt, dict) else ()
            )
        return request

    BaseRenderer._process_multimodal = render_and_note
    InputProcessor.process_inputs = process_and_label


def _label_items(request: Any, content_hashes: Collection[str]) -> None:
    is_hashed = [item.mm_hash in content_hashes for item in request.mm_features]
    count = {_CONTENT_HASHES: str([*is_hashed, False].index(False))}
    request.trace_headers = {**(request.trace_headers or {}), **count}
    for item in request.mm_features:
        if item.mm_hash not in content_hashes and not item.mm_hash.startswith("uuid:"):
            item.identifier = f"unverified:{item.identifier}"


def _names_tutti(config: Any) -> bool:
    transfer = config.kv_transfer_config
    return transfer is not None and bool(transfer.has_connector("TuttiConnector"))


def _has_ids(config: Any, items: Mapping[str, Any], uuids: Mapping[str, Any]) -> bool:
    """Whether vLLM knows any of these items by an id, and not by its content."""
    from PIL.Image import Image
    from vllm.multimodal.hasher import _get_image_id_bytes
    from vllm.utils.jsontree import json_iter_leaves

    # With both of its caches off, vLLM numbers the items.
    has_processor_cache = config.model_config.multimodal_config.mm_processor_cache_gb != 0
    if not (has_processor_cache or config.cache_config.enable_prefix_caching):
        return True
    media = (getattr(item, "media", item) for item in json_iter_leaves(dict(items)))
    has_exif_ids = any(isinstance(one, Image) and _get_image_id_bytes(one) for one in media)
    return has_exif_ids or any(uuid is not None for uuid in json_iter_leaves(dict(uuids)))
