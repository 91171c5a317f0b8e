"""Parses and checks `kv_connector_extra_config`."""

import difflib
import glob
import os
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgumentError
from .._native import parse_location, parse_remote, parse_size, parse_ttl

_EXAMPLE = '{"path": "/mnt/nvme0/kv", "capacity": "500GiB"}'
_TEXT_DEFAULTS = {"namespace": "", "name": "vllm", "scheme": ""}
_CHOICES = {"load": ["async", "layerwise"], "access_mode": ["readwrite", "read", "write"]}
_FLAG_DEFAULTS = {"read_only": False, "admission_gate": True}
_KEYS = [
    "path",
    "capacity",
    "ttl",
    "remote",
    "remote_ttl",
    *_FLAG_DEFAULTS,
    *_TEXT_DEFAULTS,
    *_CHOICES,
]


@dataclass(frozen=True)
class Settings:
    paths: list[str]
    # `None` keeps the capacity of the existing store.
    capacity_bytes: int | None
    ttl_seconds: float | None
    remote: str | None
    remote_ttl_seconds: float | None
    has_admission_gate: bool
    namespace: str
    name: str
    scheme: str | None
    is_layerwise: bool
    is_read_only: bool
    loads: bool
    saves: bool

    @property
    def location(self) -> str | list[str]:
        return self.paths[0] if len(self.paths) == 1 else self.paths

    @property
    def label(self) -> str:
        """Tells the connectors of one server apart, in metrics. The list's order has no effect."""
        return f"{min(self.paths)}:{self.name}"

    def is_config(self) -> bool:
        [first, *others] = self.paths
        return not others and os.path.exists(first) and not os.path.isdir(first)


def read(transfer_config: Any) -> Settings:
    given, role = transfer_config.kv_connector_extra_config, transfer_config.kv_role
    for key in given:
        if key not in _KEYS:
            close = difflib.get_close_matches(str(key).lower(), _KEYS, 1)
            remedy = f"write `{close[0]}`" if close else f"use only {', '.join(_KEYS)}"
            raise _invalid(key, f"is not a setting; {remedy}")
    if given.get("path") is None:
        raise _invalid("path", f"is missing; write, for example, {_EXAMPLE}")
    paths = given["path"] if isinstance(given["path"], list | tuple) else [given["path"]]
    if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
        raise _invalid("path", "is not a directory, a list of them or a YAML file; write one")
    texts = {key: given.get(key, default) for key, default in _TEXT_DEFAULTS.items()}
    for key, text in texts.items():
        if not isinstance(text, str):
            raise _invalid(key, f"is {text!r}; write text, in quotes")
    access, read_only = choice(given, "access_mode"), _flag(given, "read_only")
    is_read_only = read_only or access == "read"
    loads = access != "write" and role != "kv_producer"
    saves = not is_read_only and role != "kv_consumer"
    if not (loads or saves):
        problem = f"is {access!r}, `read_only` is {read_only} and `kv_role` is {role!r}"
        raise _invalid("access_mode", f"{problem}, so it would neither load nor save; use kv_both")
    paths = parse_location("TuttiConnector's `path`", paths)
    if (capacity := given.get("capacity")) is not None:
        capacity = parse_size("TuttiConnector's `capacity`", capacity)
    elif not is_read_only and not _may_have_a_store(paths):
        raise _invalid("capacity", f"is missing, and {paths[0]} has no store yet; write {_EXAMPLE}")
    if (ttl := given.get("ttl")) is not None:
        ttl = parse_ttl("TuttiConnector's `ttl`", ttl)
    if (remote := given.get("remote")) is not None:
        remote = parse_remote("TuttiConnector's `remote`", remote)
        if is_read_only:
            problem = "needs a store that it may write, as blocks pass through the drives"
            raise _invalid("remote", f"{problem}; to load and never save, use kv_consumer")
    if (remote_ttl := given.get("remote_ttl")) is not None:
        remote_ttl = parse_ttl("TuttiConnector's `remote_ttl`", remote_ttl)
        if remote is None:
            raise _invalid("remote_ttl", "has no bucket to apply to; set `remote`, or use `ttl`")
    return Settings(
        paths=paths,
        capacity_bytes=capacity,
        ttl_seconds=ttl,
        remote=remote,
        remote_ttl_seconds=remote_ttl,
        has_admission_gate=_flag(given, "admission_gate"),
        namespace=texts["namespace"],
        name=texts["name"],
        scheme=texts["scheme"] or None,
        is_layerwise=choice(given, "load") == "layerwise",
        is_read_only=is_read_only,
        loads=loads,
        saves=saves,
    )


def _may_have_a_store(paths: list[str]) -> bool:
    """A quick check, to report most mistakes before the model loads. The workers check fully.

    It looks at no drive of a list, as any of those may hang.
    """
    [first, *others] = paths
    return bool(others or os.path.isfile(first) or glob.glob("*", root_dir=first))


def choice(given: dict[str, Any], key: str) -> str:
    choices = _CHOICES[key]
    chosen = str(given.get(key, choices[0])).strip().lower()
    if chosen not in choices:
        raise _invalid(key, f"is {given[key]!r}; write one of {', '.join(choices)}")
    return chosen


def _flag(given: dict[str, Any], key: str) -> bool:
    flag = given.get(key, _FLAG_DEFAULTS[key])
    if not isinstance(flag, bool):
        raise _invalid(key, f"is {flag!r}; write true or false, with no quotes")
    return flag


def _invalid(key: str, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"TuttiConnector's `{key}` {problem}")
