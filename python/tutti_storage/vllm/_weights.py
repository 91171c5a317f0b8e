"""The RPCs that the engine core makes on each worker, to learn which model it holds."""

import secrets
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.parallel_state import get_ep_group

from . import _fingerprint


@dataclass
class _Digests:
    settings: str
    # For experts spread over data-parallel replicas: this worker's digest, and that of all of them.
    own: str | None = None
    combined: str | None = None


_worker_digests: weakref.WeakKeyDictionary[Any, _Digests] = weakref.WeakKeyDictionary()
_adapter_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(worker: Any, was_updated: bool) -> str | None:
    """The digest of the worker's settings and weights, or `None` in the middle of an update."""
    config, is_start = worker.vllm_config, worker not in _worker_digests
    if is_start:
        _worker_digests[worker] = _Digests(_fingerprint.of_settings(config))
    digests = _worker_digests[worker]
    if worker.has_incomplete_weight_update():
        return None
    models = [
        model for model in (worker.get_model(), worker.get_draft_model()) if model is not None
    ]
    if (weights := _fingerprint.of_models(models)) is None:
        return None
    own = _fingerprint.digest([digests.settings, weights])
    if config.parallel_config.data_parallel_size == 1 or not config.model_config.is_moe:
        return own
    if is_start:
        group = get_ep_group()
        everyone = [None] * group.world_size
        torch.distributed.all_gather_object(everyone, own, group=group.cpu_group)
        digests.combined = _fingerprint.digest(everyone)
    elif was_updated or own != digests.own:
        # Replicas do not get here together, so a gather could deadlock. A random digest is just as
        # safe, and only stops them from sharing blocks.
        digests.combined = secrets.token_hex(32)
    digests.own = own
    return digests.combined


def adapters(worker: Any, wanted: list[Any]) -> dict[int, str]:
    """Loads LoRA adapters as a step would, and returns the digest of each one in memory, by id."""
    for request in wanted:
        try:
            worker.add_lora(request)
        except Exception:  # noqa: BLE001, S112
            # The step that needs the adapter will meet the same error, and vLLM reports it then.
            continue
    held = worker.model_runner.lora_manager._adapter_manager.list_adapters()
    for adapter in held.values():
        if adapter not in _adapter_digests:
            _adapter_digests[adapter] = _fingerprint.of_adapter(adapter, worker.vllm_config)
    return {number: _adapter_digests[adapter] for number, adapter in held.items()}
