"""`benchmarks/size_cluster.py`, on a trace that is small enough to count by hand."""

import json

import pytest
import size_cluster
from runs import KIB, MIB
from size_cluster import Model, Node, Replay, Request

# A block is 2 MiB, and a span is 16 blocks or 256 tokens.
LLAMA = Model(128 * KIB, block_tokens=16, shards=1, hidden_size=4096, prefill_seconds=1.314)


def test_each_request_costs_what_the_remote_level_asks():
    replay, first, second = Replay(LLAMA, ttl_seconds=3600), Node(), Node()

    def serve(node, *request):
        replay.totals = totals = size_cluster.Totals()
        replay.serve(Request(*request), node)
        return totals.gets, totals.puts, totals.written_bytes / MIB, totals.remote_tokens

    # One lookup misses. Each of two spans is checked and written, and then two generated blocks.
    assert serve(first, 0, 512, 33, [0]) == (1 + 3, 3, 68, 0)
    # Two spans hit, each with an index and four ranges. The third misses, and the fourth is asked
    # for in vain. The upload checks all four, and writes two.
    assert serve(second, 1, 1024, 1, [0, 1]) == (2 * 5 + 2 + 4, 2, 64, 512)
    assert replay.totals.read_bytes == 64 * MIB + 4 * 64 * KIB
    # A local hit asks nothing until the node has forgotten what the bucket has.
    assert serve(second, 2, 1024, 1, [0, 1]) == (0, 0, 0, 0)
    assert serve(second, 700, 1024, 1, [0, 1]) == (4, 0, 0, 0)
    # Expired objects miss, and are written again.
    assert serve(first, 4000, 1024, 1, [0, 1]) == (1 + 4, 4, 128, 0)


def test_the_report_scales_a_request_to_the_cluster(tmp_path, capsys):
    path = tmp_path / "trace.jsonl"
    request = {"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [2**70]}
    path.write_text(json.dumps(request))
    size_cluster.main([str(path), "--nodes", "50", "--rate", "2"])
    report = dict(line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    # Each of 100 requests a second makes 3 GETs and 2 PUTs, so 720,000 objects are live. A sweep
    # comes every 125 PUTs. It lists with 5, 4 and 3 digits, and then 3 pages with 2 digits.
    assert (report["GETs a second"], report["LISTs a second"]) == ("300", "9.6")
    # (300 * 0.0004 + 209.6 * 0.005) / 1,000 for each of 2,628,000 seconds.
    assert report["Requests, $ a month"] == "3,070"
    # 720,000 + 125 * 256 objects of 32 MiB are 23,500 GiB.
    assert (report["Stored, TB"], report["Storage, $ a month"]) == ("25.2", "540")
    assert size_cluster.storage_dollars(600_000) == pytest.approx(1177.6 + 10137.6 + 1848)

    path.write_text(json.dumps(request | {"input_length": 513}))
    with pytest.raises(SystemExit, match="line 1 .*1 ids for 513 tokens"):
        size_cluster.main([str(path)])
