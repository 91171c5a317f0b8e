#!/usr/bin/env python3
"""Checks that all which the last release documented is still there, a promise a line.

The snapshot is in tests/fixtures/interface. What was added since is free to change, until `--release`
takes a new snapshot.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
SNAPSHOTS = ROOT / "tests/fixtures/interface"
CRATES = ["tutti", "tutti_sdk", "tutti_store", "tutti_conformance", "tutti_ec"]
CRATES += ["tutti_memfs", "tutti_local_nvme", "tutti_striped_nvme", "tutti_erasure", "tutti_s3"]
# What is not promised, or follows from other lines.
RUST_NOISE = re.compile(
    r"tutti_ec::cuda|cudarc|::(Freeze|\w*Unpin|\w*UnwindSafe|StructuralPartialEq) for |^impl(<.*>)? !"
)
# The modules that types are defined in, which may change.
RUST_MODULES = re.compile(r"\b(core|alloc|std|serde_core|tutti\w*)::([a-z_]+::)+(?=[A-Z])")
REPORTS = dict.fromkeys(["plugins", "ls", "status", "scrub", "rebuild"], "") | {
    "stat": "ec://a",
    "conformance": "names::rename",
    "bench kv": "--layers 2 --ctx-tokens 512 --hit-pct 50 --tensor-kb 64",
    "bench io": "--size 1MiB --seconds 0.05",
    "bench layers": "--layers 2 --layer-size 1MiB",
    "bench open": "--objects 2",
}


def run(*command: str | Path, **environment: str) -> str:
    variables = os.environ | environment
    return subprocess.check_output(command, cwd=ROOT, env=variables, text=True)


def rust() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        # JSON is unstable. Unlocking it for the compiler too would rebuild every dependency.
        rustdoc = Path(directory, "rustdoc")
        rustdoc.write_text('#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n')
        rustdoc.chmod(0o755)
        flags = "-Zunstable-options --output-format=json"
        run(
            "cargo",
            "doc",
            "-q",
            "--workspace",
            "--no-deps",
            RUSTDOC=str(rustdoc),
            RUSTDOCFLAGS=flags,
        )
    files = [TARGET / f"doc/{crate}.json" for crate in CRATES]
    lines = run(TARGET / "debug/examples/public_api", *files).splitlines()
    derived = re.compile(r"pub fn .*::(clone|eq|fmt|hash|cmp|partial_cmp|drop|(de)?serialize)[(<]")
    lines = [line for line in lines if not RUST_NOISE.search(line) and not derived.match(line)]
    return (
        RUST_MODULES.sub(
            lambda path: path[0] if path[0] == "tutti_sdk::config::" else path[1] + "::", line
        )
        for line in lines
    )


def command_line(*words: str) -> Iterator[str]:
    text, name = (
        run(TARGET / "debug/tutti", *words, "-h", COLUMNS="1000"),
        " ".join(["tutti", *words]),
    )
    for usage in re.findall(r"^Usage: (.*)", text, re.MULTILINE):
        usage = usage.replace(" [OPTIONS]", "")
        yield usage
        # A usage still holds if its config has become optional, or it has gained an optional URI.
        if "--config <CONFIG>" in text and "--config" not in usage:
            with_config = usage.replace(name, f"{name} --config <CONFIG>")
            yield from {with_config, with_config.removesuffix(" [URI]")}
    for short, option, rest in re.findall(
        r"^ +(?:(-\w),? ?)?(--\S+)?( <.*|  .*|$)", text, re.MULTILINE
    ):
        for flag in filter(None, [short, option]):
            yield f"{name} {flag}{' VALUE' * rest.startswith(' <')}"
            for values in re.findall(r"possible values: (.*?)]", rest):
                yield from (f"{name} {flag} {value}" for value in values.split(", "))
    for commands in re.findall(r"^Commands:\n(.*?)\n\n", text, re.MULTILINE | re.DOTALL):
        for command in set(re.findall(r"^  (\w+)", commands, re.MULTILINE)) - {"help"}:
            yield from command_line(*words, command)


def yaml() -> Iterator[str]:
    """The keys of the example configs, with those that they leave at their defaults."""
    for path in [
        *ROOT.glob("config/*.yaml"),
        *ROOT.glob("config/*/*.yaml"),
        *SNAPSHOTS.glob("*.yaml"),
    ]:
        command = ["check"] if "storage:" in path.read_text() else ["daemon", "--check", "-c"]
        for key in re.findall(
            r"^\S+(?= = )", run(TARGET / "debug/tutti", *command, path), re.MULTILINE
        ):
            yield f"{command[0]}: " + re.sub(r"\[\d+]", "[]", key)


def reports() -> Iterator[str]:
    """The keys of the JSON reports that are the same on every machine."""

    def keys(path: str, value: object) -> Iterator[str]:
        if isinstance(value, list):
            for item in value:
                yield from keys(f"{path}[]", item)
        elif isinstance(value, dict):
            for key in value:
                yield f"{path}.{key}"
                if key not in {"system", "config", "counters"}:
                    yield from keys(f"{path}.{key}", value[key])

    with tempfile.TemporaryDirectory() as directory:
        config = shutil.copy(ROOT / "config/erasure.yaml", directory)
        run(TARGET / "debug/tutti", "put", "-c", config, config, "ec://a")
        for name, arguments in REPORTS.items():
            words = [*name.split(), *arguments.split(), "-c", config, "--json"]
            yield from keys(f"{name}: ", json.loads(run(TARGET / "debug/tutti", *words)))


def python() -> Iterator[str]:
    def items(owner: str, body: list[ast.stmt]) -> Iterator[str]:
        for node in body:
            if isinstance(node, ast.AnnAssign) and "." in owner:
                yield f"{owner}.{ast.unparse(node.target)}"
            if not isinstance(node, ast.ClassDef | ast.FunctionDef) or re.match("_[^_]", node.name):
                continue
            name = f"{owner}.{node.name}"
            yield name
            if isinstance(node, ast.ClassDef):
                yield from (f"{name} is {ast.unparse(base)}" for base in node.bases)
                yield from items(name, node.body)
            else:
                yield from (f"{name}({at}: {one.arg})" for at, one in enumerate(node.args.args))
                yield from (f"{name}({one.arg}=)" for one in node.args.kwonlyargs)

    package = ROOT / "python/tutti_storage"
    exported = re.findall(r'^    "(\w+)",$', (package / "__init__.py").read_text(), re.MULTILINE)
    for path in package.glob("_*.py*"):
        for line in items("", ast.parse(path.read_text()).body):
            if re.split(r"\W", line)[1] in exported:
                yield line.lstrip(".")
    # A config names an adapter's class. Its methods are the other project's interface.
    for module, source in [("lmcache", "lmcache/_connector.py"), ("vllm", "vllm/_connector.py")]:
        for node in ast.parse((package / source).read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name.startswith("Tutti"):
                yield f"{module}.{node.name}"


def rpc() -> Iterator[str]:
    text = re.sub(r"//.*", "", (ROOT / "daemon/protocol/nvmeservice.proto").read_text())
    scope = []
    for statement, end in re.findall(r"([^;{}]*)([;{}])", text):
        words = " ".join(statement.split())
        if end == "{":
            scope.append(words)
        elif end == "}":
            scope.pop()
        else:
            yield ": ".join([*scope, words])


def main() -> None:
    # The same targets as the tests, so that nothing is built twice.
    run("cargo", "test", "-q", "--workspace", "--locked", "--no-run")
    kinds: list[Callable[[], Iterator[str]]] = [rust, command_line, yaml, reports, python, rpc]
    faults = []
    for kind in kinds:
        path = SNAPSHOTS / f"{kind.__name__}.txt"
        promised, found = set(path.read_text().splitlines()), set(kind())
        if sys.argv[1:] == ["--release"]:
            path.write_text("".join(f"{line}\n" for line in sorted(found)))
        else:
            faults += [f"{path.name}: {line}" for line in sorted(promised - found)]
    if faults:
        print("These were released, and are gone. Restore each, or if users gain by the break, put")
        print("the upgrade step in CHANGELOG.md and take the line out of the snapshot.")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
