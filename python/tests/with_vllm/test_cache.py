"""Loads and saves in a whole engine, on drives that work and on drives that do not."""

import collections
import contextlib
import dataclasses
import functools
import os
import resource
import signal
from types import SimpleNamespace

import pytest
import tutti_storage
from engines import BLOCK, FAMILIES, FULL, connector, damage, is_same, prompt, together, write_model
from helpers import wait_until
from tutti_storage.vllm import _settings
from tutti_storage.vllm._messages import Rank, savers
from tutti_storage.vllm._worker import Worker
from vllm.config import KVTransferConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored

# A block of the tiny model takes 32 or 64 KiB, so this is full after about a hundred.
SMALL = {"capacity": "4MiB"}


@pytest.mark.parametrize("load", ["async", "layerwise"])
def test_a_hit_gives_the_uncached_answer(start, load):
    engine = start(settings={"load": load})
    first = engine.ask(prompt(0))
    again = engine.ask_drives(prompt(0))
    assert (first.cached_tokens, again.cached_tokens) == (0, FULL) and is_same(first, again)

    fork = prompt(0)[: 3 * BLOCK + 5] + prompt(1)
    partial = engine.ask_drives(fork)
    assert partial.cached_tokens == 3 * BLOCK and is_same(partial, engine.ask_uncached(fork))
    # The GPU has the first three blocks, and the drives the rest.
    both = engine.ask(prompt(0))
    assert both.cached_tokens == FULL and is_same(first, both)

    assert engine.ask_drives(prompt(0), cache_salt="a").cached_tokens == 0
    assert engine.ask_drives(prompt(0), cache_salt="a").cached_tokens == FULL
    assert engine.ask_drives(prompt(0), cache_salt="b").cached_tokens == 0

    engine.llm.reset_prefix_cache()
    for answer in engine.ask_all(4 * [prompt(0)]):
        assert answer.cached_tokens == FULL and is_same(first, answer)


def test_a_hit_needs_no_prefix_caching_on_the_gpu(start):
    engine = start(enable_prefix_caching=False)
    first, again = engine.ask(prompt(0)), engine.ask(prompt(0))
    assert again.cached_tokens == FULL and is_same(first, again)


def test_a_damaged_block_is_recomputed_and_saved_again(start, kv):
    engine = start()
    first = engine.ask(prompt(0))
    damage(kv)
    for hit_tokens in (0, FULL):
        assert is_same(first, engine.ask_drives(prompt(0)))
        assert engine.metrics("damaged") == engine.metrics("failed_loads") == [1]
        assert engine.metrics("hit_tokens") == [hit_tokens]


@pytest.mark.parametrize("fault", ["truncated", "removed"])
def test_an_unreadable_segment_costs_one_recompute(start, kv, fault):
    first = start().ask(prompt(0))
    engine = start()
    segments = list(kv.glob("*.segment"))
    assert segments
    for segment in segments:
        os.truncate(segment, 0) if fault == "truncated" else segment.unlink()
    answers = [engine.ask_drives(prompt(0)) for _ in range(3)]
    assert all(is_same(first, answer) for answer in answers)
    assert answers[1].cached_tokens == FULL and engine.metrics("failed_loads") <= [1]


def test_a_layerwise_load_of_a_damaged_block_emits_and_saves_nothing(start, kv):
    longer = prompt(0) + prompt(1)
    engine = start(settings={"load": "layerwise"})
    engine.ask(prompt(0))
    damage(kv)
    failed = engine.ask_drives(longer)
    assert (failed.finish_reason, failed.logprobs) == ("error", [])
    # With the damaged block stored again, the blocks that were computed from it would be in reach.
    engine.ask(prompt(0))
    engine = start(settings={"load": "layerwise"})
    answer = engine.ask(longer)
    assert answer.cached_tokens == FULL and is_same(answer, engine.ask_uncached(longer))


def test_a_full_drive_drops_saves(start):
    engine = start()
    # A GPU's kernels are compiled into files when they are first used.
    engine.ask(prompt(1)[: BLOCK // 2])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        first = engine.ask(prompt(0))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert engine.metrics("dropped_saves") == [6]
    answers = [engine.ask_drives(prompt(0)) for _ in range(2)]
    assert [answer.cached_tokens for answer in answers] == [0, FULL]
    assert all(is_same(first, answer) for answer in answers)


@pytest.mark.parametrize("load", ["async", "layerwise"])
def test_preempted_requests_resume_from_the_drives_and_save_only_their_own_kv(start, load):
    prompts = [prompt(seed, 2) for seed in range(4)]
    engine = start(settings={"load": load}, num_gpu_blocks_override=14, max_model_len=256)
    crowded = engine.ask_all(prompts, tokens=3 * BLOCK)
    [preemptions] = [one for one in engine.llm.get_metrics() if one.name == "vllm:num_preemptions"]
    assert preemptions.value > 0 and engine.metrics("hit_tokens") > [0]
    for one, answer in zip(prompts, crowded, strict=True):
        hit, uncached = engine.ask_drives(one), engine.ask_uncached(one)
        assert hit.cached_tokens == 2 * BLOCK and is_same(hit, uncached)
        answer.logprobs = answer.logprobs[:3]
        assert is_same(answer, uncached)


def test_a_slow_save_keeps_a_preempted_requests_blocks_from_the_next(start, monkeypatch):
    late, start_step = collections.deque([[]] * 30), Worker.start_step

    def start_saves_late(worker, plan):
        late.append(plan.saves)
        start_step(worker, dataclasses.replace(plan, saves=late.popleft()))

    monkeypatch.setattr(Worker, "start_step", start_saves_late)
    monkeypatch.setattr("tutti_storage.vllm._saves._GRACE_SECONDS", 1000)
    # The cache is full after the prompts, and each needs another block two tokens later.
    prompts = [prompt(seed, 3)[:-3] for seed in range(4)]
    engine = start(num_gpu_blocks_override=13, max_model_len=256)
    engine.ask_all(prompts, tokens=BLOCK)
    for one in prompts:
        hit = engine.ask_drives(one)
        assert hit.cached_tokens == 2 * BLOCK and is_same(hit, engine.ask_uncached(one))


def abort(engine, text, steps):
    engine.llm.llm_engine.abort_request([engine.begin(text, steps, tokens=100)])


def preempt_once_scheduled(engine, text):
    """As the priority policy does, when a more urgent request later in the step lacks blocks."""
    scheduler = engine.core.scheduler
    engine.begin(text, steps=1)
    request = scheduler.running.pop()
    scheduler.kv_cache_manager.allocate_slots(request, 2 * BLOCK)
    scheduler._preempt_request(request, 0)


def reset_before_a_load_reports(engine, text):
    """As with asynchronous scheduling. The GPU has the first block only until the reset."""
    scheduler, executor = engine.core.scheduler, engine.core.model_executor

    def run():
        step = scheduler.schedule()
        return step, executor.execute_model(step) or executor.sample_tokens(None)

    engine.ask(text[: BLOCK + 1])
    engine.begin(text, steps=0)
    first = run()
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    for step, output in [first, run()]:
        scheduler.update_from_output(step, output)


@pytest.mark.parametrize("load", ["async", "layerwise"])
def test_a_request_that_is_cut_short_frees_every_block_and_leaves_no_wrong_kv(start, load):
    engine = start(settings={"load": load}, max_num_batched_tokens=2 * BLOCK)
    engine.ask(prompt(0))
    cases = [(prompt(0) + prompt(n), functools.partial(abort, steps=n)) for n in range(1, 7)]
    # These two drive the scheduler by hand, which needs an engine with no step in flight.
    if engine.core.batch_queue is None:
        cases += [(prompt(7), preempt_once_scheduled), (prompt(0), reset_before_a_load_reports)]
    for text, cut_short in cases:
        assert engine.llm.reset_prefix_cache()
        cut_short(engine, text)
        engine.finish()
        assert engine.core.scheduler.kv_cache_manager.block_pool.get_usage() == 0
        assert is_same(engine.ask_drives(text), engine.ask_uncached(text))


def test_an_abort_during_another_connectors_load_saves_nothing(start, kv):
    first = start().ask(prompt(0))
    damage(kv)
    engine = start(kv_transfer_config=together(connector(kv), connector(kv, name="second")))
    engine.llm.llm_engine.abort_request([engine.begin(prompt(0), steps=1)])
    engine.finish()
    again = start(settings={"name": "second"}).ask(prompt(0))
    assert again.cached_tokens == 0 and is_same(first, again)


def test_a_pause_keeps_the_blocks_and_a_request_that_is_loading(start):
    # The request needs over half the cache, so it cannot load again beside its own reservation.
    engine = start(num_gpu_blocks_override=10, max_model_len=256)
    first = engine.ask(prompt(0))
    saved = engine.metrics("saved_bytes")
    engine.llm.reset_prefix_cache()
    engine.begin(prompt(0), steps=1)
    engine.core.pause_scheduler("keep")
    engine.core.resume_scheduler()
    assert is_same(first, *engine.finish())
    assert engine.metrics("saved_bytes") == saved and engine.metrics("failed_loads") == [0]


def test_a_request_that_is_preempted_at_once_is_looked_up_again(start, kv, tmp_path, monkeypatch):
    monkeypatch.setattr("tutti_storage.vllm._scheduler._LOOKUP_SECONDS", 1000)
    model = write_model(tmp_path / "window", **FAMILIES["sliding-window"])
    tutti_storage.Store(kv, "8MiB", name="vllm").close()
    # With any connector that loads, vLLM cannot preempt a request while a step of it is in flight.
    engine = start(model, settings={"access_mode": "read"}, async_scheduling=False)
    text = prompt(0)[: BLOCK - 1]
    engine.begin(text, steps=4, tokens=8)
    engine.llm.reset_prefix_cache(reset_running_requests=True)
    assert is_same(*engine.finish(), engine.ask(text, tokens=8))


def test_a_prefix_that_always_hits_in_the_gpu_is_not_evicted_from_the_store(start):
    engine = start(settings=SMALL)
    for seed in range(1, 50):
        engine.ask(prompt(0), tokens=1)
        engine.ask(prompt(seed), tokens=1)
    # A save would put the prefix back, and so hide its eviction.
    [saved], [evictions] = engine.metrics("saved_bytes"), engine.metrics("evictions")
    engine.ask(prompt(50), tokens=1)
    assert evictions > 0 and 50 * engine.metrics("saved_bytes")[0] == 51 * saved
    engine = start(settings=SMALL)
    assert [engine.ask(prompt(seed)).cached_tokens for seed in (0, 1)] == [FULL, 0]


@pytest.mark.parametrize("setting", [{"read_only": True}, {"access_mode": "read"}])
def test_a_reader_changes_nothing_though_its_capacity_is_smaller(start, kv, setting):
    def files():
        return {path: (path.read_bytes(), path.stat().st_mode) for path in kv.iterdir()}

    start().ask_all([prompt(seed) for seed in range(40)], tokens=1)
    start(kv_transfer_config=None)
    before = files()
    reader = start(settings={**setting, **SMALL})
    assert [reader.ask(prompt(seed)).cached_tokens for seed in (0, 39, 40)] == [FULL, FULL, 0]
    assert reader.llm.reset_prefix_cache(reset_connector=True)
    assert before == files() != {}
    writer = start(settings={"access_mode": "write", "capacity": None})
    assert writer.ask(prompt(0)).cached_tokens == 0
    assert writer.metrics("capacity_bytes") == [256 << 20]


def test_blocks_outlast_a_brief_failure_of_every_read(start, monkeypatch):
    engine = start()
    first = engine.ask(prompt(0))
    delete = Worker._delete_unreadable
    calls = []

    def as_if_unreadable(worker, namespace, blocks, results):
        calls.append(namespace)
        delete(worker, namespace, blocks, [tutti_storage.DeviceError("EIO")] * len(results))
        worker._deletes.submit(int).result()

    monkeypatch.setattr(Worker, "_delete_unreadable", as_if_unreadable)
    for _ in range(3):
        answer = engine.ask_drives(prompt(0))
        assert answer.cached_tokens == FULL and is_same(first, answer)
    assert len(calls) == 3
    monkeypatch.setattr("tutti_storage.vllm._worker._OUTAGE_SECONDS_MAX", 0)
    assert [engine.ask_drives(prompt(0)).cached_tokens for _ in range(2)] == [FULL, 0]


def test_two_stores_are_both_in_the_metrics(start, kv, tmp_path):
    (tmp_path / "other").mkdir()
    both = together(connector(kv), connector(tmp_path / "other", capacity="64MiB"))
    engine = start(kv_transfer_config=both)
    engine.ask(prompt(0))
    assert engine.ask_drives(prompt(0)).cached_tokens == FULL
    assert engine.metrics("keys") == [6, 6]
    assert engine.metrics("capacity_bytes") == [256 << 20, 64 << 20]
    assert engine.metrics("hit_tokens") == [FULL, 0]
    assert engine.metrics("loaded_bytes")[0] == engine.metrics("saved_bytes")[0] > 0
    assert engine.metrics("load_seconds")[0] == 1


def test_every_backend_serves(start, location):
    for directory in location if isinstance(location, list) else []:
        directory.mkdir()
    engine = start(kv_transfer_config=connector(location, capacity="64MiB"))
    first, again = engine.ask(prompt(0)), engine.ask_drives(prompt(0))
    assert again.cached_tokens == FULL and is_same(first, again)


def test_events_follow_what_the_drives_hold(start_with_events):
    engine, hashes = start_with_events(SMALL)
    engine.ask(prompt(0))
    assert hashes(BlockStored) == hashes(BlockStored, "GPU") != []
    engine.ask_all([prompt(seed) for seed in range(1, 40)], tokens=1)
    held = set(hashes(BlockStored)) - set(hashes(BlockRemoved))
    assert [len(held)] == engine.metrics("keys") < [6 * 40]
    engine.llm.reset_prefix_cache(reset_connector=True)
    engine.finish()
    assert sorted(hashes(BlockStored)) == sorted(hashes(BlockRemoved))


def test_the_gate_refuses_a_new_prefix_and_admits_it_when_it_comes_again(start_with_events):
    engine, hashes = start_with_events(SMALL)
    # A loop over more than the capacity never hits in the store, which closes the gate.
    for _ in range(2):
        assert engine.llm.reset_prefix_cache()
        engine.ask_all([prompt(seed) for seed in range(1, 40)], tokens=1)
    [refused], saved = engine.metrics("refused_puts"), engine.metrics("saved_bytes")
    published = len(hashes(BlockStored))

    first = engine.ask(prompt(0))
    assert engine.metrics("refused_puts") == [refused + 6]
    assert engine.metrics("saved_bytes") == saved and len(hashes(BlockStored)) == published
    # A request offers its blocks again even if the GPU still has them. Blocks whose keys collide
    # in the gate's table are admitted one request after another.
    for _ in range(6):
        engine.ask(prompt(0))
    assert len(hashes(BlockStored)) == published + 6
    hit = engine.ask_drives(prompt(0))
    assert hit.cached_tokens == FULL and is_same(first, hit)
    assert engine.metrics("dropped_saves") == engine.metrics("failed_loads") == [0]


def test_one_of_the_ranks_that_hold_the_same_kv_in_a_store_saves_it(start, monkeypatch):
    places = [(0, "a"), (0, "a"), (0, "b"), (1, "b")]
    ranks = [
        Rank(number, shard, "node", store, (), {}) for number, (shard, store) in enumerate(places)
    ]
    assert savers(ranks) == [1, 2, 3]
    # A rank that has no id yet shares the store of its node.
    assert savers([ranks[0], dataclasses.replace(ranks[1], store_id=None)]) == [1]
    monkeypatch.setattr("tutti_storage.vllm._scheduler.savers", lambda _: [1])
    engine = start()
    engine.ask(prompt(0))
    assert engine.metrics("keys") == engine.metrics("dropped_saves") == [0]


def test_pipeline_stages_share_no_shard_though_only_one_replicates_its_kv(kv, monkeypatch):
    monkeypatch.setattr("tutti_storage.vllm._worker.get_node_count", lambda: 1)
    settings, shards = _settings.read(KVTransferConfig(**connector(kv))), []
    for rank, replicas in enumerate([1, 1, 2, 2]):
        parallel = SimpleNamespace(rank=rank, world_size=4, nnodes=1, data_parallel_index=0)
        config = SimpleNamespace(parallel_config=parallel, speculative_config=None)
        cache_config = SimpleNamespace(kv_tp_replicas=replicas, kv_cache_groups=[])
        with contextlib.closing(Worker(settings, config, cache_config)) as worker:
            shards.append(worker.describe()[0].shard)
    assert shards == [0, 1, 2, 2]


def test_an_expired_prefix_is_retracted_recomputed_and_saved_again(start_with_events):
    engine, hashes = start_with_events({"ttl": "1s"})
    first = engine.ask(prompt(0))
    [saved] = engine.metrics("saved_bytes")
    # An idle engine reads no statistics. This prompt is too short to save a block.
    wait_until(lambda: engine.ask(prompt(1)[:2], tokens=1) and engine.metrics("expired") == [6])
    engine.finish()
    assert sorted(hashes(BlockRemoved)) == sorted(hashes(BlockStored))
    again = engine.ask_drives(prompt(0))
    assert again.cached_tokens == 0 and is_same(first, again)
    assert engine.metrics("saved_bytes") == [2 * saved] > [0]
    assert engine.metrics("failed_loads") == [0]
