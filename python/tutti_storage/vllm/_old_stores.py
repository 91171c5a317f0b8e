"""Finds and removes TuttiTier's stores, `NAME-dpN`, which are unsafe: their keys omit weights."""

import contextlib
import re
import shlex
from pathlib import Path

from .._errors import NotFoundError
from .._native import Runtime, Store
from ._log import logger
from ._settings import Settings

_GIB = 1 << 30


def find(runtime: Runtime, name: str) -> dict[str, int]:
    """The size in bytes of each old store, by the prefix of its URIs."""
    found: dict[str, int] = {}
    for backend in runtime._backends():
        start = f"{backend['scheme']}://{name}-dp"
        for uri, size in runtime.list(start).items() if "list" in backend["capabilities"] else ():
            if match := re.fullmatch(rf"({re.escape(start)}\d+)\.(label|\d+\.segment)", uri):
                found[match[1]] = found.get(match[1], 0) + size
    return found


def report(runtime: Runtime, settings: Settings) -> None:
    if found := find(runtime, settings.name):
        words = ["python", "-m", __package__, "remove-old-stores", *settings.paths]
        logger.warning(
            "The stores %s are left from TuttiTier. They take %.1f GiB beside the capacity, and are "
            "never used; remove them with: %s",
            ", ".join(found),
            sum(found.values()) / _GIB,
            shlex.join([*words, "--name", settings.name]),
        )


def remove(runtime: Runtime, store: str) -> None:
    """Removes an old store's files. Fails if a server has the store open."""
    scheme, name = store.split("://")
    with contextlib.suppress(NotFoundError):
        Store(runtime, name=name, scheme=scheme, read_only=True).close()
    for uri in runtime.list(f"{store}."):
        if uri.endswith((".segment", ".label")):
            runtime.remove(uri)
    for backend in runtime.statistics():
        for drive in backend["drives"]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                Path(drive["path"], f"{name}.lock").unlink()
