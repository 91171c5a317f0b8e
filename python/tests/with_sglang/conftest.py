"""SGLang's whole server, and its factory and host pools, on the CPU with the manual's command."""

import contextlib
import importlib.util
import json
import os
from pathlib import Path

import pytest

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang, from scripts/make_serving_env.sh", allow_module_level=True)

import sglang_parent as parent


def pytest_collection_finish(session):
    """SGLang is imported in the background, while the tests before these run."""
    if any(item.path.parent == Path(__file__).parent for item in session.items):
        parent.start_fork_server()


def aws_variables():
    """A child's environment is otherwise that of the process that it is forked from."""
    names = ("AWS_", "NO_PROXY", "no_proxy")
    return {name: value for name, value in os.environ.items() if name.startswith(names)}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    process = parent.FORKS.Process(target=parent.in_child, args=("write_models", directory))
    process.start()
    process.join()
    assert process.exitcode == 0, Path(parent.fork_server_log().name).read_text()
    return directory


@pytest.fixture
def command(documented, models):
    """The manual's command for one of `models`, with other settings. `None` removes one."""

    def command(model, arguments, settings):
        *words, config = documented("sglang")
        words = [word for word in words if word != "\n"]
        words[words.index("--model-path") + 1] = str(models / model)
        config = {k: v for k, v in (json.loads(config) | settings).items() if v is not None}
        return [*words, json.dumps(config, default=str), *parent.ON_CPU, *arguments]

    return command


@pytest.fixture
def serve(command, tmp_path):
    servers = []

    def serve(model="llama", *arguments, wait=True, **settings):
        log = tmp_path / f"server{len(servers)}.log"
        environment = {"TMPDIR": str(tmp_path), **aws_variables()}
        servers.append(parent.Server(command(model, arguments, settings), environment, log))
        return servers[-1].wait_until_ready() if wait else servers[-1]

    yield serve
    for server in servers:
        server.kill()


@pytest.fixture
def rank(command):
    """Starts a process with one backend. `config` has changes to its `HiCacheStorageConfig`."""

    def rank(*arguments, model="llama", pools="mha", config=(), environment=(), **settings):
        pools = {"kv": pools} if isinstance(pools, str) else pools
        words = command(model, arguments, settings)
        process = stack.enter_context(parent.Ranks(ctx=parent.FORKS))
        environment = aws_variables() | dict(environment)
        return process.in_child("Rank", words, environment, pools, dict(config))

    with contextlib.ExitStack() as stack:
        yield rank
