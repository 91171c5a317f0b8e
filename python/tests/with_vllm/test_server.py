"""Whole `vllm serve` processes, started with the manual's commands."""

import contextlib
import itertools
import json
import shutil
import time

import pytest
import torch
from engines import ARGUMENTS, BLOCK, FULL, HAS_GPU, damage, is_same, prompt, write_model
from helpers import wait_until
from huggingface_hub import snapshot_download
from s3_proxy import Proxy
from s3_server import use_endpoint
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm_server import Server

pytestmark = pytest.mark.skipif(HAS_GPU, reason="is sized for a CPU")
# By default vLLM kills its workers when it is stopped, before they can close the store.
GRACEFUL = "--shutdown-timeout=15"


@pytest.fixture(scope="module")
def smol():
    files = ["*.json", "*.safetensors", "*.txt"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)


@pytest.fixture
def launch(documented, tmp_path):
    """Returns before the server is ready."""
    servers = []

    def launch(model, *arguments, command=0, settings={}):  # noqa: B006
        *_, flag, text = documented("vllm", command, "1GiB")
        config = json.loads(text.replace("17179869184", str(64 << 20)))
        config["kv_connector_extra_config"] |= settings
        ours = [model, flag, json.dumps(config), "--dtype=float32", "--enforce-eager"]
        ours += ["--max-model-len=1024", "--max-num-seqs=4", f"--block-size={BLOCK}"]
        ours += ["--kv-cache-memory-bytes=128M", "-cc", json.dumps(ARGUMENTS["compilation_config"])]
        log = tmp_path / f"server{len(servers)}.log"
        servers.append(Server([*ours, *arguments], log))
        return servers[-1]

    yield launch
    for server in servers:
        server.kill()
        print(server.log.read_text())


def ready(*servers):
    for server in servers:
        server.wait_until_ready()
    return servers if servers[1:] else servers[0]


def ask(server, text, **options):
    return server.complete(text, 3, **options)


def metric(server, name):
    return sum(server.metric(f"vllm:kv_offload_tutti_{name}"))


def wait_for(server, name, value):
    """With no request, as an idle server must finish its saves too."""
    deadline = time.monotonic() + 60
    while metric(server, name) != value:
        assert time.monotonic() < deadline, f"{name} stays at {metric(server, name)}"
        time.sleep(0.05)


def test_two_servers_hit_each_others_blocks_through_a_rolling_restart(launch, smol, kv, tmp_path):
    uncached = []

    def compute(server):
        uncached.append(ask(server, prompt(len(uncached))))
        assert uncached[-1].cached_tokens == 0
        wait_for(server, "keys", 6 * len(uncached))

    def assert_all_hit(server):
        server.reset()
        for seed, first in enumerate(uncached):
            again = ask(server, prompt(seed))
            assert again.cached_tokens == FULL and is_same(first, again)

    def wait_for_the_new_owner(server):
        """Lookups miss during a handover."""
        wait_until(lambda: server.reset() or ask(server, prompt(0)).cached_tokens == FULL)

    # The first to start is the store's owner.
    first = ready(launch(smol, GRACEFUL))
    assert "kv_load_failure_policy is `recompute`" in first.log.read_text()
    second = launch(smol)
    compute(first)
    compute(ready(second))
    assert_all_hit(first), assert_all_hit(second)

    first.stop()
    copy = shutil.copytree(smol, tmp_path / "copy")
    first = launch(copy, "--distributed-executor-backend=mp")
    wait_for_the_new_owner(second)
    compute(second)
    assert_all_hit(second), assert_all_hit(ready(first))
    compute(first)

    second.kill()
    second = launch(smol)
    wait_for_the_new_owner(first)
    assert_all_hit(first), assert_all_hit(ready(second))
    wait_for(second, "hit_tokens_total", 4 * FULL)

    damage(kv)
    second.reset()
    assert all(is_same(one, ask(second, prompt(seed))) for seed, one in enumerate(uncached))
    wait_for(second, "damaged_total", 1)


def test_two_nodes_share_a_bucket_and_answer_correctly_without_it(
    launch, model, tmp_path, private_s3_server, monkeypatch
):
    def start(name):
        (tmp_path / name).mkdir()
        settings = {"path": str(tmp_path / name), "remote": remote}
        return launch(model, "--skip-tokenizer-init", command=2, settings=settings)

    def compute(seed):
        """Returns once the bucket has the prompt's blocks."""
        uploads, answer = metric(first, "remote_uploads_total"), ask(first, prompt(seed))
        wait_until(lambda: ask(first, [10]) and metric(first, "remote_uploads_total") > uploads)
        return answer

    def hits_again(seed):
        """Each try needs a new prompt, as a miss computes it."""
        answer, again = compute(seed), ask(second, prompt(seed))
        assert is_same(answer, again)
        return again.cached_tokens == FULL

    server, seeds = private_s3_server, itertools.count(100)
    remote = server.new_prefix()
    first = start("first")
    with Proxy(server.port) as proxy:
        use_endpoint(monkeypatch, proxy.endpoint)
        first, second = ready(first, start("second"))
        assert hits_again(0) and metric(second, "hit_tokens_total") == FULL
        answers = [compute(seed) for seed in range(1, 6)]

        for seed, fault in enumerate(["flip", "short", "cut"], 1):
            # The first read of an object has its index, and the second its values.
            proxy.inject(fault, only=lambda read: not read.headers["range"].startswith("bytes=0-"))
            again = ask(second, prompt(seed))
            assert again.cached_tokens < FULL and is_same(answers[seed - 1], again)
            proxy.heal()
            wait_until(lambda: hits_again(next(seeds)))

        with contextlib.ExitStack() as stack:
            for seed, fail in [
                (4, lambda: stack.enter_context(server.stopped())),
                (5, server.kill),
            ]:
                proxy.before = in_mid_load(proxy, fail)
                again = ask(second, prompt(seed))
                assert not proxy.before and again.cached_tokens == 0
                assert is_same(answers[seed - 1], again)
                assert is_same(ask(first, prompt(50 + seed)), ask(second, prompt(50 + seed)))
                stack.close() if seed == 4 else server.start()
                wait_until(lambda: hits_again(next(seeds)))


def in_mid_load(proxy, action):
    """Runs `action` once, when an object's values are asked for."""

    def before(request):
        if not request.headers.get("range", "bytes=0-").startswith("bytes=0-"):
            proxy.before = None
            action()

    return before


def test_a_sibling_that_was_not_updated_keeps_its_own_kv(launch, smol, tmp_path):
    tuned = shutil.copytree(smol, tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= 1.5
    save_file(weights, tuned / "model.safetensors")
    updated, sibling = ready(launch(smol), launch(smol))
    for seed, (path, is_reset) in enumerate([(tuned, False), (smol, None), (tuned, True)]):
        updated.post(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        )
        if is_reset:
            updated.reset(connector=True)
        ours, theirs = prompt(seed, 2), prompt(10 + seed, 2)
        answers = [ask(updated, ours), ask(sibling, theirs)]
        # A reset of the GPU's cache alone waits for the saves.
        updated.reset(), sibling.reset()
        crossed = [ask(sibling, ours), ask(updated, theirs)]
        for one, other in zip(answers, crossed, strict=True):
            assert other.cached_tokens == (2 * BLOCK if path == smol else 0)
            assert is_same(one, other) == (path == smol)


def test_layerwise_damage_and_then_a_restart(launch, smol, kv):
    server = ready(launch(smol, GRACEFUL, settings={"load": "layerwise"}))
    longer = prompt(0) + prompt(1, 2)
    ask(server, prompt(0))
    server.reset()
    damage(kv)
    with pytest.raises(OSError, match="request failed"):
        ask(server, longer)
    ask(server, prompt(0))
    server.reset()
    server.stop()
    server = ready(launch(smol, settings={"load": "layerwise"}))
    answer = ask(server, longer)
    assert answer.cached_tokens == FULL and is_same(answer, ask(server, longer, cache_salt="new"))


def test_vllms_cpu_tier_goes_first_and_the_drives_hold_the_rest(launch, smol):
    server = ready(launch(smol, command=1))
    first = ask(server, prompt(0))
    for others, from_drives in [([], 0), ([prompt(1, 24), prompt(2, 24)], FULL)]:
        for other in others:
            server.complete(other)
        server.reset()
        again = ask(server, prompt(0))
        assert again.cached_tokens == FULL and is_same(first, again)
        wait_for(server, "hit_tokens_total", from_drives)


@pytest.mark.parametrize("kind", ["tensor", "pipeline", "data"])
def test_two_ranks_load_one_model_and_share_one_store(launch, tmp_path, kv, kind):
    model = write_model(tmp_path / "model")
    flags = ["--load-format=tutti", "--skip-tokenizer-init", "--api-server-count=1"]
    server = ready(launch(model, f"--{kind}-parallel-size=2", *flags))
    first = ask(server, prompt(0))
    logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt(0)])).logits
    assert first.logprobs[0] == pytest.approx(logits[0, -1].log_softmax(0).max().item(), abs=1e-3)
    server.reset()
    # Data-parallel replicas take requests in turn.
    for _ in range(4):
        again = ask(server, prompt(0))
        assert again.cached_tokens == FULL and is_same(first, again)
        server.reset()
    assert set(server.metric("vllm:kv_offload_tutti_capacity_bytes")) == {1 << 30}
    assert [path.name for path in kv.glob("*.label")] == ["vllm.label"]
    damage(kv)
    assert is_same(first, ask(server, prompt(0)))
    wait_for(server, "failed_loads_total", 1)
    server.reset()
    assert is_same(first, ask(server, prompt(0)))
    wait_for(server, "hit_tokens_total", 5 * FULL)
