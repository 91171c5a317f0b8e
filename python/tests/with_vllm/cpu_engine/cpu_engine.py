"""A vLLM plugin for the tests. PyPI's wheel has no kernels for a CPU, so this supplies them in torch.

It decodes greedily, with full or sliding-window attention, and has no speculation.
"""

import contextlib
import ctypes
from unittest import mock

import torch

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def per_token(slots, bounds):
    """For each token of a batch: its request's slot, and its place among that request's new tokens."""
    bounds = bounds[: len(slots) + 1].long()
    owners = torch.repeat_interleave(bounds.diff())
    return slots.long()[owners], torch.arange(len(owners)) - bounds[owners]


@kernel
def prepare_prefill_inputs_cpu(inputs, _, slots, bounds, tokens, prompt_lengths, computed):
    slot, place = per_token(slots, bounds)
    [chosen] = torch.where(computed[slot] < prompt_lengths[slot])
    inputs[chosen] = tokens[slot[chosen], (computed[slot] + place)[chosen]].to(inputs.dtype)


@kernel
def prepare_pos_seq_lens_cpu(slots, bounds, computed, positions, lengths):
    slot, place = per_token(slots, bounds)
    positions[: len(slot)] = computed[slot] + place
    lengths[len(slots) :] = 0
    lengths[: len(slots)] = computed[slots.long()] + bounds[: len(slots) + 1].diff()


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, slots, last, bounds, lengths, prompt_lengths, *_):
    ends, slots = bounds[1 : len(slots) + 1].long() - 1, slots.long()
    decodes = lengths[: len(slots)] > prompt_lengths[slots]
    inputs[ends[decodes]] = last[slots[decodes]].flatten().to(inputs.dtype)
    return ends


@kernel
def post_update_cpu(slots, computed, last, _, sampled, counts, rejected, bounds, tokens, totals):
    [rows] = torch.where(slots >= 0)
    ran = 0 if bounds is None else bounds.diff()[rows]
    computed[slots[rows].long()] += ran - rejected[rows]
    rows = rows[counts[rows] > 0]
    slot, token = slots[rows].long(), sampled[rows, 0]
    last.view(-1)[slot] = token.to(last.dtype)
    tokens[slot, totals[slot].long()] = token.to(tokens.dtype)
    totals[slot] += 1


@kernel
def gather_block_table_cpu(tables, batch_tables, slots, *_):
    batch_tables[: len(slots)] = tables[slots.long()]


@kernel
def compute_slot_mapping_cpu(tables, mapping, slots, bounds, positions, size, is_on, padding):
    slot, _ = per_token(slots, bounds)
    at = positions[: len(slot)]
    mapping[:] = padding
    if is_on:
        mapping[: len(slot)] = size * tables[slot, at // size].long() + at % size


@kernel
def gumbel_sample_cpu(logits, *_):
    return torch.argmax(logits, dim=1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    pass


def typed(cache, kind):
    return cache.view(torch.float8_e4m3fn) if kind.startswith("fp8") else cache


@kernel
def cpu_attn_reshape_and_cache(keys, values, *rest, k_scale, v_scale, kv_cache_dtype):
    *caches, mapping, _ = rest
    [real] = torch.where(mapping >= 0)
    for cache, new in zip(caches, [keys / k_scale, values / v_scale], strict=True):
        size, stored = cache.shape[2], new[real].to(typed(cache, kv_cache_dtype).dtype)
        cache[mapping[real] // size, :, mapping[real] % size] = stored.view(cache.dtype)


@kernel
def cpu_attention_with_kv_cache(query, output, query_start_loc, seq_lens, block_table, **given):
    for row, length in enumerate(seq_lens[: len(query_start_loc) - 1].tolist()):
        new = slice(*query_start_loc[row : row + 2].tolist())
        window = given["sliding_window"] if given["sliding_window"] > 0 else length
        asking = torch.arange(length - (new.stop - new.start), length)
        if not len(asking):
            continue
        # Blocks before the window may hold anything.
        seen = torch.arange(max(0, asking[0] - window + 1), length)
        distance, size = asking[:, None] - seen, given["key_cache"].shape[2]
        keys, values = (
            scale * typed(gathered, given["kv_cache_dtype"]).to(query.dtype).transpose(0, 1)
            for name, scale in [("key_cache", given["k_scale"]), ("value_cache", given["v_scale"])]
            for gathered in [given[name][block_table[row, seen // size].long(), :, seen % size]]
        )
        output[new] = torch.nn.functional.scaled_dot_product_attention(
            query[new].transpose(0, 1)[None],
            keys[None],
            values[None],
            attn_mask=(distance >= 0) & (distance < window),
            scale=given["scale"],
            enable_gqa=True,
        )[0].transpose(0, 1)


def register():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform

    if vars(_cpu_ops).items() >= KERNELS.items():
        return
    from vllm.v1.attention.backends import cpu_attn

    vars(_cpu_ops).update(KERNELS)
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = staticmethod(lambda _: True)
    cpu_attn._get_attn_isa = lambda *_: "vec"
    torch.ops._C.init_cpu_memory_env = lambda _: None
    # vLLM has a runner without Triton, and on x86 insists on Triton all the same.
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    with_triton = mock.patch("vllm.triton_utils.HAS_TRITON", True)
    CpuPlatform.check_and_update_config = staticmethod(
        with_triton(CpuPlatform.check_and_update_config)
    )
    allow_cpu_offloading(CpuPlatform)


def allow_cpu_offloading(platform):
    """vLLM's CPU tier then copies from one part of the RAM to another."""
    from vllm import _custom_ops
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
    from vllm.v1.worker.cpu.shm import _EventPlaceholder, _StreamPlaceholder

    def copy(sources, targets, sizes, **_):
        for arguments in torch.stack([targets, sources, sizes], dim=1).tolist():
            ctypes.memmove(*arguments)

    def worker(spec, caches):
        if spec._worker is None:
            spec._worker = spec.create_worker(caches)
        return spec._worker

    _custom_ops.swap_blocks_batch, CPUOffloadingSpec.get_worker = copy, worker
    _EventPlaceholder.query, _EventPlaceholder.elapsed_time = lambda _: True, lambda *_: 1.0
    platform.Stream = platform.current_stream = _StreamPlaceholder
    platform.stream = contextlib.nullcontext
