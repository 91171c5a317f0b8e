"""The backend as SGLang's factory makes it, on its host pools, with a process for each rank."""

import shutil
from multiprocessing.managers import RemoteError

import pytest
import tutti_storage as tutti

KEYS = [f"{number:064x}" for number in range(8)]
ALL = [True] * len(KEYS)
PAGE_FIRST = ["page_first", "page_first_direct"]


def save(rank, name="kv", pages=range(8)):
    assert all(rank.move("set", [KEYS[page] for page in pages], pages, name))


def assert_round_trip(writer, reader, name, may_copy=False):
    """The pages arrive in other slots of another process, and no other slot changes."""
    sources, targets = [5, 0, 63, 6, 7, 30, 2, 9], [1, 2, 3, 63, 0, 40, 12, 11]
    written, expected = writer.fill(name), reader.fill(name)
    # The second batch has some pages that are stored already.
    assert writer.move("set", KEYS[::3], sources[::3], name, may_copy) == ALL[::3]
    assert writer.move("set", KEYS, sources, name, may_copy) == ALL
    assert reader.move("get", [*KEYS, "new"], [*targets, 20], name, may_copy) == [*ALL, False]
    for source, target in zip(sources, targets, strict=True):
        expected[target] = written[source]
    assert reader.read(name) == expected


@pytest.mark.parametrize("layout", ["layer_first", *PAGE_FIRST, "page_head"])
def test_every_pool_in_every_layout(rank, layout):
    pools = {"kv": "mha"}
    if layout != "page_head":
        pools |= {"draft": "mla", "indexer": "indexer", "deepseek_v4_c4": "compressed"}
    if layout in PAGE_FIRST:
        pools |= {"swa": "asymmetric", "mamba": "mamba", "mamba with side states": "mamba+"}
    writer, reader = (rank("--hicache-mem-layout", layout, pools=pools) for _ in range(2))
    for name, kind in pools.items():
        has_no_addresses = kind == "mamba+" or (kind, layout) == ("indexer", "layer_first")
        assert_round_trip(writer, reader, name, may_copy=has_no_addresses)
    assert writer.call_store("statistics")["puts"] == len(pools) * len(KEYS)


def test_mla_ranks_read_one_copy_but_keep_their_own_state_and_draft_heads(rank):
    pools = {"kv": "mla", "indexer": "indexer", "mamba": "mamba", "draft": "mha"}
    first, *others = (
        rank(pools=pools, config={"tp_rank": number, "tp_size": size})
        for number, size in [(0, 2), (1, 2), (3, 4)]
    )
    for other in others:
        assert_round_trip(first, other, "kv")
    for name in ("indexer", "mamba", "draft"):
        save(first, name)
    for other in others:
        assert other.restorable(KEYS, indexer="all") == [*range(1, 9)]
        assert other.restorable(KEYS, mamba=1) == other.restorable(KEYS, draft="all") == []


def test_whatever_decides_a_pages_bytes_is_in_its_key(rank):
    def hits(*arguments, **changes):
        return rank(*arguments, **changes).call("batch_exists", KEYS)

    save(first := rank())
    assert hits("--download-dir", "/elsewhere", "--hicache-ratio", "3", config={"dp_rank": 1}) == 8
    for config in [{"tp_size": 2}, {"pp_size": 2}, {"attn_cp_size": 2}, {"model_name": "fp8"}]:
        first.attach(config)
        assert first.call("batch_exists", KEYS) == 0, config
    for arguments in [
        ["--hicache-mem-layout", "page_head"],
        ["--json-model-override-args", '{"rms_norm_eps": 0.1}'],
        ["--load-format", "dummy"],
    ]:
        assert hits(*arguments) == 0, arguments
    assert hits(namespace="weights-v2") == hits(model="tuned") == 0
    assert hits(environment={"SGLANG_PP_LAYER_PARTITION": "1,1"}) == 0


def test_a_hub_branch_that_moves_misses(rank, models, tmp_path):
    repository = tmp_path / "hub/models--team--model"
    (repository / "refs").mkdir(parents=True)

    def rank_at(commit):
        shutil.copytree(models / "llama", repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / "refs/main").write_text(commit)
        environment = {"HF_HUB_CACHE": str(repository.parent)}
        return rank("--model-path", "team/model", environment=environment)

    save(rank_at("a" * 40))
    assert [rank_at(digit * 40).call("batch_exists", KEYS) for digit in "ab"] == [8, 0]


def test_a_prefix_ends_where_every_pool_has_what_it_needs(rank):
    one = rank(pools={"kv": "mha", "indexer": "indexer", "swa": "mha", "mamba": "mamba"})
    save(one, pages=[0, 1, 2, 3, 4, 5, 7])
    save(one, "indexer", [0, 1, 2, 3, 5])
    save(one, "swa", [0, 2, 3, 4, 5])
    save(one, "mamba", [1, 3, 5, 7])
    assert one.call("batch_exists", KEYS) == 6
    assert [one.call("exists", key) for key in KEYS[5:]] == [True, False, True]
    assert one.restorable(KEYS, indexer="all") == [1, 2, 3, 4]
    assert one.restorable(KEYS, swa=2) == [1, 4, 5, 6]
    assert one.restorable(KEYS, mamba=1) == one.restorable(KEYS, mamba="blocks of 2") == [2, 4, 6]
    assert one.restorable(KEYS, swa=2, mamba=1) == [4, 6]
    assert one.restorable(KEYS, swa=2, mamba=1, indexer="all") == [4]


def test_a_main_pool_with_no_bytes_hits_only_as_far_as_the_others(rank):
    one = rank(pools={"kv": "logical", "deepseek_v4_c4": "compressed"})
    save(one)
    assert one.call("batch_exists", KEYS) == 0
    save(one, "deepseek_v4_c4", [0, 1, 2])
    assert one.restorable(KEYS, deepseek_v4_c4="all") == [1, 2, 3]
    assert one.move("get", KEYS[:3], range(3)) == ALL[:3]


def test_a_clear_drops_only_this_models_pages(rank):
    cleared, same, other = rank(), rank(), rank(model="tuned")
    save(cleared)
    save(other)
    cleared.call("clear")
    assert [one.call("batch_exists", KEYS) for one in (cleared, same, other)] == [0, 0, 8]
    save(same, pages=range(5))
    save(cleared, pages=range(3))
    assert [one.call("batch_exists", KEYS) for one in (cleared, same)] == [3, 5]


def test_a_decode_server_follows_updates_and_flushes(rank):
    one = rank(
        "--disaggregation-mode=decode",
        "--disaggregation-decode-enable-offload-kvcache",
        # SGLang wants this beside the manual's `--enable-hierarchical-cache`.
        "--disaggregation-decode-enable-radix-cache",
    )
    save(one)
    one.request("UpdateWeightFromDiskReqInput", model_path="tuned")
    assert one.call("batch_exists", KEYS) == 0
    save(one)
    one.request("UpdateWeightFromDiskReqInput", model_path="tuned", flush_cache=False)
    assert not any(one.move("set", KEYS, range(8)))
    one.request("FlushCacheReqInput")
    save(one)


def test_failures_cost_only_hits(rank, flip, tmp_path):
    one = rank("--hicache-mem-layout", "page_first", pools="mla")
    pages = one.fill()
    save(one)
    one.call_store("flush")
    flip(tmp_path / "kv", pages[2])
    assert one.move("get", KEYS, range(8)) == [page != 2 for page in range(8)]
    assert one.call("batch_exists", KEYS) == 2

    assert one.move("get", KEYS[:1], [1000]) == [False]
    assert "outside its host pool" in one.warnings()[-1]
    assert one.call("batch_exists", KEYS) == 2
    assert one.move("set", ["a", "b"], [0]) == [False, False]
    assert "give 64 for each" in one.warnings()[-1]
    assert one.call("batch_exists", KEYS) == 2

    one.call("close")
    warning_count = len(one.warnings())
    assert one.call("batch_exists", KEYS) == 0
    assert one.move("get", KEYS, range(8)) == one.move("set", KEYS, range(8)) == [False] * 8
    assert len(one.warnings()) == warning_count + 1


def test_the_settings_reach_the_store(rank, tmp_path):
    drives = [tmp_path / "a", tmp_path / "b"]
    for drive in drives:
        drive.mkdir()
    sglangs_own = {"prefetch_threshold": 64, "file_storage_path": "x", "tp_lcm_size": 8}
    save(rank(path=drives, name="mine", capacity="48MiB", ttl="1h", **sglangs_own))
    with tutti.Store(drives, name="mine") as store:
        status = store.stat()
    assert (status["keys"], status["listed_drives"], status["capacity_bytes"]) == (8, 2, 48 << 20)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"namespace": None}, "`namespace` is missing, and SGLang's keys do not identify"),
        ({"path": None}, "`path` is missing"),
        ({"capcity": 1}, "`capcity` is not a setting; write `capacity`"),
        ({"admission_gate": "no"}, "write true or false"),
        ({"remote_ttl": "soon"}, "TuttiHiCache's `remote_ttl`"),
        ({"config": {"unified_suffixes": ["a"]}}, "does not work with `--hicache-storage-key"),
    ],
)
def test_a_mistake_stops_the_start(rank, tmp_path, settings, message):
    with pytest.raises(RemoteError, match=message):
        rank(**settings)
    assert not list((tmp_path / "kv").iterdir())
