"""The calls that the engine core makes on each worker, to learn which model it holds."""

import secrets
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.parallel_state import get_ep_group

from . import _fingerprint


@dataclass
class _Known:
    settings: str
    # With experts spread over data-parallel replicas: this worker's digest, and that of them all.
    own: str | None = None
    everyone: str | None = None


_workers: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
_adapters: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(worker: Any, was_updated: bool) -> str | None:
    """`None` while an update is incomplete."""
    config, is_start = worker.vllm_config, worker not in _workers
    known = _workers[worker] = _workers.get(worker) or _Known(_fingerprint.of_settings(config))
    if worker.has_incomplete_weight_update():
        return None
    models = [
        model for model in (worker.get_model(), worker.get_draft_model()) if model is not None
    ]
    if (weights := _fingerprint.of_models(models)) is None:
        return None
    own = _fingerprint.digest([known.settings, weights])
    if config.parallel_config.data_parallel_size == 1 or not config.model_config.is_moe:
        return own
    if is_start:
        group = get_ep_group()
        everyone = [None] * group.world_size
        torch.distributed.all_gather_object(everyone, own, group=group.cpu_group)
        known.everyone = _fingerprint.digest(everyone)
    elif was_updated or own != known.own:
        # Replicas do not come here together, so asking the others could deadlock. A name that no
        # other process has is as right, and only shares less.
        known.everyone = secrets.token_hex(32)
    known.own = own
    return known.everyone


def adapters(worker: Any, wanted: list[Any]) -> dict[int, str]:
    """Loads LoRA adapters as a step would, and gives the digest of each that is then in memory."""
    for request in wanted:
        try:
            worker.add_lora(request)
        except Exception:  # noqa: BLE001, S112
            # The step that needs the adapter meets the same fault, and vLLM reports it.
            continue
    held = worker.model_runner.lora_manager._adapter_manager.list_adapters()
    for adapter in held.values():
        if adapter not in _adapters:
            _adapters[adapter] = _fingerprint.of_adapter(adapter, worker.vllm_config)
    return {number: _adapters[adapter] for number, adapter in held.items()}
