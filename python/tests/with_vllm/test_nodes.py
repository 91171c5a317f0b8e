"""Engines with separate drives and one bucket."""

import pytest
from engines import BLOCK, FAMILIES, FULL, HAS_GPU, connector, is_same, prompt, write_model


@pytest.fixture
def start_node(start, tmp_path, bucket):
    """Starts an engine on the drives of the node with this name, after stopping the one before."""

    def start_node(name, *model, settings={}, **arguments):  # noqa: B006
        (tmp_path / name).mkdir(exist_ok=True)
        config = connector(tmp_path / name, remote=bucket, **settings)
        return start(*model, kv_transfer_config=config, **arguments)

    return start_node


@pytest.mark.parametrize("family", [None, *FAMILIES])
def test_a_new_node_hits_what_another_computed(start_node, tmp_path, family):
    if not HAS_GPU and family not in (None, "window-and-full"):
        pytest.skip("needs a GPU")
    model = write_model(tmp_path / "family", **FAMILIES.get(family, {}))
    engine = start_node("first", model, enable_prefix_caching=True)
    firsts = [engine.ask(prompt(seed, 8)) for seed in range(5)]
    settings = {} if family else {"load": "layerwise"}
    engine = start_node("second", model, settings=settings, enable_prefix_caching=True)
    # The two downloads of each prompt race.
    for seed, first in enumerate(firsts):
        both = engine.ask_all([prompt(seed, 8)] * 2)
        assert all(one.cached_tokens >= 6 * BLOCK and is_same(first, one) for one in both)
    assert engine.metrics("hit_tokens") >= [both[0].cached_tokens]


def test_a_burst_that_shares_a_start_gets_every_hit_and_each_block_once(start_node):
    prompts = [prompt(0, 2)[:-1] + prompt(seed, 4) for seed in range(1, 4)]
    engine = start_node("first")
    firsts = [engine.ask(one) for one in prompts]
    engine = start_node("second")
    for first, again in zip(firsts, engine.ask_all(prompts), strict=True):
        assert again.cached_tokens == FULL and is_same(first, again)
    assert engine.metrics("remote_hits") == [2 + 3 * 4]


def test_a_reset_needs_no_bucket_and_other_weights_never_hit(start_node, s3_proxy, tmp_path):
    start_node("first").ask(prompt(0))
    engine = start_node("second")
    s3_proxy.requests.clear()
    assert engine.llm.reset_prefix_cache(reset_connector=True) and not s3_proxy.requests
    assert start_node("second").ask(prompt(0)).cached_tokens == 0
    assert start_node("third").ask(prompt(0)).cached_tokens == FULL
    other = write_model(tmp_path / "other", seed=1)
    assert start_node("fourth", other).ask(prompt(0)).cached_tokens == 0
