"""Parses and checks `--hicache-storage-backend-extra-config`."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._errors import InvalidArgumentError
from .._native import Store, parse_location, parse_remote, parse_size, parse_ttl

# SGLang's own keys, which it may leave in the config that it passes on.
_SGLANG_KEYS = [
    "backend_name",
    "module_path",
    "class_name",
    "interface_v1",
    "file_storage_path",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "hicache_storage_pass_prefix_keys",
    "tp_lcm_size",
]
_PARSERS: dict[str, Callable[[str, Any], object]] = {
    "capacity": parse_size,
    "ttl": parse_ttl,
    "remote": parse_remote,
    "remote_ttl": parse_ttl,
}


@dataclass(frozen=True)
class Settings:
    path: list[str]
    namespace: str
    # `None` keeps the capacity of the existing store.
    capacity: int | None = None
    name: str = "sglang"
    scheme: str | None = None
    ttl: float | None = None
    admission_gate: bool = True
    remote: str | None = None
    remote_ttl: float | None = None

    def open_store(self, namespace: str) -> Store:
        return Store._for_server(
            self.path,
            self.capacity,
            namespace=namespace,
            name=self.name,
            scheme=self.scheme,
            # Queued pages stay in SGLang's host pool, whose size bounds the write queue already.
            write_queue=1 << 62,
            ttl=self.ttl,
            admission_gate=self.admission_gate,
            remote=self.remote,
            remote_ttl=self.remote_ttl,
        )


def read(extra_config: Mapping[str, Any]) -> Settings:
    keys = [field.name for field in fields(Settings)]
    for key in extra_config:
        if key not in keys + _SGLANG_KEYS:
            close = difflib.get_close_matches(str(key).lower(), keys + _SGLANG_KEYS, 1)
            remedy = f"write `{close[0]}`" if close else f"use only {', '.join(keys)}"
            raise _invalid(key, f"is not a setting; {remedy}")
    given = {key: extra_config[key] for key in keys if extra_config.get(key) is not None}
    if "path" not in given:
        raise _invalid("path", 'is missing; write, for example, "path": "/mnt/nvme0/kv"')
    if given.get("namespace", "") == "":
        raise _invalid(
            "namespace",
            "is missing, and SGLang's keys do not identify a model's weights; set it to a name for "
            "the weights, such as their revision, and change it whenever they change",
        )
    for key in ("namespace", "name", "scheme"):
        if not isinstance(given.get(key, ""), str):
            raise _invalid(key, f"is {given[key]!r}; write text, in quotes")
    if not isinstance(gate := given.get("admission_gate", True), bool):
        raise _invalid("admission_gate", f"is {gate!r}; write true or false, with no quotes")
    paths = given["path"] if isinstance(given["path"], list) else [given["path"]]
    if not paths or not all(isinstance(path, str) and path for path in paths):
        raise _invalid("path", "is not a directory, a list of them or a YAML file; write one")
    given["path"] = parse_location("TuttiHiCache's `path`", paths)
    for key, parse in _PARSERS.items():
        if key in given:
            given[key] = parse(f"TuttiHiCache's `{key}`", given[key])
    return Settings(**given)


def _invalid(key: str, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"TuttiHiCache's `{key}` {problem}")
