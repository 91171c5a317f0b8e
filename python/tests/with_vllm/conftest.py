"""Whole vLLM engines: on the GPU if there is one, and otherwise on the CPU with `cpu_engine`."""

import importlib.util
import os
import sys

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM, from scripts/make_serving_env.sh", allow_module_level=True)

import torch
from vllm_server import CPU_ENGINE, CPU_ENVIRONMENT

os.environ.update(
    VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_USE_FLASHINFER_SAMPLER="0"
)
# Each of a server's processes would otherwise compile vLLM's source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
if not torch.cuda.is_available():
    sys.path.append(CPU_ENGINE)
    os.environ.update(CPU_ENVIRONMENT)
    # Torch has read its variables already, and its threads would spin beside other tests.
    torch.set_num_threads(1)

import engines


@pytest.fixture
def kv(tmp_path):
    (tmp_path / "kv").mkdir(exist_ok=True)
    return tmp_path / "kv"


@pytest.fixture
def model(tmp_path):
    return engines.write_model(tmp_path / "model")


def keep_async_scheduling(monkeypatch):
    """vLLM turns it off on a CPU, but it is the default on a GPU. The tests of servers run without."""
    import cpu_engine
    from vllm.platforms.cpu import CpuPlatform

    def check(config):
        is_async = config.scheduler_config.async_scheduling
        original(config)
        config.scheduler_config.async_scheduling = is_async

    cpu_engine.register()
    original = CpuPlatform.check_and_update_config
    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(check))


@pytest.fixture
def start(kv, model, monkeypatch):
    """Starts an engine in this process, after stopping the one before."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    # On a busy machine one slow load would make the next hit be recomputed.
    monkeypatch.setattr("tutti_storage.vllm._costs.CostModel.note_load", lambda *_: None)
    if not engines.HAS_GPU:
        # vLLM's many full collections would take most of each test's time.
        monkeypatch.setattr("gc.collect", lambda *_: 0)
        keep_async_scheduling(monkeypatch)
    running = []

    def start(model=model, settings={}, **arguments):  # noqa: B006
        if running:
            running.pop().close()
        arguments.setdefault("kv_transfer_config", engines.connector(kv, **settings))
        running.append(engines.Engine(model, **arguments))
        return running[0]

    yield start
    for engine in running:
        engine.close()


@pytest.fixture
def start_with_events(start, tmp_path, monkeypatch):
    """Gives an engine, and a function that lists the block hashes in its events of one kind."""

    def start_with_events(settings, **arguments):
        from vllm.config import KVEventsConfig

        config = KVEventsConfig(enable_kv_cache_events=True, endpoint=f"ipc://{tmp_path}/events")
        engine, events = start(settings=settings, kv_events_config=config, **arguments), []
        publisher = engine.core.scheduler.kv_event_publisher
        monkeypatch.setattr(publisher, "publish", lambda batch: events.extend(batch.events))

        def hashes(kind, medium="STORAGE"):
            chosen = (one for one in events if isinstance(one, kind) and one.medium == medium)
            return [block for one in chosen for block in one.block_hashes]

        return engine, hashes

    return start_with_events
