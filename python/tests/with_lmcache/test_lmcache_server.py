"""Whole `lmcache server` and `vllm serve` processes on the CPU, as the manual starts them."""

import contextlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import wait_until
from lmcache_parts import spare_port
from vllm_server import Server

HERE = Path(__file__).parent
MANUAL = (HERE.parents[2] / "docs/serve/lmcache.md").read_text()
VLLM = Path(sys.prefix, "vllm-for-lmcache")
ENVIRONMENT = {
    "VLLM_PLUGINS": "cpu_engine_for_lmcache,tutti",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "LMCACHE_TRACK_USAGE": "false",
}
# Two of LMCache's chunks, and a few more tokens.
PROMPT, FULL = [*range(10, 270), *range(10, 270)], 512
pytestmark = pytest.mark.skipif(not VLLM.exists(), reason="needs scripts/make_serving_env.sh")


@pytest.fixture
def model(tmp_path, torch):
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    # The weights are large enough for every logprob to depend on the KV.
    config = transformers.LlamaConfig(
        vocab_size=512, num_hidden_layers=2, initializer_range=0.1, **shape
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def servers(documented, model, tmp_path):
    """Starts LMCache and then vLLM, gives the second with a restart of the first, and stops both."""
    plugins = [HERE / "plugin", HERE.parent / "with_vllm/cpu_engine"]
    paths = [VLLM, *plugins, os.environ.get("PYTHONPATH")]
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}

    @contextlib.contextmanager
    def servers(dtype="bfloat16"):
        port = spare_port()
        command = [sys.executable, "-m", "lmcache.cli.main", *documented("lmcache")[1:]]
        command += ["--l1-size-gb=0.125", "--supported-transfer-mode=auto", "--disable-metrics"]
        command += ["--host=127.0.0.1", f"--port={port}", f"--http-port={spare_port()}"]
        config = json.loads(re.search(r"--kv-transfer-config '(.*?)'", MANUAL)[1])
        address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        config["kv_connector_extra_config"] = address | {"lmcache.mp.heartbeat_interval": 4}
        arguments = [model, "--kv-transfer-config", json.dumps(config), f"--dtype={dtype}"]
        arguments += ["--enforce-eager", "--skip-tokenizer-init", "--max-model-len=1024"]
        arguments += ["--max-num-seqs=4", "--block-size=32", "--kv-cache-memory-bytes=32M"]
        arguments += ["-cc", '{"custom_ops": ["none"]}']
        with contextlib.ExitStack() as stack:
            lmcache = stack.enter_context(contextlib.ExitStack())

            def start_lmcache():
                process = subprocess.Popen(command, env=os.environ | environment)
                lmcache.callback(lmcache.enter_context(process).terminate)

            def restart_lmcache():
                """Returns once the engine's worker has attached again."""
                logged = len(vllm.log.read_text())
                lmcache.close()
                wait_until(lambda: "server is unhealthy" in vllm.log.read_text()[logged:])
                start_lmcache()
                # The scheduler and the worker each say so.
                wait_until(lambda: vllm.log.read_text()[logged:].count("resuming normal") >= 2)

            start_lmcache()
            vllm = Server(arguments, tmp_path / "vllm.log", environment)
            stack.callback(lambda: print(vllm.log.read_text()))
            stack.callback(vllm.stop)
            vllm.wait_until_ready()
            yield vllm, restart_lmcache

    return servers


def test_the_manual_names_the_versions_that_are_tested():
    [vllm] = importlib.metadata.distributions(name="vllm", path=[str(VLLM)])
    assert f"lmcache=={importlib.metadata.version('lmcache')} vllm=={vllm.version}\n" in MANUAL


def test_a_restart_hits_and_another_dtype_or_a_reset_misses(servers):
    with servers() as (vllm, _):
        first = vllm.complete(PROMPT, 8)
        assert first.cached_tokens == 0
    with servers("float16") as (vllm, _):
        assert vllm.complete(PROMPT, 8).cached_tokens == 0
    with servers() as (vllm, restart_lmcache):
        again = vllm.complete(PROMPT, 8)
        assert again.cached_tokens == FULL
        assert again.logprobs == pytest.approx(first.logprobs, abs=0.03)
        vllm.reset()
        restart_lmcache()
        assert vllm.complete(PROMPT).cached_tokens == FULL
        vllm.reset(connector=True)
        assert vllm.complete(PROMPT).cached_tokens == 0
        vllm.reset()
        restart_lmcache()
        assert vllm.complete(PROMPT).cached_tokens == 0
