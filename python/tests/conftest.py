import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tutti_storage as tutti

os.environ.update(DO_NOT_TRACK="1", VLLM_NO_USAGE_STATS="1")


@pytest.fixture
def store(tmp_path):
    with tutti.Store(tmp_path / "kv", "64MiB") as store:
        yield store


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def run(tmp_path):
    """Runs a program in a new interpreter, in `tmp_path`."""

    def run(program, status=0):
        program = "import os, sys, tutti_storage as tutti\n" + textwrap.dedent(program)
        command = [sys.executable, "-c", program]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def write_config(directory, backend):
    paths = {"type": "directory", "paths": [f"d{n}" for n in range(3)], "create": True}
    resource, resolver, scheme, kind, settings = {
        "memfs": (
            {"type": "memory", "config": {"capacity_bytes": "96MiB"}},
            *["memfs"] * 3,
            {},
        ),
        "erasure": (
            {"type": "nvme", "provider": paths},
            "erasure-file",
            "ec",
            "erasure-nvme",
            {"data_shards": 2, "parity_shards": 1},
        ),
    }[backend]
    parts = {"resource": "r", "resolver": "n", "datapath": "d", "config": settings}
    storage = {
        "resources": [{"id": "r", **resource}],
        "resolvers": [{"id": "n", "type": resolver, "scheme": scheme}],
        "datapaths": [{"id": "d", "type": kind}],
        "backends": [{"id": "b", "contract": kind, **parts}],
    }
    path = directory / f"{backend}.yaml"
    path.write_text(json.dumps({"storage": storage}))
    return path


@pytest.fixture
def memfs(tmp_path):
    return write_config(tmp_path, "memfs")


@pytest.fixture(params=["local", "striped", "erasure", "memfs"])
def location(request, tmp_path):
    directories = {"local": tmp_path / "kv", "striped": [tmp_path / "a", tmp_path / "b"]}
    return directories.get(request.param) or write_config(tmp_path, request.param)


@pytest.fixture
def flip():
    """Flips a bit of the stored value that starts with `value`'s bytes."""

    def flip(directory, value):
        for path in directory.glob("*.segment"):
            at = path.read_bytes().find(bytes(value)[:64])
            if at >= 0:
                with path.open("r+b") as file:
                    file.seek(at + 70)
                    file.write(bytes([bytes(value)[70] ^ 1]))
                    os.fsync(file)
                return
        raise AssertionError("the value is not stored")

    return flip


@pytest.fixture
def documented(tmp_path):
    """The arguments of the manual's command for a server, with its store moved into `tmp_path`."""

    def documented(program, number=0, capacity="32MiB"):
        text = (Path(__file__).parents[2] / f"docs/serve/{program}.md").read_text()
        command = re.findall(rf"mkdir /mnt/nvme0/kv\n({program} .*?)```", text, re.DOTALL)[number]
        (tmp_path / "kv").mkdir(exist_ok=True)
        command = command.replace("/mnt/nvme0/kv", str(tmp_path / "kv"))
        return shlex.split(command.replace("500GiB", capacity))

    return documented
