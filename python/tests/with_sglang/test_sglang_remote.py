"""Backends on separate drives that share one bucket."""

import pytest
from helpers import wait_until
from sglang_parent import PAGES, hit, statistics

KEYS = [f"{number:064x}" for number in range(64)]


@pytest.fixture
def node(bucket, tmp_path):
    """The settings of a node with a drive of its own."""

    def node(name):
        (tmp_path / name).mkdir()
        return {"path": tmp_path / name, "remote": bucket}

    return node


def counted(proxy, call, *arguments, **options):
    """The call's result, and how many times it read from the bucket."""
    before = proxy.counts
    result = call(*arguments, **options)
    made = proxy.counts - before
    return result, made["GET"] + made["HEAD"]


def test_a_second_server_hits_the_firsts_prefix_until_its_weights_change(
    serve, node, models, tmp_path
):
    first, second = serve(wait=False, **node("a")), serve(**node("b"))
    _, logprobs = first.wait_until_ready().generate(1)
    first.generate(2)
    wait_until(lambda: statistics(tmp_path / "a")["remote_uploads"] == 2 * PAGES)
    assert second.generate(1) == hit(logprobs)
    second.post("/update_weights_from_disk", model_path=str(models / "tuned"))
    assert second.generate(2)[0] == 0


def test_few_requests_reach_the_bucket(s3_proxy, rank, node):
    pools = {"kv": "mha", "mamba": "mamba"}
    writer, reader = (rank(pools=pools, **node(name)) for name in "ab")
    pages = writer.fill()
    assert counted(s3_proxy, writer.move, "set", KEYS[:20], range(20)) == ([True] * 20, 0)
    assert writer.move("set", [KEYS[7], KEYS[19]], [0, 1], "mamba") == [True] * 2
    writer.call_store("flush")

    new = [f"new {key}" for key in KEYS]
    assert counted(s3_proxy, reader.call, "batch_exists", new) == (0, 1)
    assert counted(s3_proxy, reader.restorable, new, mamba=1) == ([], 1)
    assert counted(s3_proxy, reader.call, "batch_exists", KEYS) == (20, 1 + 32)
    assert counted(s3_proxy, reader.restorable, KEYS[:20], mamba=1) == ([20], 20 + 1)
    assert reader.restorable(KEYS[:15], mamba=1) == [8]
    assert reader.move("get", KEYS[:20], range(20), "kv", False) == [True] * 20
    assert reader.read()[:20] == pages[:20]

    # The pages are now on the reader's drive, so only the first one after them is asked for.
    reader.call_store("flush")
    assert counted(s3_proxy, reader.call, "batch_exists", KEYS) == (20, 1)
    assert counted(s3_proxy, writer.restorable, KEYS[:20], mamba=1) == ([8, 20], 0)


def test_a_clear_or_a_failing_bucket_costs_only_this_nodes_remote_hits(s3_proxy, rank, node):
    cleared, other = (rank(**node(name)) for name in "ab")
    assert cleared.move("set", KEYS[:4], range(4)) == [True] * 4
    cleared.call_store("flush")
    cleared.call("clear")
    assert [one.call("batch_exists", KEYS) for one in (cleared, other)] == [0, 4]

    s3_proxy.inject("denied")
    assert other.move("get", KEYS[:4], range(4)) == [False] * 4
    assert other.move("set", KEYS[:2], range(2)) == [True] * 2
    assert other.call("batch_exists", KEYS) == 2
