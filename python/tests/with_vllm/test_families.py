"""Models whose caches are not plain full attention, and the engine's other modes."""

import random

import pytest
from engines import BLOCK, FAMILIES, HAS_GPU, damage, is_same, needs_gpu, prompt, write_model
from simulation import Simulation, next_token
from tutti_storage.vllm import TuttiConnector

SPECULATION = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_hits_after_a_restart_and_recomputes_damage(start, kv, tmp_path, family):
    if not HAS_GPU and "window" not in family:
        pytest.skip("needs a GPU")
    model = write_model(tmp_path / family, **FAMILIES[family])
    first = start(model, enable_prefix_caching=True).ask(prompt(0, 8))
    engine = start(model, enable_prefix_caching=True)
    again = engine.ask(prompt(0, 8))
    assert again.cached_tokens >= 6 * BLOCK and is_same(first, again)
    for segment in kv.glob("*.segment"):
        size = segment.stat().st_size
        with segment.open("r+b") as file:
            file.write(bytes(size))
    for _ in range(2):
        assert is_same(first, engine.ask_drives(prompt(0, 8)))
    assert engine.metrics("failed_loads") == [1]
    assert engine.metrics("hit_tokens") == [2 * again.cached_tokens]


@needs_gpu
@pytest.mark.parametrize(
    "mode",
    [
        {"enforce_eager": False, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}},
        {"kv_cache_memory_bytes": None, "enable_extensible_kv_cache": True},
    ],
    ids=["full-graphs", "extensible-cache"],
)
def test_a_mode_of_the_gpu_hits(start, mode):
    engine = start(**mode)
    engine.ask(prompt(0))
    in_gpu, loaded = engine.ask(prompt(0), tokens=8), engine.ask_drives(prompt(0), tokens=8)
    assert loaded == in_gpu and engine.metrics("hit_tokens") == [6 * BLOCK]


@pytest.mark.skipif(HAS_GPU, reason="is for the CPU's model runner")
@pytest.mark.parametrize(
    ("family", "load", "speculates"),
    [
        *((family, "async", False) for family in FAMILIES),
        ("mla", "layerwise", False),
        ("window-and-full", "async", True),
        (None, "async", True),
        (None, "layerwise", True),
    ],
)
def test_crowded_conversations_read_only_their_own_kv(
    start, kv, tmp_path, monkeypatch, family, load, speculates
):
    """With preemption, eviction from a small store, and damage."""
    monkeypatch.setattr("vllm.config.VllmConfig._validate_model_runner", lambda _: None)
    tensors, register = {}, TuttiConnector.register_kv_caches
    monkeypatch.setattr(
        TuttiConnector,
        "register_kv_caches",
        lambda self, given: tensors.update(given) or register(self, given),
    )
    engine = start(
        write_model(tmp_path / "family", **FAMILIES.get(family, {})),
        settings={"load": load, "capacity": "8MiB"},
        enable_prefix_caching=True,
        async_scheduling=False,
        num_gpu_blocks_override=40,
        max_num_batched_tokens=3 * BLOCK,
        speculative_config=SPECULATION if speculates else None,
    )
    Simulation(engine, tensors)
    choices = random.Random(0)
    for round in range(6):
        if round % 3 == 0:
            histories = [prompt(0, 2) + prompt(choices.random(), n % 3) for n in range(8)]
        if round == 4 and load == "async":
            damage(kv)
        engine.ask_all(histories, tokens=40)
        for history in histories:
            for _ in range(40):
                history.append(next_token(history))
            history += prompt(choices.random(), 1)[: choices.randrange(BLOCK)]
        assert engine.core.scheduler.kv_cache_manager.block_pool.get_usage() == 0
        assert engine.llm.reset_prefix_cache()
    assert engine.metrics("hit_tokens") > [30 * BLOCK]
