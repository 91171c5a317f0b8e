"""Refuses, at the start, the models and settings that the connector cannot serve correctly."""

from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import (
    PrefillPrefixLMAttention,
)
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)

from .. import _vllm_plugin
from .._errors import UnsupportedError
from ._settings import Settings

_MANAGERS = (FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager, MambaManager)
_NO_CONNECTOR = "run this model without the connector"
ASYNC_INSTEAD = 'leave out "load": "layerwise"'


def unsupported(what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"TuttiConnector does not support {what}; {remedy}")


def is_full_attention(cache_config: Any) -> bool:
    """Whether one block table has every token's KV, so that vLLM can tell failed blocks apart."""
    return [group.manager_cls for group in cache_config.kv_cache_groups] == [FullAttentionManager]


def check(config: Any, cache_config: Any, settings: Settings) -> None:
    if _vllm_plugin.refusal:
        raise UnsupportedError(f"TuttiConnector cannot start: {_vllm_plugin.refusal}")
    for what, remedy in _problems(config, cache_config, settings):
        raise unsupported(what, remedy)


def _problems(config: Any, cache_config: Any, settings: Settings) -> Iterator[tuple[str, str]]:
    parallel = config.parallel_config
    if config.model_config.is_diffusion:
        yield "diffusion models, which rewrite their KV", _NO_CONNECTOR
    if config.model_config.pooler_config and not config.model_config.is_prefix_caching_supported:
        yield "pooling that needs every token of the prompt computed", _NO_CONNECTOR
    layers = config.compilation_config.static_forward_context.values()
    if any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers):
        yield "prefix language models, whose KV depends on later tokens", _NO_CONNECTOR
    if not cache_config.kv_cache_groups:
        yield "models with no KV cache", _NO_CONNECTOR
    if parallel.enable_elastic_ep:
        yield "elastic expert parallelism", "leave out --enable-elastic-ep"
    if parallel.enable_fault_tolerance:
        what = "fault tolerance, under which it would save the KV of a failed step"
        yield what, "leave out --enable-fault-tolerance"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher, whose schedulers could disagree on hits", "use mp or ray"
    for group in cache_config.kv_cache_groups:
        if group.manager_cls is MambaManager and not config.cache_config.enable_prefix_caching:
            yield "Mamba layers without prefix caching", "add --enable-prefix-caching"
        is_plain = group.prefix_cacheable and group.enable_kv_transfer and not group.host_resident
        if group.manager_cls not in _MANAGERS or not is_plain:
            yield f"this model's cache of the kind {group.manager_cls.__name__}", _NO_CONNECTOR
    # vLLM handles a failed synchronous load correctly only with one full-attention group.
    if settings.is_layerwise and not is_full_attention(cache_config):
        yield "layer-wise loads with sliding windows, Mamba or hybrid models", ASYNC_INSTEAD
