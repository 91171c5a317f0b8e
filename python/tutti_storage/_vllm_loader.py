"""vLLM's `--load-format tutti`. It picks files as the default loader does, and streams their tensors."""

import contextlib
import copy
import mmap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.platforms import current_platform

from ._checkpoint_files import LOCAL_CONFIG
from ._native import Runtime
from ._safetensors_header import StoredTensor, read_header

logger = init_logger("vllm.tutti")

# Tensors are read in batches of about this size. One is read while the model takes the one before.
BATCH_BYTES = 256 << 20
# A larger tensor may fit a GPU only once it is sharded, so it is mapped as the default loader does.
TENSOR_BYTES_MAX = 4 << 30
HUGE_PAGE_BYTES = 2 << 20

Weights = Iterator[tuple[str, torch.Tensor]]


class TuttiModelLoader(DefaultModelLoader):  # type: ignore[misc]
    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        as_default = copy.copy(load_config)
        as_default.load_format = "auto"
        super().__init__(as_default)
        self._group: Any = None

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        """Only here are all tensor-parallel ranks known to take the same tensors together."""
        self._group = get_tp_group()
        try:
            super().load_weights(model, model_config)
        finally:
            self._group = None

    def _get_weights_iterator(self, source: Any) -> Weights:
        _, files, are_safetensors, _ = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        if (
            not are_safetensors
            or self.load_config.safetensors_load_strategy == "torchao"
            or self._encoder_only_lm_prefixes is not None
        ):
            logger.warning(
                "The default loader reads %s, as `--load-format tutti` takes only whole "
                "safetensors checkpoints of plain tensors",
                source.model_or_path,
            )
            yield from super()._get_weights_iterator(source)
            return
        if source.is_unused_weight is not None:
            files = weight_utils.filter_safetensors_files_by_weight_name(
                files, source.is_unused_weight
            )
        self.counter_before_loading_weights = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        with Runtime(LOCAL_CONFIG) as runtime:
            # This is the default loader's order, in which a later copy of a tensor wins.
            stored = [
                one
                for file in sorted(files, key=weight_utils._natural_sort_key)
                for one in sorted(read_header(runtime, Path(file)), key=lambda one: one.name)
                if not should_skip_weight(one.name, self.local_expert_ids)
            ]
            # With a filter on experts, each rank wants other tensors.
            group = self._group if self.local_expert_ids is None else None
            for name, tensor in _stream(runtime, stored, self._device(), group):
                yield source.prefix + name, tensor

    def _device(self) -> torch.device:
        default = "cuda" if current_platform.is_cuda() else "cpu"
        return torch.device(self.load_config.device or default)


def _stream(
    runtime: Runtime, stored: list[StoredTensor], device: torch.device, group: Any
) -> Weights:
    """Reads of a drive are not cached, so the ranks of `group` each read a share and pass it on."""
    rank, ranks = (group.rank_in_group, group.world_size) if group else (0, 1)
    read_bytes = [0] * ranks

    def start(batch: list[StoredTensor]) -> Weights:
        tensors, requests = [], []
        for one in batch:
            reader = read_bytes.index(min(read_bytes))
            read_bytes[reader] += one.bytes
            tensor = _allocate(one, device)
            tensors.append((one.name, tensor, reader))
            if reader == rank:
                requests.append((one.target, one.offset, tensor))
        reading = runtime.submit_read(requests)

        def finish() -> Weights:
            reading.wait()
            for name, tensor, reader in tensors:
                if ranks > 1 and tensor.numel():
                    group.broadcast(tensor.view(-1).view(torch.uint8), reader)
                yield name, tensor

        return finish()

    previous: Weights = iter(())
    for batch in _batches(stored):
        current = _mapped(batch[0]) if batch[0].bytes > TENSOR_BYTES_MAX else start(batch)
        yield from previous
        previous = current
    yield from previous


def _allocate(one: StoredTensor, device: torch.device) -> torch.Tensor:
    if device.type != "cpu" or one.bytes < HUGE_PAGE_BYTES:
        return torch.empty(one.shape, dtype=one.dtype, device=device)
    # Faulting in torch's small pages takes longer than reading into them.
    memory = mmap.mmap(-1, one.bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=one.dtype).view(one.shape)


def _batches(stored: list[StoredTensor]) -> Iterator[list[StoredTensor]]:
    """A tensor that is larger than a batch has one to itself."""
    batch: list[StoredTensor] = []
    batch_bytes = 0
    for one in stored:
        if batch and batch_bytes + one.bytes > BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(one)
        batch_bytes += one.bytes
    if batch:
        yield batch


def _mapped(one: StoredTensor) -> Weights:
    with safe_open(one.file, framework="pt") as file:
        yield one.name, file.get_tensor(one.name)
