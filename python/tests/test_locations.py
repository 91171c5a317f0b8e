"""Sizes and paths, as people type them."""

import os
import re

import pytest
import tutti_storage as tutti
from tutti_storage._native import parse_location


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("typed", "size"),
    [("1.8M", 1_887_436), ("447,1 k", 457_830), (0.9 * 2**21, 1_887_436), ("5e5", 500_000)],
)
def test_a_size_is_rounded_down_to_a_byte(typed, size):
    with tutti.Runtime("objects") as runtime:
        assert runtime.create("file://a", typed).size() == size


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("~/a/", ["a"]),
        (" {home}/a\n", ["a"]),
        ("file://{home}/a%20b/", ["a b"]),
        ("{home}/a,{home}/b", ["a", "b"]),
        ("~/a, file://{home}/b/", ["a", "b"]),
    ],
)
def test_every_spelling_opens_the_same_store(tmp_path, typed, meant):
    typed, meant = typed.format(home=tmp_path), [tmp_path / name for name in meant]
    with tutti.Store(typed, "0.1GiB") as store:
        assert store.put([b"k"], [b"v"]) == [True]
    assert sorted(tmp_path.iterdir()) == meant
    for location in [meant, parse_location("the location", typed)]:
        with tutti.Store(location, "0.1GiB") as store:
            assert store.contains([b"k"]) == [True]


@pytest.mark.parametrize(
    ("location", "capacity", "cause"),
    [
        ("a,b", "1GiB", "has a comma"),
        (["a,b", "c"], "1GiB", "has a comma"),
        ("~/a:~/b", "1GiB", "has a colon"),
        ("~/a;~/b", "1GiB", "has a semicolon"),
        ("$HOME", "1GiB", "is not expanded"),
        ("s3://bucket", "1GiB", "is a URI"),
        ("kv", "1,024MiB", "thousands or decimals"),
        ("kv", 447.1, "add a unit"),
        (["a", "b"], 500, "capacity of 500 bytes"),
    ],
)
def test_an_ambiguous_location_or_size_is_refused_and_creates_nothing(location, capacity, cause):
    with pytest.raises(tutti.InvalidArgumentError, match=cause):
        tutti.Store(location, capacity)
    assert os.listdir() == []


def test_a_directory_that_exists_may_have_any_name():
    os.mkdir("a,b")
    tutti.Store("a,b/kv", "8MiB").close()
    assert os.listdir() == ["a,b"] and os.listdir("a,b") == ["kv"]


def test_a_config_takes_the_same_spellings(tmp_path):
    (tmp_path / "a.yaml").write_text(f"""
storage:
  resources:
    - {{id: r, type: nvme, provider: {{type: directory, create: true,
                                      paths: [~/a/, "file://{tmp_path}/b"]}}}}
  resolvers: [{{id: n, type: striped-file, scheme: striped}}]
  datapaths: [{{id: d, type: striped-local-nvme}}]
  backends:
    - {{id: b, contract: striped-local-nvme, resource: r, resolver: n, datapath: d,
        config: {{stripe_unit: 6.5536e4}}}}
""")
    tutti.Runtime(f"file://{tmp_path}/a.yaml").close()
    assert sorted(os.listdir()) == ["a", "a.yaml", "b"]


@pytest.mark.parametrize("text", ["some notes", "", "storage: 7", "a: ["])
def test_a_fault_in_a_config_names_the_file_once(tmp_path, text):
    (tmp_path / "notes.txt").write_text(text)
    with pytest.raises(tutti.InvalidArgumentError) as raised:
        tutti.Runtime("notes.txt")
    assert len(re.findall("notes.txt", str(raised.value))) == 1


@pytest.mark.parametrize("typed", ["~/a,b.safetensors", "file://{home}/a,b.safetensors", "~/"])
def test_a_checkpoint_takes_the_same_spellings(torch, tmp_path, typed):
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file({"a": torch.ones(1)}, tmp_path / "a,b.safetensors")
    assert tutti.load_safetensors(typed.format(home=tmp_path)) == {"a": 1}
