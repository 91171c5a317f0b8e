"""Importing this lets SGLang's server run on a CPU, without its packages for GPUs and images.

It stands in for the kernels that copy pages between the device and the host, and for the token
hash, which SGLang would compile. SGLang's scheduler, cache, controller and pools are unchanged.
"""

import ctypes
import hashlib
import importlib.machinery
import importlib.util
import os
import platform
import sys
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

_MODELS = Path(importlib.util.find_spec("sglang").origin).with_name("srt") / "models"
_UNUSED_MODELS = {path.stem for path in _MODELS.glob("*.py")} - {"llama", "deepseek_v2", "gemma2"}
os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_DISABLED_MODEL_ARCHS=",".join(_UNUSED_MODELS),
    SGLANG_CPU_OMP_THREADS_BIND="0|0",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
)

import torch
import torch._dynamo
import transformers.utils
from sglang import _platform_stubs


class _AbsentPackages:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("torchvision", "sgl_kernel", "soundfile"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __name__=spec.name, __spec__=spec)

    def exec_module(self, module):
        pass


# Transformers remembers this answer, and so will not use the stand-in.
transformers.utils.is_torchvision_available()
sys.meta_path.append(_AbsentPackages())
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = mock.MagicMock()
sys.modules["vllm"] = None
# SGLang has a stand-in for Triton, which it installs only on a Mac.
with (
    mock.patch.object(sys, "platform", "darwin"),
    mock.patch.object(platform, "machine", lambda: "arm64"),
    mock.patch.object(torch.backends.mps, "is_available", lambda: True),
    mock.patch.object(_platform_stubs, "_patch_non_blocking"),
):
    _platform_stubs.install_platform_stubs()

from sglang.srt.mem_cache.cpp_utils import native_hash
from sglang.srt.mem_cache.pool_host import common, mha, mla


def _hash_pages(tokens, count, _width, is_bigram, digest, page_size):
    assert not is_bigram
    hashes = []
    for start in range(0, count, page_size or count):
        page = array("I", tokens[start : min(count, start + (page_size or count))])
        digest = hashlib.sha256((digest or b"") + page.tobytes()).digest()
        hashes.append(digest.hex())
    return hashes if page_size else hashes[0]


def _to_host(src_layers, dst, src_indices, dst_indices, item_size, dst_layout_dim, num_layers):
    for layer, address in enumerate(src_layers.tolist()):
        for source, target in zip(src_indices.tolist(), dst_indices.tolist(), strict=True):
            at = dst.data_ptr() + target * dst_layout_dim + layer * item_size
            ctypes.memmove(at, address + source * item_size, item_size)


def _to_device(src, dst, src_indices, dst_indices, layer_id, **_):
    dst[dst_indices] = src[src_indices, layer_id]


def _kv_to_host(src_k_layers, dst_k, src_v_layers, dst_v, **rest):
    _to_host(src_k_layers, dst_k, **rest)
    _to_host(src_v_layers, dst_v, **rest)


def _kv_to_device(src_k, dst_k, src_v, dst_v, **rest):
    _to_device(src_k, dst_k, **rest)
    _to_device(src_v, dst_v, **rest)


native_hash._load_native_hash_module = lambda: SimpleNamespace(get_hash=_hash_pages)
common._cuda_host_register = lambda *_: None
mha.transfer_kv_all_layer_lf_pf, mha.transfer_kv_per_layer_pf_lf = _kv_to_host, _kv_to_device
mla.transfer_kv_all_layer_mla_lf_pf, mla.transfer_kv_per_layer_mla_pf_lf = _to_host, _to_device
_zeros = torch.zeros
torch.zeros = lambda *arguments, pin_memory=False, **options: _zeros(*arguments, **options)
