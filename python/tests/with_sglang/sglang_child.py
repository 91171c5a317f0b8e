"""What the tests run in their child processes, each forked from one that has imported this."""

import sglang_on_cpu  # noqa: F401

# isort: split
import contextlib
import gc
import logging.handlers
import multiprocessing
import os
import queue
import sys
from unittest import mock

import huggingface_hub.constants
import sglang.cli.main
import sglang.cli.serve
import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.managers import cache_controller, io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import flush_wrapper, weight_updater
from sglang.srt.mem_cache import device_pool_info, memory_pool, memory_pool_host
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolTransfer,
    l3_page_span,
)
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import dsa, mamba, mha
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.server_args import prepare_server_args

SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large enough for every logprob to depend on the KV.
    "initializer_range": 0.1,
}
MODELS = {
    "llama": ("llama", {}),
    "tuned": ("llama", {}),
    "window": ("gemma2", {"sliding_window": 128, "hidden_act": "gelu_pytorch_tanh"}),
    "mla": (
        "deepseek_v3",
        {
            "kv_lora_rank": 32,
            "q_lora_rank": None,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
            "first_k_dense_replace": 2,
            "moe_layer_freq": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 2.0,
                "original_max_position_embeddings": 1024,
            },
        },
    ),
}


def write_models(directory):
    for seed, (name, (kind, changes)) in enumerate(MODELS.items()):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory / name)


class _QuickQueue(queue.Queue):
    def get(self, block=True, timeout=None):
        return super().get(block, timeout and 0.02)


def serve(command, environment, log):
    os.setsid()
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # These only save time: a process would import SGLang anew, and a flush would take two seconds.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    gc.collect = lambda *_: 0
    cache_controller.Queue = _QuickQueue
    sys.argv = command
    sglang.cli.main.main()


def host_pool(kind):
    """One of SGLang's host pools, of 64 pages or more."""
    page, layout = runtime_context.get_schedule().page_size, runtime_context.get_memory()
    layout, size = layout.hicache_mem_layout, 32 * page
    shared = {"layer_num": 3, "device": "cpu", "enable_memory_saver": False}
    if kind == "logical":
        return memory_pool_host.LogicalHostPool(2 * size, page, layout)
    if kind == "compressed":
        buffers = [torch.zeros(32, 1000, dtype=torch.uint8) for _ in range(3)]
        return memory_pool_host.DeepSeekV4PagedHostPool(kind, buffers, 1000, 64, page, layout)
    if kind.startswith("mamba"):
        state = device_pool_info.MambaStateBufferInfo(
            temporal=torch.zeros(3, 32, 2, 9, 5),
            conv=(torch.zeros(3, 32, 7, 3, dtype=torch.bfloat16),),
            extra_checkpoint_buffers=(torch.zeros(32, 6),) if kind == "mamba+" else (),
        )
        return mamba.MambaPoolHost(state, 2, 0, device_capacity=32, layout=layout)
    if kind == "indexer":
        key_layout = next(iter(device_pool_info.IndexKeyLayout))
        row = key_layout.page_bytes(page)
        buffers = tuple(torch.zeros(32, row, dtype=torch.uint8) for _ in range(3))
        return dsa.DSAIndexerPoolHost(
            device_pool_info.IndexKeyBufferInfo(
                page_size=page, buffers=buffers, compress_ratio=1, key_layout=key_layout
            ),
            layer_mapping={layer: layer for layer in range(3)},
            target_device_layer_num=3,
            num_host_pages=64,
            transfer_page_size=page,
            layout=layout,
            buffer_device="cpu",
            dtype=torch.uint8,
        )
    if kind == "mla":
        device = memory_pool.MLATokenToKVPool(size, page, torch.bfloat16, 24, 9, **shared)
    else:
        shared["v_head_dim"] = 16 if kind == "asymmetric" else None
        device = memory_pool.MHATokenToKVPool(size, page, torch.bfloat16, 2, 24, **shared)
    return hybrid_pool_assembler.build_kv_host_pool(kv_pool=device, page_size=page)


class DecodeScheduler(Scheduler):
    """Binds its handlers and then makes its backend, as a decode server that offloads KV does."""

    def __init__(self, attach):
        self.forward_ct, self.draft_worker, self.decode_offload_manager = 0, None, None
        self.is_fully_idle = mock.Mock(return_value=True)
        self.flush_wrapper = flush_wrapper.SchedulerFlushWrapper(
            flush_cache=self.flush_cache, is_fully_idle=self.is_fully_idle, send_output=None
        )
        with mock.patch.object(weight_updater, "get_parallel"):
            self.init_weight_updater()
        runner = mock.Mock()
        runner.weight_updater.load_rejection.return_value = None
        runner.weight_updater.update_weights_from_disk.return_value = True, ""
        self.weight_updater.tp_worker.weight_update_runners.return_value = [("target", runner)]
        self.wait_for_launched_forward = mock.Mock()
        self.init_request_dispatcher()
        attach()

    def __getattr__(self, name):
        return mock.MagicMock()


class Rank:
    """A backend from SGLang's factory, on SGLang's host pools. Pages are given by their numbers."""

    def __init__(self, command, environment, pools, config):
        os.environ.update(environment)
        if "HF_HUB_CACHE" in environment:
            huggingface_hub.constants.HF_HUB_CACHE = environment["HF_HUB_CACHE"]
        self._log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("tutti_storage").addHandler(self._log)
        arguments = prepare_server_args(command[2:])
        runtime_context.publish(arguments, role="test")
        self._extra, *_ = HybridCacheController.parse_storage_backend_extra_config(
            arguments.hicache_storage_backend_extra_config
        )
        self._pools = {name: host_pool(kind) for name, kind in pools.items()}
        self._is_mla = pools["kv"] in ("mla", "logical")
        if arguments.disaggregation_decode_enable_offload_kvcache:
            self._scheduler = DecodeScheduler(lambda: self.attach(config))
        else:
            self.attach(config)

    def attach(self, config):
        defaults = dict.fromkeys(["tp_rank", "pp_rank", "attn_cp_rank"], 0)
        defaults |= dict.fromkeys(["tp_size", "pp_size", "attn_cp_size"], 1)
        defaults |= {"is_mla_model": self._is_mla, "model_name": "model"}
        defaults |= {"enable_storage_metrics": False, "is_page_first_layout": True}
        config = HiCacheStorageConfig(**defaults | config, extra_config=self._extra)
        self._backend = StorageBackendFactory.create_backend("dynamic", config, self._pools["kv"])
        self._backend.register_mem_pool_host(self._pools["kv"])
        for name, pool in self._pools.items():
            self._backend.register_mem_host_pool_v2(pool, name)
        self._backend.on_host_pools_registered()

    def call(self, method, *arguments):
        return getattr(self._backend, method)(*arguments)

    def request(self, kind, **fields):
        """Has a decode server's scheduler run a forward pass, and then handle a request."""
        self._scheduler.forward_ct += 1
        assert self._scheduler._request_dispatcher(getattr(io_struct, kind)(**fields)).success

    def call_store(self, method):
        return getattr(self._backend._store, method)()

    def warnings(self):
        return [record.getMessage() for record in self._log.buffer]

    def fill(self, name="kv"):
        """Gives every page random bytes, and returns them."""
        random = torch.Generator().manual_seed(os.getpid())
        for buffer in self._pools[name].get_hybrid_pool_buffer():
            buffer.view(torch.uint8).random_(generator=random)
        return self.read(name)

    def read(self, name="kv"):
        """Every page's bytes, as SGLang's own file backend would gather them."""
        pool = self._pools[name]
        starts = range(0, 64 * l3_page_span(pool), l3_page_span(pool))
        if isinstance(pool, mha.AsymmetricMHATokenToKVPoolHost):
            # This pool cannot gather a page.
            halves = [half.view(pool.page_num, -1) for half in (pool.k_buffer, pool.v_buffer)]
            pages = torch.cat(halves, dim=1)[:64]
        else:
            pages = map(pool.get_data_page, starts)
        return [page.contiguous().view(torch.uint8).numpy().tobytes() for page in pages]

    def move(self, verb, keys, pages, name="kv", may_copy=True):
        pool = self._pools[name]
        span = l3_page_span(pool)
        slots = (torch.tensor(list(pages))[:, None] * span + torch.arange(span)).flatten()
        copies = {"get_data_page": None, "set_from_flat_data_page": None}
        with contextlib.nullcontext() if may_copy else mock.patch.multiple(pool, **copies):
            if name == "kv":
                return self.call(f"batch_{verb}_v1", keys, slots)
            return self.call(f"batch_{verb}_v2", [PoolTransfer(name, slots, keys=keys)])[name]

    def restorable(self, keys, **needs):
        """`needs` has "all", "blocks of 2" or a window's length for each further pool."""
        policies = {"all": PoolHitPolicy.ALL_PAGES, "blocks of 2": PoolHitPolicy.BLOCK_GROUPS}
        transfers = [
            PoolTransfer(name, hit_policy=policies[need], block_pages=2)
            if need in policies
            else PoolTransfer(name, keys=["?"] * need, hit_policy=PoolHitPolicy.TRAILING_PAGES)
            for name, need in needs.items()
        ]
        result = self._backend.batch_exists_v2(keys, transfers)
        assert result.kv_hit_pages == max(result.restorable_prefix_pages, default=0)
        return result.restorable_prefix_pages


# The collector would copy every page of memory that a child shares with this process.
gc.freeze()
