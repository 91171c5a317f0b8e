"""A vLLM plugin for the tests: `cpu_engine`'s attention, for the older vLLM that LMCache needs."""

import torch
from cpu_engine import KERNELS


def compute_slot_mapping(bounds, positions, tables, mapping, block_size):
    requests = torch.repeat_interleave(bounds.long().diff())
    at = positions[: len(requests)]
    mapping[: len(at)] = block_size * tables[requests, at // block_size].long() + at % block_size


def register():
    from vllm import _custom_ops
    from vllm.v1.attention.backends import cpu_attn

    vars(_custom_ops).update({name: one for name, one in KERNELS.items() if "cpu_att" in name})
    cpu_attn._get_attn_isa = lambda *_: "vec"
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1)
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping
