import os
import re
import shlex
import subprocess
import sys
import textwrap

import pytest
import runs
import tutti_storage as tutti
from helpers import REPOSITORY
from remote_nodes import node  # noqa: F401
from s3_server import (  # noqa: F401
    _s3_volumes,
    bucket,
    private_s3_server,
    s3_proxy,
    s3_server,
    s3_volumes,
)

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
    """Runs a program in a new interpreter, in `tmp_path`. `prefix` starts the command."""

    def run(program, status=0, prefix=()):
        program = "import os, sys, tutti_storage as tutti\n" + textwrap.dedent(program)
        command = [*prefix, sys.executable, "-c", program]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(params=["local", "list", "striped", "erasure", "memfs"])
def location(request, tmp_path):
    directories = {"local": tmp_path / "kv", "list": [tmp_path / "a", tmp_path / "b"]}
    if request.param in directories:
        return directories[request.param]
    provider = {"type": "directory", "paths": ["d0", "d1", "d2"], "create": True}
    drives, shards = {"type": "nvme", "provider": provider}, {"data_shards": 2, "parity_shards": 1}
    configs = {
        "striped": runs.config_text(drives, "striped-file", "striped", "striped-local-nvme"),
        "erasure": runs.config_text(drives, "erasure-file", "ec", "erasure-nvme", **shards),
        "memfs": runs.memfs_config("96MiB"),
    }
    (path := tmp_path / f"{request.param}.yaml").write_text(configs[request.param])
    return path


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
        text = (REPOSITORY / f"docs/serve/{program}.md").read_text()
        command = re.findall(rf"mkdir /mnt/nvme0/kv\n({program} .*?)```", text, re.DOTALL)[number]
        (tmp_path / "kv").mkdir(exist_ok=True)
        command = command.replace("/mnt/nvme0/kv", str(tmp_path / "kv"))
        return shlex.split(command.replace("500GiB", capacity))

    return documented
