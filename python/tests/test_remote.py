"""Stores with separate drives and one bucket."""

import os
import random
import shutil

import pytest
import tutti_storage as tutti
from helpers import DELAY_CYCLES, random_tensor, wait_until
from remote_nodes import SIZE, fetch, keys, objects, value


def test_another_node_hits_and_keeps_the_values(node, s3_proxy):
    first, second = node("first"), node("second")
    first.put(keys(20), map(value, range(20)))
    first.flush()
    assert second.contains([*keys(2), "absent"]) == [True, True, False]
    assert second.contains(keys(2), remote=False) == [False, False]
    assert second.part_sizes(["key 0", "absent"]) == [[SIZE], None]
    s3_proxy.requests.clear()
    for _ in range(2):
        assert fetch(second, keys(20)) == list(map(value, range(20)))
    second.flush()
    assert s3_proxy.counts == {"GET": 20}
    counts = second.statistics()
    assert (counts["remote_hits"], counts["remote_uploads"], counts["keys"]) == (20, 0, 20)
    assert first.statistics()["remote_written_bytes"] == counts["remote_read_bytes"] == 20 * SIZE


def test_namespaces_and_names_are_apart(node):
    node("first", namespace="a").put(["key"], [value(0)])
    node("first", namespace="a").close()
    wait_until(lambda: node("second", namespace="a").contains(["key"]) == [True])
    assert fetch(node("third", namespace="b"), ["key"]) == [None]
    assert fetch(node("fourth", namespace="a", name="other"), ["key"]) == [None]


def test_some_parts_reach_any_memory_behind_earlier_kernels(node, torch, device):
    sizes = [1, 9 << 20, 4096, 70_001]
    parts = [random_tensor(torch, size, device, seed) for seed, size in enumerate(sizes)]
    with node("first") as first:
        first.put(["key"], [parts])
    second = node("second")
    target = [torch.empty_like(part) for part in parts[1:3]]
    if device.type == "cuda":
        torch.cuda._sleep(DELAY_CYCLES)
    target[0].zero_()
    assert second.get(["key", "absent"], [target, [bytearray(1)]], parts=range(1, 3)) == [
        True,
        False,
    ]
    assert all(map(torch.equal, target, parts[1:3]))
    assert second.part_sizes(["key"], remote=False) == [sizes]
    with pytest.raises(tutti.InvalidArgumentError, match="buffer has 5"):
        node("third").get(["key"], [bytearray(5)])


@pytest.mark.parametrize("by_layer", [False, True])
def test_blocks_come_from_the_drives_and_the_bucket_together(node, torch, device, by_layer):
    source = random_tensor(torch, 3 * 8 * 1001, device).view(3, 8, -1)
    target, table = torch.zeros_like(source), random.Random(0).sample(range(8), 8)
    with node("first") as first:
        cache = first.register_pages(source)
        cache.put(keys(4), range(4)), cache.put(keys(8), range(8), replace=False)
    second = node("second")
    assert second.submit_prefetch(["key 1", "key 6", "absent"]).wait() == [True, True, False]
    transfer = second.register_pages(target).submit_get(keys(8), table, by_layer=by_layer)
    assert transfer.wait_for_layer(2) and transfer.wait() == [True] * 8
    assert torch.equal(target[:, table], source) and transfer.moved_bytes() == source.numel()
    assert second.register_pages(target).get(["absent"], [0]) == [False]
    assert second.statistics()["failed_gets"] == 0


def test_a_store_that_is_small_or_read_only_still_gets_every_value(node):
    with node("first", "4MiB") as first:
        for at in range(0, 160, 16):
            first.put(keys(at + 16)[at:], map(value, range(at, at + 16)))
            first.flush()
        assert fetch(first, keys(160)) == list(map(value, range(160)))
    reader = node("first", None, read_only=True)
    assert fetch(reader, keys(160)) == list(map(value, range(160)))


def test_a_replace_reaches_nodes_that_lack_the_key(node):
    first, second = node("first"), node("second")
    for number in range(5):
        first.put(["key"], [value(number)])
    first.flush()
    assert fetch(second, ["key"]) == [value(4)]


@pytest.mark.parametrize(
    "change", ["delete", "replace", "replace evicted", "forget", "no remote", "replace elsewhere"]
)
def test_a_change_needs_no_bucket_and_the_old_value_never_returns(node, s3_proxy, change):
    def evict(store):
        with node("first", "4MiB", remote=None, namespace="filler") as filler:
            while store.contains(["key"], remote=False) != [False]:
                filler.put([os.urandom(8) for _ in range(16)], [value(0)] * 16)

    store = node("first", "4MiB")
    store.put(["key", "other"], [value(0), value(1)])
    store.flush()
    s3_proxy.inject("full")
    if change.startswith("replace "):
        evict(store)
    if change.startswith("replace"):
        writer = node("first", "4MiB", remote=None) if change == "replace elsewhere" else store
        writer.put(["key"], [value(2)])
        writer is store or writer.close()
        evict(store)
    elif change == "no remote":
        with node("first", "4MiB", remote=None) as plain:
            plain.delete(["key"])
    else:
        s3_proxy.inject("silent")
        store.delete(["key"]) if change == "delete" else store._forget("")
        s3_proxy.heal()
    assert fetch(store, ["key"]) == [None]
    store.close()
    s3_proxy.heal()
    store = node("first", "4MiB")
    assert fetch(store, ["key", "other"]) == [None, None if change == "forget" else value(1)]
    assert fetch(node("second"), ["key"]) == [value(0)]
    with node("third") as third:
        third.put(["key"], [value(3)])
    assert fetch(store, ["key"]) == [value(3)]


@pytest.mark.parametrize("is_flushed", [False, True])
def test_a_kill_revives_no_value_and_after_a_flush_costs_no_hit(node, run, bucket, is_flushed):
    with node("first") as first:
        first.put(keys(2), [value(0), value(1)])
    program = f"""
        os.environ["AWS_SECRET_ACCESS_KEY"] = "wrong, so that nothing is uploaded"
        store = tutti.Store("second", "64MiB", remote={bucket!r})
        store.put(["key 0"], [b"new"])
        {"store.flush()" if is_flushed else ""}
        os.kill(os.getpid(), 9)
    """
    run(program, status=-9)
    second = node("second")
    second._delete_in("", keys(1))
    assert fetch(second, keys(2)) == [None, value(1) if is_flushed else None]


def test_putting_the_same_keys_again_hides_no_others(node):
    with node("first") as first:
        first.put(["other"], [value(0)])
    with node("second") as second:
        for _ in range(2):
            second.put(keys(200), [b"same"] * 200)
            second.flush()
    assert fetch(node("second"), ["other"]) == [value(0)]


def test_a_clear_removes_only_its_own_objects_for_every_node(node, bucket):
    for options in [{"namespace": "a"}, {"namespace": "b"}, {"name": "other"}]:
        with node("first", **options) as store:
            store.put(keys(3), map(value, range(3)))
    node("second").clear("a")
    assert fetch(node("third", namespace="a"), keys(3)) == [None] * 3
    assert len(objects(bucket)) == 6
    node("second").clear()
    assert [uri.split("/")[-2] for uri in objects(bucket)] == ["other.v1"] * 3


def test_a_clear_reaches_the_bucket_while_a_drive_is_absent(bucket, tmp_path):
    drives = [tmp_path / name for name in "abc"]
    [drive.mkdir() for drive in drives]
    with tutti.Store(drives, "64MiB", remote=bucket) as store:
        store.put(keys(3), map(value, range(3)))
    with pytest.raises(tutti.NotReadyError, match="closed"):
        store.clear()
    shutil.rmtree(drives[2])
    with tutti.Store(drives, remote=bucket) as store:
        assert len(objects(bucket)) == 3
        with pytest.raises(tutti.NotReadyError, match="keeps their bytes"):
            store.clear()
    assert not objects(bucket)


def test_a_value_expires_on_every_node_and_old_objects_are_removed(node, bucket):
    with node("first", ttl="3s") as first:
        first.put(["key"], [value(0)])
    second = node("second")
    assert fetch(second, ["key"]) in ([value(0)], [None])
    wait_until(lambda: fetch(second, ["key"]) == [None])
    [old] = objects(bucket)
    second.put(["kept"], [value(1)])
    second.flush()
    assert len(objects(bucket)) == 2
    with node("third", remote_ttl="2s") as third:
        third.put(["new"], [value(2)])
    assert old not in objects(bucket)


def test_a_chain_costs_a_few_requests_and_branches_share_their_start(node, s3_proxy):
    def open_engine(name):
        return node(name, opener=tutti.Store._for_server, for_engine=True, **engine)

    def save(store, chain, uploads=1):
        store.put(chain, [key.encode().ljust(100) for key in chain])
        for _ in range(uploads):
            store._upload("", chain, 100)
        store.flush()
        s3_proxy.heal()

    def load(store, chain):
        s3_proxy.requests.clear()
        hits = store._submit_download("", chain, 100).wait()
        assert fetch(store, chain, 100) == [
            key.encode().ljust(100) if hit else None for key, hit in zip(chain, hits, strict=True)
        ]
        return sum(hits), s3_proxy.counts["GET"]

    engine = {"name": "kv", "scheme": None, "ttl": None, "admission_gate": False}
    trunk, branch = keys(300), keys(100) + [f"branch {number}" for number in range(100)]
    first = open_engine("first")
    # A second upload, as at the end of a short request, finds the first still under way.
    s3_proxy.delay = 0.05
    save(first, trunk, uploads=2), save(open_engine("second"), branch)
    assert s3_proxy.counts["PUT"] == 5 + 3
    s3_proxy.requests.clear()
    save(first, trunk)
    assert not s3_proxy.requests
    third = open_engine("third")
    assert load(third, [f"cold {number}" for number in range(300)]) == (0, 1)
    assert load(third, branch) == (200, 5)
    assert load(third, [*trunk, "new"]) == (300, 5)


def test_a_remote_ttl_needs_a_remote(tmp_path):
    with pytest.raises(tutti.InvalidArgumentError, match="set `remote` too"):
        tutti.Store(tmp_path / "kv", "64MiB", remote_ttl="1h")


@pytest.mark.parametrize("remote", ["", "bucket/prefix", "s3://key:secret@host/bucket", 5])
def test_a_bad_url_is_refused_before_anything_is_made(tmp_path, remote):
    with pytest.raises(
        (tutti.InvalidArgumentError, TypeError), match="s3://bucket/prefix"
    ) as error:
        tutti.Store(tmp_path / "kv", "64MiB", remote=remote)
    assert "secret" not in str(error.value) and not (tmp_path / "kv").exists()
