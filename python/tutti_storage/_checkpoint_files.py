"""Finds the files of a checkpoint. From a directory it takes what `from_pretrained` would."""

import contextlib
import json
import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ._bucket_path import BucketPath
from ._errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from ._native import Runtime, Target

AnyPath = Path | BucketPath
LOCAL_CONFIG = Path(__file__).with_name("_checkpoints.yaml")

_JSON_BYTES_MAX = 100_000_000
# The names that transformers and diffusers give their weights.
_STEMS = ("model", "diffusion_pytorch_model")
_PICKLED = re.compile(r"(diffusion_)?pytorch_model\.bin(\.index\.json)?")
# In each pattern the groups `stem` and `variant` together name the checkpoint.
_INDEX = re.compile(r"(?P<stem>.*)\.safetensors(?P<variant>(\..+)?\.index(\..+)?)\.json", re.DOTALL)
_SHARD = re.compile(
    r"(?P<stem>.*?)(\.safetensors)?[-_.]?(?P<number>\d+)[-_]of[-_](?P<count>\d+)"
    r"(?P<variant>.*)\.safetensors",
    re.DOTALL,
)
# An absolute path, a `..`, a NUL, or half of a surrogate pair, which JSON can hold and no URI can.
_OUTSIDE_DIRECTORY = re.compile(r"^/|(^|/)\.\.(/|\Z)|[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class Checkpoint:
    files: list[AnyPath]
    index: AnyPath | None = None
    weight_map: dict[str, str] = field(default_factory=dict)
    """The file that the index names for each tensor."""


@dataclass
class _Candidate:
    """The files of one checkpoint name, such as `model.fp16`. Some may be from an earlier save."""

    single: AnyPath | None = None
    index: AnyPath | None = None
    shards: list[re.Match[str]] = field(default_factory=list)


def find_checkpoint(runtime: Runtime, path: AnyPath, variant: str | None) -> Checkpoint:
    """Refuses a checkpoint that lacks a file, and logs any tensor files that are not part of it."""
    if not path.exists():
        raise NotFoundError(f"{path} does not exist; check the path, or download the model first")
    if path.is_dir():
        checkpoint = _from_config(runtime, path) or _choose(runtime, path, variant)
    elif variant is not None:
        raise InvalidArgumentError(f"{path} is a file; name its directory, or leave out `variant`")
    else:
        checkpoint = _from_file(runtime, path)
    for file in checkpoint.files:
        if not _is_file(file):
            raise NotFoundError(
                f"{checkpoint.index or path} needs {file}, which is missing; finish the download"
            )
    if path.is_dir() or checkpoint.index:
        # A bucket may let its objects be read and not listed.
        with contextlib.suppress(PermissionDeniedError):
            _log_files_left_out(path, checkpoint)
    return checkpoint


def open_file(runtime: Runtime, path: AnyPath) -> Target:
    if isinstance(path, BucketPath):
        return path.open()
    # Resolve links, which fill a model hub's cache, as the runtime follows no absolute one.
    return runtime.open(f"file://{os.path.realpath(path)}")


def read_bytes(runtime: Runtime, target: Target, offset: int, length: int) -> bytes:
    buffer = bytearray(length)
    runtime.read([(target, offset, buffer)])
    return bytes(buffer)


def _is_file(path: AnyPath) -> bool:
    # `Path.is_file` raises for a name that is too long, which an index may hold.
    return path.is_file() if isinstance(path, BucketPath) else os.path.isfile(path)


def _json_field(runtime: Runtime, path: AnyPath, name: str) -> object:
    """A field of the object in a JSON file, or None. Raises `ValueError` if it is not JSON."""
    target = open_file(runtime, path)
    if target.size() > _JSON_BYTES_MAX:
        raise ValueError(f"it has over {_JSON_BYTES_MAX} bytes")
    try:
        content = json.loads(read_bytes(runtime, target, 0, target.size()))
    except RecursionError as error:
        raise ValueError(error) from None
    return content.get(name) if isinstance(content, dict) else None


def _from_file(runtime: Runtime, path: AnyPath) -> Checkpoint:
    def refusal(cause: object) -> InvalidArgumentError:
        return InvalidArgumentError(f"{path} is not a checkpoint's index: {cause}; fetch it again")

    if path.suffix.lower() != ".json":
        return Checkpoint([path])
    try:
        weight_map = _json_field(runtime, path, "weight_map")
    except ValueError as error:
        raise refusal(error) from None
    if not isinstance(weight_map, dict) or not weight_map:
        raise refusal("it has no `weight_map`")
    for file in weight_map.values():
        if not isinstance(file, str) or _OUTSIDE_DIRECTORY.search(file):
            raise refusal(f"{file!r} is not a file in its directory")
    files = sorted({path.parent / file for file in set(weight_map.values())})
    return Checkpoint(files, path, weight_map)


def _from_config(runtime: Runtime, directory: AnyPath) -> Checkpoint | None:
    """The checkpoint that `config.json` names, which transformers prefers to any other."""
    config = directory / "config.json"
    try:
        file = _json_field(runtime, config, "transformers_weights") if config.is_file() else None
    except ValueError:
        return None
    if file is None:
        return None
    if not isinstance(file, str) or _OUTSIDE_DIRECTORY.search(file):
        raise InvalidArgumentError(
            f"{config} has the `transformers_weights` {file!r}; name a file in its directory there"
        )
    if not _is_file(directory / file):
        raise NotFoundError(f"{config} needs {file}, which is missing; finish the download")
    return _from_file(runtime, directory / file)


def _file_names(directory: AnyPath) -> list[str]:
    if isinstance(directory, BucketPath):
        names = directory.file_names()
    else:
        names = [name for name in os.listdir(directory) if not os.path.isdir(directory / name)]
    # macOS adds a `._` file of attributes beside each file that it copies to a foreign drive.
    return sorted(name for name in names if not name.startswith("._"))


def _checkpoint_name(file_name: str) -> str:
    """The name, such as `model.fp16`, that a checkpoint's single file, index and shards share."""
    if match := _INDEX.fullmatch(file_name) or _SHARD.fullmatch(file_name):
        return match["stem"] + match["variant"].replace(".index", "", 1)
    return file_name.removesuffix(".safetensors")


def _is_standard(checkpoint_name: str) -> bool:
    return checkpoint_name.partition(".")[0] in _STEMS


def _choose(runtime: Runtime, directory: AnyPath, variant: str | None) -> Checkpoint:
    file_names = _file_names(directory)
    candidates: dict[str, _Candidate] = defaultdict(_Candidate)
    for file in file_names:
        if _INDEX.fullmatch(file):
            candidates[_checkpoint_name(file)].index = directory / file
        elif shard := _SHARD.fullmatch(file):
            candidates[_checkpoint_name(file)].shards.append(shard)
        elif file.endswith(".safetensors"):
            candidates[_checkpoint_name(file)].single = directory / file
    if not candidates:
        raise NotFoundError(f"{directory} has no .safetensors file; name a directory that has")

    suffix = "" if variant is None else f".{variant}"
    names = [name for name in candidates if name.endswith(suffix)]
    standard = [stem + suffix for stem in _STEMS if stem + suffix in candidates]
    chosen = standard[:1] or [name for name in names if candidates[name].index] or names
    if not chosen:
        raise NotFoundError(
            f"{directory} has no variant {variant!r}, only {_abbreviate(list(candidates))}; "
            "correct `variant`"
        )
    if chosen[1:]:
        raise InvalidArgumentError(
            f"{directory} has several checkpoints ({_abbreviate(chosen)}); give a `variant`, or the "
            "path of one checkpoint's index or only file"
        )
    [name] = chosen
    if not _is_standard(name) and (pickled := next(filter(_PICKLED.fullmatch, file_names), None)):
        raise InvalidArgumentError(
            f"{directory} has its model in {pickled}, and not in {name}; convert the model to "
            f"safetensors, or give the path of {name}'s own file"
        )
    return _from_candidate(runtime, directory, candidates[name], name == _STEMS[0] + suffix)


def _from_candidate(
    runtime: Runtime, directory: AnyPath, candidate: _Candidate, is_for_transformers: bool
) -> Checkpoint:
    """Where there are both, transformers takes the single file and diffusers takes the index."""
    single, index = candidate.single, candidate.index
    if index is None:
        return Checkpoint([single] if single else _all_shards(directory, candidate.shards))
    if single is None or not single.is_file():
        return _from_file(runtime, index)
    try:
        indexed = _from_file(runtime, index)
    except (InvalidArgumentError, NotFoundError):
        if not is_for_transformers:
            raise
        return Checkpoint([single])
    # If the index lists the single file among others, that file is really a shard.
    if single in indexed.files and indexed.files[1:]:
        return indexed
    # Saving a model as one file removes an earlier save's shards, but may leave their index.
    is_stale = not any(map(_is_file, indexed.files))
    return Checkpoint([single]) if is_for_transformers or is_stale else indexed


def _all_shards(directory: AnyPath, shards: list[re.Match[str]]) -> list[AnyPath]:
    """Accepts shards with no index, if their names show that they are one complete set."""
    names = [shard.string for shard in shards]
    numbers, count = {int(shard["number"]) for shard in shards}, int(shards[0]["count"])
    if len(numbers) < len(shards) or any(
        int(shard["count"]) != count or int(shard["number"]) > count for shard in shards
    ):
        raise InvalidArgumentError(
            f"{directory} has no index, and shards of different saves ({_abbreviate(names)}); "
            "remove the old ones"
        )
    # Some sets have a shard 0 besides those from 1 to their count.
    missing = next((number for number in range(1, count + 1) if number not in numbers), None)
    if missing is not None:
        raise NotFoundError(
            f"{directory} has {_abbreviate(names)}, and lacks shard {missing} of {count} and the "
            "index; finish the download"
        )
    return [directory / name for name in names]


def _log_files_left_out(path: AnyPath, checkpoint: Checkpoint) -> None:
    """Warns of all but other variants in a directory, or of files with an index's own name."""
    directory = path if path.is_dir() else path.parent
    loaded_names = {_checkpoint_name(file.name) for file in checkpoint.files}
    left_out = []
    for file in _file_names(directory):
        if file.endswith(".safetensors") and directory / file not in checkpoint.files:
            name = _checkpoint_name(file)
            if name in loaded_names or (directory == path and not _is_standard(name)):
                left_out.append(file)
    if left_out:
        logging.getLogger("tutti_storage").warning(
            "the checkpoint at %s does not include %s; to load such a file, give its own path",
            path,
            _abbreviate(left_out),
        )


def _abbreviate(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
