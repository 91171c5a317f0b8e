"""What the user writes in `kv_connector_extra_config`."""

import difflib
import os
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgumentError
from .._native import parse_location, parse_size

_EXAMPLE = '{"path": "/mnt/nvme0/kv", "capacity": "500GiB"}'
_TEXTS = {"namespace": "", "name": "vllm", "scheme": ""}
_CHOICES = {"load": ["async", "layerwise"], "access_mode": ["readwrite", "read", "write"]}
_KEYS = ["path", "capacity", *_TEXTS, *_CHOICES]


@dataclass(frozen=True)
class Settings:
    paths: list[str]
    capacity_bytes: int
    namespace: str
    name: str
    scheme: str | None
    is_layerwise: bool
    loads: bool
    saves: bool

    @property
    def location(self) -> str | list[str]:
        return self.paths[0] if len(self.paths) == 1 else self.paths

    @property
    def label(self) -> str:
        """Tells the connectors of one server apart, in metrics."""
        return f"{self.paths[0]}:{self.name}"


def read(transfer_config: Any) -> Settings:
    given, role = transfer_config.kv_connector_extra_config, transfer_config.kv_role
    for key in given:
        if key not in _KEYS:
            close = difflib.get_close_matches(str(key).lower(), _KEYS, 1)
            remedy = f"write `{close[0]}`" if close else f"use only {', '.join(_KEYS)}"
            raise _invalid(key, f"is not a setting; {remedy}")
    for key in ("path", "capacity"):
        if given.get(key) is None:
            raise _invalid(key, f"is missing; write, for example, {_EXAMPLE}")
    paths = given["path"] if isinstance(given["path"], list | tuple) else [given["path"]]
    if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
        raise _invalid("path", "is not a directory, a list of them or a YAML file; write one")
    texts = {key: given.get(key, default) for key, default in _TEXTS.items()}
    for key, text in texts.items():
        if not isinstance(text, str):
            raise _invalid(key, f"is {text!r}; write text, in quotes")
    access = choice(given, "access_mode")
    loads, saves = (
        access != "write" and role != "kv_producer",
        access != "read" and role != "kv_consumer",
    )
    if not (loads or saves):
        raise _invalid("access_mode", f"is {access!r} and `kv_role` is {role!r}; use kv_both")
    return Settings(
        paths=parse_location("TuttiConnector's `path`", paths),
        capacity_bytes=parse_size("TuttiConnector's `capacity`", given["capacity"]),
        namespace=texts["namespace"],
        name=texts["name"],
        scheme=texts["scheme"] or None,
        is_layerwise=choice(given, "load") == "layerwise",
        loads=loads,
        saves=saves,
    )


def choice(given: dict[str, Any], key: str) -> str:
    choices = _CHOICES[key]
    chosen = str(given.get(key, choices[0])).strip().lower()
    if chosen not in choices:
        raise _invalid(key, f"is {given[key]!r}; write one of {', '.join(choices)}")
    return chosen


def _invalid(key: str, fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"TuttiConnector's `{key}` {fault}")
