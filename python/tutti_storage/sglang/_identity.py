"""What decides a page's bytes, besides its tokens and the weights.

It is part of every key, so a change to what is hashed makes all stored pages miss.
"""

import functools
import hashlib
import json
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sglang
import torch
from huggingface_hub import try_to_load_from_cache
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.runtime_context import get_context, get_parallel, process_model_config
from sglang.srt.server_args import ServerArgs

# These groups of server arguments are hashed whole, so one that SGLang adds can only cost hits.
_GROUPS = {"model", "spec", "mm", "exec.kernel", "exec.mamba", "exec.dllm", "exec.deterministic"}
# Members of those groups that do not affect the KV. Many differ from one node to the next.
_IGNORED = re.compile(
    "remote_instance_.*|weight_loader_.*|weight_cache_.*|modelexpress_config|download_dir"
    "|engine_info_bootstrap_port|model_loader_extra_config|delete_ckpt_after_loading"
    "|sampling_backend|grammar_backend|speculative_ngram_.*|spec_trace_dir|int8_mamba_ckpt_size"
    "|allowed?_.*media.*|media_url_.*|mm_.*_worker_num|mm_preprocess_cache_size_mb"
    "|limit_mm_data_per_request|mm_feature_transport"
)
_OTHER_ARGUMENTS = {
    "weight_version",
    "page_size",
    "c128_page_size",
    "disable_hybrid_swa_memory",
    "enable_page_major_kv_layout",
    "enable_unified_memory",
    "enable_encoder_swa_bounded_replay",
    "enable_decoder_swa_bounded_replay",
    "enable_mis",
    "enable_prefill_cp",
    "cp_strategy",
    "cp_kv_layout",
    "enable_cp_tp_group_sharing",
    "enable_dsa_cache_layer_split",
    "lora_target_modules",
    "kt_weight_path",
    "kt_method",
    "kt_max_deferred_experts_per_token",
}
# SGLang takes some of the KV's formats, and the split of its layers, from the environment.
_VARIABLES = re.compile(
    "SGLANG_(?!DISAGG).*(KV|ROPE|DTYPE|LAYOUT|SHUFFLE|FP8|FP4|QUANT|PARTITION).*"
)


@dataclass(frozen=True)
class Server:
    """What the ranks that split one request's attention heads agree on."""

    settings_digest: str
    # No other server has this id, and neither does this one after a restart.
    random_id: str
    # Whether no lower rank is on this node, and so has this rank's drives.
    is_first_on_node: bool


@functools.cache
def of_server() -> Server:
    """The first call waits for the other ranks, so they must all make it, as the server starts."""
    node = get_parallel().node_rank
    ranks, rank = [(_settings_digest(), secrets.token_hex(16), node)], 0
    if (
        torch.distributed.is_initialized()
        and (group := get_parallel().attn_tp_group).world_size > 1
    ):
        ranks, rank = group.all_gather_object(ranks[0]), group.rank_in_group
    settings_digest, random_id, _ = ranks[0]
    return Server(settings_digest, random_id, all(other != node for *_, other in ranks[:rank]))


def of_rank(config: Any, is_replicated: bool) -> list[object]:
    """Names a rank's share of a pool. Data-parallel replicas have the same shares."""
    heads = None if is_replicated else [config.tp_rank, config.tp_size]
    layers, context = [config.pp_rank, config.pp_size], [config.attn_cp_rank, config.attn_cp_size]
    return [config.model_name, heads, layers, context]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()[:32]


def _settings_digest() -> str:
    arguments = {
        name: get_context().config_leaf(name)
        for name, group in namespace_of(ServerArgs).items()
        if name in _OTHER_ARGUMENTS or (group in _GROUPS and not _IGNORED.fullmatch(name))
    }
    variables = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    model = process_model_config()
    commit = _hub_commit(model.model_path, model.revision)
    return digest([sglang.__version__, arguments, variables, model.hf_config, commit, model.dtype])


def _hub_commit(model_path: str, revision: str | None) -> str | None:
    """A branch on the Hub can move to other weights while every argument stays the same."""
    try:
        file = try_to_load_from_cache(model_path, "config.json", revision=revision)
    except ValueError:
        # It is a directory or a URL.
        return None
    return os.path.basename(os.path.dirname(file)) if isinstance(file, str) else None


def _canonical(value: Any) -> object:
    """Converts a config to JSON values that are the same in every process."""
    if hasattr(value, "to_dict"):
        return _canonical(value.to_dict())
    if isinstance(value, Mapping):
        return [[str(key), _canonical(value[key])] for key in sorted(value, key=str)]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return repr(value)
