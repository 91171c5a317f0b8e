"""Fixtures that build LMCache's parts from the manual's command."""

import contextlib
import json

import pytest
from lmcache_parts import Cache, Server, parse_config
from tutti_storage.lmcache import _weights


@pytest.fixture
def arguments(documented, monkeypatch):
    """The server's arguments. `settings` change its L2 adapter, and `params` its connector."""
    pytest.importorskip("lmcache")

    def arguments(params=None, **settings):
        # Each use stands for a new process.
        monkeypatch.setattr(_weights, "history", _weights.History())
        *command, text = documented("lmcache")[2:]
        adapter = json.loads(text) | settings
        adapter["adapter_params"] |= params or {}
        return [*command, json.dumps(adapter, default=str)]

    return arguments


@pytest.fixture
def cache(arguments, torch):
    from lmcache.v1.distributed import l2_adapters

    @contextlib.contextmanager
    def cache(**params):
        [settings] = parse_config(arguments(params)).l2_adapter_config.adapters
        with contextlib.closing(l2_adapters.create_l2_adapter(settings)) as adapter:
            yield Cache(adapter, torch)

    return cache


@pytest.fixture
def server(arguments, torch):
    @contextlib.contextmanager
    def server(*more, **settings):
        small = ["--l1-size-gb=0.0625", "--no-l1-use-lazy"]
        started = Server([*arguments(**settings), *small, *more], torch)
        with contextlib.closing(started.manager):
            yield started

    return server
