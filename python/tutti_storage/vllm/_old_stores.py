"""Finds and removes TuttiTier's stores, `NAME-dpN`, which are unsafe: their keys omit weights."""

import contextlib
import glob
import os
import re
import shlex
import threading
from pathlib import Path

from .._errors import BusyError, Error, NotFoundError
from .._native import Runtime, Store
from ._log import logger
from ._settings import Settings

_GIB = 1 << 30
# How long a server's start waits for the search, which a hung drive would never let end.
_SEARCH_SECONDS = 2.0


def start_runtime(paths: list[str], name: str, *, read_only: bool) -> Runtime | None:
    """A runtime on the drives that have old stores, if any do. It makes no directory on the others.

    TuttiTier striped its stores over a list of directories.
    """
    if len(paths) == 1:
        return Runtime(paths, read_only=read_only) if os.path.exists(paths[0]) else None
    pattern = f"striped/{glob.escape(name)}-dp*"
    striped = [path for path in paths if glob.glob(pattern, root_dir=path)]
    return Runtime(striped, read_only=read_only) if striped[1:] else None


def find(runtime: Runtime, name: str) -> dict[str, int]:
    """The size in bytes of each old store, by the prefix of its URIs."""
    found: dict[str, int] = {}
    for backend in runtime._backends():
        start = f"{backend['scheme']}://{name}-dp"
        for uri, size in runtime.list(start).items() if "list" in backend["capabilities"] else ():
            if match := re.fullmatch(rf"({re.escape(start)}\d+)\.(label|\d+\.segment)", uri):
                found[match[1]] = found.get(match[1], 0) + size
    return found


def report(runtime: Runtime | None, settings: Settings) -> None:
    """Logs how to remove any old stores. `runtime` is the worker's, if `path` is a config."""
    search = threading.Thread(target=_report, args=(runtime, settings), daemon=True)
    search.start()
    search.join(_SEARCH_SECONDS)


def _report(runtime: Runtime | None, settings: Settings) -> None:
    try:
        runtime = runtime or start_runtime(settings.paths, settings.name, read_only=True)
        found = find(runtime, settings.name) if runtime else {}
    except Error as error:
        logger.debug("Cannot look for TuttiTier's stores: %s", error)
        return
    if found:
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
    with (
        contextlib.suppress(NotFoundError),
        Store(runtime, name=name, scheme=scheme, read_only=True) as reader,
    ):
        for process in reader.stat()["processes"]:
            if process["role"] == "owner":
                raise BusyError(f"{store} is open in process {process['pid']}; stop that first")
    for uri in runtime.list(f"{store}."):
        if uri.endswith((".segment", ".label")):
            runtime.remove(uri)
    for backend in runtime.statistics():
        for drive in backend["drives"]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                Path(drive["path"], f"{name}.lock").unlink()
