"""`load_safetensors`, against the format's own library."""

import json
import os

import pytest
import tutti_storage as tutti
from tutti_storage._checkpoint_files import LOCAL_CONFIG

torch = pytest.importorskip("torch")
reference = pytest.importorskip("safetensors.torch")

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2 complex64"


def raw(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8)


def assert_same(found, expected, device):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert tensor.device == device and torch.equal(raw(tensor), raw(expected[name])), name


def random_tensor(dtype, *shape):
    bytes_ = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize))
    return bytes_.to(torch.uint8).view(dtype).reshape(shape)


@pytest.mark.parametrize("padding", [0, 8])
def test_every_dtype_and_shape_loads_as_the_reference_does(tmp_path, device, padding):
    torch.manual_seed(padding)
    tensors = {name: random_tensor(getattr(torch, name), 3, 333) for name in DTYPES.split()}
    tensors |= {"scalar ü": torch.tensor(1.5), "empty": torch.zeros(0, 4)}
    tensors["large"] = random_tensor(torch.bfloat16, 1031, 2053)
    path = tmp_path / "a model?#%20.safetensors"
    reference.save_file(tensors, path, {"note": "x" * padding})
    assert_same(tutti.load_safetensors(path, device), reference.load_file(path), device)
    assert_same(tutti.load_safetensors(str(tmp_path), device=str(device)), tensors, device)


def test_a_sharded_checkpoint_loads_through_a_hubs_links(tmp_path, device):
    shards = {f"{n}.safetensors": {f"{n}.{m}": torch.randn(99) for m in "ab"} for n in range(3)}
    (snapshot := tmp_path / "snapshot").mkdir()
    for file, tensors in shards.items():
        reference.save_file(tensors, tmp_path / file[0])
        (snapshot / file).symlink_to(tmp_path / file[0])
    index = {"weight_map": {name: file for file in shards for name in shards[file]}}
    path = snapshot / "model.safetensors.index.json"
    path.write_text(json.dumps(index), encoding="utf-8-sig")
    expected = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    for entry in [path, snapshot]:
        assert_same(tutti.load_safetensors(entry, device), expected, device)


def file_bytes(header, data_bytes=4):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(header).to_bytes(8, "little") + header + bytes(data_bytes)


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"1234567",
        b"\xff" * 64,
        b"version https://git-lfs.github.com/spec/v1\n",
        file_bytes({"a": entry()})[:20],
        file_bytes(b"{not json"),
        file_bytes(b"\xff\xfe"),
        file_bytes(b"[" * 100_000),
        file_bytes([]),
        file_bytes({"a": 7}),
        file_bytes({"a": entry(dtype="F33")}),
        file_bytes({"a": entry(shape=[2])}),
        file_bytes({"a": entry(shape=[-1])}),
        file_bytes({"a": entry(shape=[1 << 62, 1 << 62])}),
        file_bytes({"a": entry(shape=[0, 1 << 63], offsets=[0, 0])}, 0),
        file_bytes({"a": entry(shape=[1 << 40], offsets=[0, 1 << 42])}),
        file_bytes({"a": entry(offsets=[4, 0])}),
        file_bytes({"a": entry(offsets=[4, 8])}, 8),
        file_bytes({"a": entry(), "b": entry()}),
        file_bytes({"a": entry()}, 3),
        file_bytes({"a": entry()}, 5),
        file_bytes({"a": entry(), "__metadata__": 7}),
    ],
    ids=lambda contents: str(contents[8:70]),
)
def test_a_malformed_file_is_refused(tmp_path, contents):
    (path := tmp_path / "bad.safetensors").write_bytes(contents)
    with pytest.raises(tutti.InvalidArgumentError, match="bad.safetensors is not a safetensors"):
        tutti.load_safetensors(path)


@pytest.mark.parametrize(
    "index, error, cause",
    [
        ("{", tutti.InvalidArgumentError, "not a checkpoint's index"),
        ("[]", tutti.InvalidArgumentError, "no `weight_map`"),
        ({}, tutti.InvalidArgumentError, "no `weight_map`"),
        ({"a": "../a.safetensors"}, tutti.InvalidArgumentError, "not a file in its directory"),
        ({"a": "/a.safetensors"}, tutti.InvalidArgumentError, "not a file in its directory"),
        ({"a": "\ude00"}, tutti.InvalidArgumentError, "not a file in its directory"),
        ({"a": 7}, tutti.InvalidArgumentError, "not a file in its directory"),
        ({"b": "a.safetensors"}, tutti.InvalidArgumentError, "puts 'b' in a.safetensors"),
        ({"a": "b.safetensors"}, FileNotFoundError, "b.safetensors"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, index, error, cause):
    (tmp_path / "a.safetensors").write_bytes(file_bytes({"a": entry()}))
    text = index if isinstance(index, str) else json.dumps({"weight_map": index})
    (tmp_path / "m.safetensors.index.json").write_text(text)
    with pytest.raises(error, match=cause):
        tutti.load_safetensors(tmp_path)


def test_a_directory_must_hold_one_checkpoint(tmp_path):
    with pytest.raises(tutti.NotFoundError, match="no .safetensors file"):
        tutti.load_safetensors(tmp_path)
    (tmp_path / "a.safetensors").write_bytes(file_bytes({}, 0))
    assert tutti.load_safetensors(tmp_path) == {}
    (tmp_path / "b.safetensors").write_bytes(file_bytes({"a": entry("F6_E2M3", [4], [0, 3])}, 3))
    with pytest.raises(tutti.InvalidArgumentError, match="several checkpoints"):
        tutti.load_safetensors(tmp_path)
    with pytest.raises(tutti.UnsupportedError, match="F6_E2M3"):
        tutti.load_safetensors(tmp_path / "b.safetensors")


def shard(number, count=2, stem="model"):
    return f"{stem}-{number:05}-of-{count:05}.safetensors"


ONE, TWO, WHOLE, INDEX = shard(1), shard(2), "model.safetensors", "model.safetensors.index.json"
SHARDS = {ONE: "a", TWO: "b"}
INDEXED = SHARDS | {INDEX: {"a": ONE, "b": TWO}}
UNET = "diffusion_pytorch_model"


def write(directory, files):
    """A string is a file's tensors, named by a letter each, and a dict is an index's map."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            reference.save_file({letter: torch.ones(4) for letter in content}, path)
        elif isinstance(content, dict):
            path.write_text(json.dumps({"metadata": {}, "weight_map": content}))
        else:
            path.write_bytes(content)


def two_shards(stem, index):
    """A checkpoint of the tensors `c` and `d`, with the given stem and index file."""
    one, two = shard(1, stem=stem), shard(2, stem=stem)
    return {one: "c", two: "d", index: {"c": one, "d": two}}


def config(weights):
    return {"config.json": json.dumps({"transformers_weights": weights}).encode()}


UNET_INDEX = f"{UNET}.safetensors.index.json"
FP16 = two_shards("model.fp16", "model.safetensors.index.fp16.json")
DIRECTORIES = {
    "shards with no index": (SHARDS, "ab"),
    "shards from 0": (SHARDS | {shard(0): "z"}, "abz"),
    "shards of another name": ({"w_1_of_2.safetensors": "a", "w_2_of_2.safetensors": "b"}, "ab"),
    "an index with no shards left": ({WHOLE: "w", INDEX: INDEXED[INDEX]}, "w"),
    "a broken index beside the whole": ({WHOLE: "w", INDEX: b"{"}, "w"),
    "a tensor that the index omits": (INDEXED | {TWO: "bz"}, "abz"),
    "a tensor in the other shard": (INDEXED | {ONE: "b", TWO: "a"}, "ab"),
    "equal copies of a tensor": (INDEXED | {TWO: "ab"}, "ab"),
    "a shard removed from the index too": ({ONE: "a", INDEX: {"a": ONE}}, "a"),
    "an index that adds to the whole": (
        {WHOLE: "w", "mtp.safetensors": "m", INDEX: {"w": WHOLE, "m": "mtp.safetensors"}},
        "mw",
    ),
    "a whole variant": ({WHOLE: "w", "model.fp16.safetensors": "h"}, "w"),
    "a sharded variant": ({WHOLE: "w"} | FP16, "w"),
    "only a variant": (FP16, "cd"),
    "a pickle too": ({WHOLE: "w", "pytorch_model.bin": b""}, "w"),
    "macOS's attributes": ({"w.safetensors": "w", "._w.safetensors": b"\0"}, "w"),
    "a configured file": (config("sub/w.safetensors") | {"sub/w.safetensors": "w"} | FP16, "w"),
    "a config that is not JSON": ({WHOLE: "w", "config.json": b"\xff"}, "w"),
    "diffusers' variants": ({f"{UNET}.safetensors": "w", f"{UNET}.ema.safetensors": "e"}, "w"),
    "diffusers' stale index": ({f"{UNET}.safetensors": "w", UNET_INDEX: {"a": ONE}}, "w"),
}


@pytest.mark.parametrize("files, names", DIRECTORIES.values(), ids=DIRECTORIES)
def test_a_directory_gives_its_whole_checkpoint(tmp_path, caplog, files, names):
    write(tmp_path, files)
    assert sorted(tutti.load_safetensors(tmp_path)) == list(names)
    assert not caplog.records


@pytest.mark.parametrize(
    "files, names, left_out",
    [
        (INDEXED | {WHOLE: "w"}, "w", ONE),
        (INDEXED | {"consolidated.safetensors": "c"}, "ab", "consolidated"),
        (SHARDS | {"adapter_model.safetensors": "l"}, "ab", "adapter_model"),
        (SHARDS | {INDEX: {"a": ONE}}, "a", TWO),
        (INDEXED | {shard(1, 3): "o"}, "ab", shard(1, 3)),
        ({WHOLE: "w"} | two_shards("other", "other.safetensors.index.json"), "w", "other-00001"),
        ({f"{UNET}.safetensors": "w"} | two_shards(UNET, UNET_INDEX), "cd", f"{UNET}.safetensors"),
    ],
)
def test_files_that_are_left_out_are_named(tmp_path, caplog, files, names, left_out):
    write(tmp_path, files)
    assert sorted(tutti.load_safetensors(tmp_path)) == list(names)
    assert f"does not include {left_out}" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"model.fp16.safetensors": "cd"},
        FP16,
        {f"model-0000{n}-of-00002.fp16.safetensors": name for n, name in enumerate("cd", 1)},
        two_shards(f"{UNET}.fp16", f"{UNET}.safetensors.index.fp16.json"),
        two_shards("other", f"{UNET}.safetensors.fp16.index.json"),
    ],
)
def test_a_variant_is_chosen_by_name(tmp_path, files):
    write(tmp_path, files | {WHOLE: "w"})
    assert sorted(tutti.load_safetensors(tmp_path, variant="fp16")) == ["c", "d"]
    with pytest.raises(tutti.NotFoundError, match="no variant 'bf16', only .*fp16"):
        tutti.load_safetensors(tmp_path, variant="bf16")
    with pytest.raises(tutti.InvalidArgumentError, match="leave out `variant`"):
        tutti.load_safetensors(tmp_path / WHOLE, variant="fp16")


@pytest.mark.parametrize(
    "files, cause",
    [
        ({ONE: "a"}, "lacks shard 2 of 2"),
        ({TWO: "b"}, "lacks shard 1 of 2"),
        ({shard(1, 3): "a", shard(3, 3): "c"}, "lacks shard 2 of 3"),
        ({shard(0): "z", ONE: "a"}, "lacks shard 2 of 2"),
        ({shard(1, 10**30): "a"}, "lacks shard 2 of"),
        ({"model.safetensors-00001-of-00002.safetensors": "a"}, "lacks shard 2 of 2"),
        ({"weights-1-of-2.fp16.safetensors": "a"}, "lacks shard 2 of 2"),
        ({ONE: "a", "consolidated.safetensors": "c"}, "lacks shard 2 of 2"),
        ({ONE: "a", shard(2, stem="model.fp16"): "b"}, "lacks shard 2 of 2"),
        (SHARDS | {shard(3, 3): "c"}, "shards of different saves"),
        (SHARDS | {"model-1-of-2.safetensors": "c"}, "shards of different saves"),
        (SHARDS | {TWO: "ab"}, "'a' is in both"),
        (SHARDS | {TWO: b""}, "has only 0 bytes"),
        ({ONE: "a", INDEX: INDEXED[INDEX]}, f"index.json needs .*{TWO}, which is missing"),
        ({WHOLE: "w", INDEX: {"w": WHOLE, "b": TWO}}, f"needs .*{TWO}, which is missing"),
        (config("w.safetensors") | {WHOLE: "w"}, "needs w.safetensors, which is missing"),
        (config("../w.safetensors") | {WHOLE: "w"}, "name a file in its directory"),
        ({"adapter_model.safetensors": "l", "pytorch_model.bin": b""}, "in pytorch_model.bin"),
        ({"model.fp16.safetensors": "h", "model.bf16.safetensors": "b"}, "give a `variant`"),
    ],
)
def test_an_incomplete_or_ambiguous_directory_is_refused(tmp_path, files, cause):
    write(tmp_path, files)
    with pytest.raises(tutti.Error, match=cause):
        tutti.load_safetensors(tmp_path)


def test_a_link_to_a_shard_that_never_came_is_refused(tmp_path):
    write(tmp_path, {ONE: "a"})
    (tmp_path / TWO).symlink_to("blob")
    with pytest.raises(tutti.NotFoundError, match=f"{TWO}, which is missing"):
        tutti.load_safetensors(tmp_path)


@pytest.mark.parametrize("copy", [torch.tensor([1.0, 1, 1, 2]), torch.ones(2, 2)])
def test_copies_of_a_tensor_that_differ_are_refused(tmp_path, copy):
    write(tmp_path, INDEXED)
    reference.save_file({"a": copy, "b": torch.ones(4)}, tmp_path / TWO)
    with pytest.raises(tutti.InvalidArgumentError, match=f"'a' is in both .*{ONE} and .*{TWO}"):
        tutti.load_safetensors(tmp_path)


def test_a_path_may_be_a_uri_or_start_at_home(tmp_path, monkeypatch):
    write(tmp_path, {"a,b/model.safetensors": "w"})
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ["~/a,b", f"file://{tmp_path}/a,b/", tmp_path / "a,b"]:
        assert list(tutti.load_safetensors(path)) == ["w"]


def test_a_shards_own_path_loads_that_file(tmp_path):
    write(tmp_path, INDEXED)
    assert list(tutti.load_safetensors(tmp_path / TWO)) == ["b"]


def test_each_save_over_another_loads_as_from_pretrained_does(tmp_path):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **shape)
    saves = [("4KB", None), ("2KB", None), ("4KB", "fp16"), ("1GB", None), ("4KB", None)]
    for size, variant in [*saves, ("1GB", "fp16")]:
        model = transformers.LlamaForCausalLM(settings)
        model.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
        expected = type(model).from_pretrained(tmp_path, variant=variant).state_dict()
        found = tutti.load_safetensors(tmp_path, variant=variant)
        assert_same(found, expected, torch.device("cpu"))


def upload(uri, data):
    with tutti.Runtime("s3://") as runtime:
        runtime.write_object(uri, data)


def test_a_file_in_a_bucket_loads_in_ranges_without_a_listing(bucket, s3_proxy, device):
    tensors = {f"small.{n}": torch.randn(99) for n in range(50)} | {"large": torch.randn(5 << 20)}
    upload(uri := f"{bucket}/a model?#%20.safetensors", reference.save(tensors))
    s3_proxy.requests.clear()
    assert_same(tutti.load_safetensors(uri, device), tensors, device)
    assert all(request.is_read for request in s3_proxy.requests)
    assert 6 <= len(s3_proxy.requests) < 50


def test_a_sharded_checkpoint_in_a_bucket_loads_only_when_whole(bucket, device):
    shards = {f"model-{n}-of-3.safetensors": {f"{n}": torch.randn(99)} for n in (1, 2, 3)}
    index = {"weight_map": {name: file for file in shards for name in shards[file]}}
    upload(index_uri := f"{bucket}/m/model.safetensors.index.json", json.dumps(index).encode())
    for other in ["m2/model.safetensors", "m/nested/model.safetensors"]:
        upload(f"{bucket}/{other}", reference.save({"other": torch.ones(1)}))
    for file, tensors in shards.items():
        with pytest.raises(tutti.NotFoundError, match=f"needs {bucket}/m/{file}"):
            tutti.load_safetensors(f"{bucket}/m", device)
        upload(f"{bucket}/m/{file}", reference.save(tensors))
    expected = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    for uri in [f"{bucket}/m", f"{bucket}/m/", index_uri]:
        assert_same(tutti.load_safetensors(uri, device), expected, device)
    for uri in [f"{bucket}/none", f"{bucket}/none/"]:
        with pytest.raises(tutti.NotFoundError, match="does not exist"):
            tutti.load_safetensors(uri)


def test_a_file_that_is_replaced_in_its_bucket_during_a_load_is_an_error(bucket, s3_proxy):
    old, new = (reference.save({"a": torch.full([5 << 20], value)}) for value in (1.0, 2.0))
    upload(uri := f"{bucket}/model.safetensors", old)

    def replace_before_the_last_range(request):
        if request.headers.get("range", "").endswith(f"-{len(old) - 1}"):
            upload(uri, new)

    s3_proxy.before = replace_before_the_last_range
    with pytest.raises(tutti.BusyError, match="replaced"):
        tutti.load_safetensors(uri)


def test_only_a_file_that_is_cached_is_read_from_the_page_cache(tmp_path):
    def read():
        with tutti.Runtime(LOCAL_CONFIG) as runtime:
            runtime.read([(runtime.open(f"file://{path}"), 8, buffer := bytearray(len(data) - 8))])
            assert buffer == data[8:]
            [statistics] = runtime.statistics()
        return statistics["counters"]["buffered_bytes"], statistics["fallbacks"]

    with (path := tmp_path / "file").open("wb") as file:
        file.write(data := os.urandom(1 << 20))
        os.fsync(file.fileno())
        warm = read()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if warm[1] or os.major(path.stat().st_dev) == 0:
        pytest.skip("needs a filesystem on a drive, with direct I/O and io_uring")
    assert (warm, read(), read()) == ((len(data) - 8, []), (0, []), (0, []))


def test_the_page_cache_is_refused_to_a_writer(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        LOCAL_CONFIG.read_text().replace("y: true", "y: false")
    )
    with pytest.raises(tutti.InvalidArgumentError, match="`page_cache` is only for reading"):
        tutti.Runtime(config)
