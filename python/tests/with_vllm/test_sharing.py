"""An engine whose store has other users, and several drives."""

import shutil

import pytest
import tutti_storage as tutti
from engines import BLOCK, FULL, connector, is_same, prompt
from helpers import other_process, wait_until
from vllm.distributed.kv_events import BlockRemoved, BlockStored


@pytest.fixture(autouse=True)
def prompt_statistics(monkeypatch):
    monkeypatch.setattr("tutti_storage.vllm._scheduler._STATISTICS_SECONDS", 0)


def make_drives(tmp_path, count):
    paths = [tmp_path / f"drive{number}" for number in range(count)]
    for path in paths:
        path.mkdir()
    return paths


def step_until(engine, condition):
    """An idle engine reads no statistics. This prompt is too short to save a block."""
    wait_until(lambda: engine.ask([10, 11], tokens=1) and condition())


def test_it_starts_without_a_drive_and_one_recompute_fills_the_holes(start_with_events, tmp_path):
    paths = make_drives(tmp_path, 3)
    engine, _ = start_with_events({}, kv_transfer_config=connector(paths))
    first = engine.ask(prompt(0))
    [saved] = engine.metrics("saved_bytes")
    assert (engine.metrics("listed_drives"), engine.metrics("failed_drives")) == ([3], [0])
    assert not any(tmp_path.rglob("striped"))
    start_with_events({}, kv_transfer_config=None)

    shutil.rmtree(paths[0])
    engine, _ = start_with_events({}, kv_transfer_config=connector(paths, capacity=None))
    with_holes, whole = engine.ask(prompt(0)), engine.ask_drives(prompt(0))
    assert with_holes.cached_tokens < 3 * BLOCK and whole.cached_tokens == FULL
    assert is_same(first, with_holes) and is_same(first, whole)
    assert engine.metrics("saved_bytes") == [saved / 3]
    assert (engine.metrics("listed_drives"), engine.metrics("failed_drives")) == ([3], [1])
    assert not paths[0].exists()


def test_one_recompute_fills_the_holes_of_a_lost_drive_despite_a_closed_gate(start, tmp_path):
    paths = make_drives(tmp_path, 6)
    engine = start(kv_transfer_config=connector(paths, capacity="12MiB"))
    # A loop over more than the capacity never hits in the store, which closes the gate.
    for _ in range(2):
        assert engine.llm.reset_prefix_cache()
        engine.ask_all([prompt(seed, 15) for seed in range(1, 32)], tokens=1)
    [refused], texts = engine.metrics("refused_puts"), [prompt(0, 12), prompt(99, 12)]
    firsts = engine.ask_all(texts)
    assert engine.metrics("refused_puts") == [refused + 24]
    engine.ask_all(texts)
    hits = [engine.ask_drives(text) for text in texts]
    assert [hit.cached_tokens for hit in hits] == [12 * BLOCK] * 2

    shutil.rmtree(paths[0])
    step_until(engine, lambda: engine.metrics("failed_drives") == [1])
    # The first prefix's saves expel the drive, so the store no longer has the second's lost keys.
    for text, first, hit in zip(texts, firsts, hits, strict=True):
        with_holes, whole = engine.ask_drives(text), engine.ask_drives(text)
        assert with_holes.cached_tokens < whole.cached_tokens == 12 * BLOCK
        assert is_same(first, with_holes) and is_same(hit, whole)
    engine.ask(prompt(100))
    assert engine.metrics("refused_puts") == [refused + 24 + 6]


def test_it_starts_while_the_owner_is_stopped(start, kv, monkeypatch):
    monkeypatch.setattr("tutti_storage.vllm._index._PAUSE_SECONDS", 0)
    first = start().ask(prompt(0))
    start(kv_transfer_config=None)
    with other_process(kv, name="vllm") as owner:
        with owner.stopped():
            engine = start()
            missed = engine.ask(prompt(0))
            assert missed.cached_tokens == 0 and is_same(first, missed)
        step_until(engine, lambda: engine.metrics("keys") == [6])
        wait_until(lambda: engine.ask_drives(prompt(0)) and engine.metrics("hit_tokens") > [0])
        hit = engine.ask_drives(prompt(0))
        assert hit.cached_tokens == FULL and is_same(first, hit)


@pytest.mark.parametrize("cause", ["clear", "eviction", "lost drive"])
def test_blocks_that_go_behind_its_back_are_retracted_and_saved_again(
    start_with_events, tmp_path, cause
):
    paths = make_drives(tmp_path, 2)
    with tutti.Store(paths, "8MiB", name="vllm") as other:
        engine, hashes = start_with_events({}, kv_transfer_config=connector(paths))
        first = engine.ask(prompt(0))
        if cause == "clear":
            other.clear()
        elif cause == "eviction":
            for number in range(200):
                other.put([b"%d" % number], [bytes(64 << 10)])
        else:
            shutil.rmtree(paths[0])
        lost = 3 if cause == "lost drive" else 6
        step_until(engine, lambda: len(hashes(BlockRemoved)) == lost)
        # The GPU still has the blocks, so they are saved with no recompute.
        assert engine.ask(prompt(0)).cached_tokens == FULL
        assert len(hashes(BlockStored)) == 6 + lost
        hit = engine.ask_drives(prompt(0))
        assert hit.cached_tokens == FULL and is_same(first, hit)


def test_a_block_that_is_cleared_between_its_lookup_and_its_compute_is_saved(start, kv):
    first = start().ask(prompt(0))
    # A server that only saves computes the blocks that its lookup finds, two at each step.
    engine = start(settings={"access_mode": "write"}, max_num_batched_tokens=2 * BLOCK)
    engine.begin(prompt(0), steps=1)
    with tutti.Store(kv, name="vllm") as other:
        other.clear()
        assert is_same(first, *engine.finish())
        # The first step's blocks may have been offered before the clear.
        assert other.statistics()["keys"] >= 4
