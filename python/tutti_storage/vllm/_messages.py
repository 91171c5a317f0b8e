"""What the scheduler and the workers tell each other."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


def shard_keys(shard: int, keys: list[bytes]) -> list[bytes]:
    """The store's keys for one rank's share of some blocks."""
    tag = shard.to_bytes(2, "little")
    return [tag + key for key in keys]


def this_node() -> str:
    """Identifies this machine and container. Processes with the same one see the same paths."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {os.readlink('/proc/self/ns/mnt')}"


@dataclass(frozen=True)
class Rank:
    """A worker's store and shard. Ranks that hold the same KV have the same shard."""

    number: int
    shard: int
    node: str
    # `None` if the store's owner has been stopped since the worker started.
    store_id: str | None
    store_addresses: tuple[str, ...]
    # The bytes of its shard of a block, for each cache group in which it has layers.
    block_bytes: dict[int, int]


def store_keys(ranks: list[Rank]) -> list[str]:
    """For each rank, a key that is the same for the ranks that share its store.

    Only a shared store can lack an id, and all ranks on a node then have that one.
    """
    ids = [rank.store_id for rank in ranks if rank.store_id]
    return ids if len(ids) == len(ranks) else [rank.node for rank in ranks]


def savers(ranks: list[Rank]) -> list[int]:
    """The numbers of the ranks that save: one for each shard in each store.

    The admission gate would take a second rank's put of a block for a reuse, and admit every block.
    """
    pairs = zip(store_keys(ranks), ranks, strict=True)
    return list({(store, rank.shard): rank.number for store, rank in pairs}.values())


@dataclass
class Blocks:
    """Some blocks of one cache group."""

    group: int
    keys: list[bytes] = field(default_factory=list)
    block_ids: list[int] = field(default_factory=list)


@dataclass
class Load:
    request_id: str
    namespace: str
    blocks: list[Blocks]


@dataclass
class Save:
    number: int
    namespace: str
    blocks: Blocks


@dataclass
class Chain:
    """Some keys of one cache group, for the remote level."""

    group: int
    keys: list[bytes]
    # Whether they are all of a request's from its start, so that neighbours can share an object.
    is_whole: bool


@dataclass
class Download:
    number: int
    namespace: str
    chains: list[Chain]


@dataclass
class Upload:
    namespace: str
    chains: list[Chain]


@dataclass
class Plan(KVConnectorMetadata):  # type: ignore[misc]
    """The scheduler's instructions to every worker for one step."""

    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    # The numbers of the saves to cancel, because the next step may overwrite their blocks.
    cancelled: list[int] = field(default_factory=list)
    downloads: list[Download] = field(default_factory=list)
    uploads: list[Upload] = field(default_factory=list)


@dataclass
class LoadResult:
    request_id: str
    succeeded: bool
    moved_bytes: int
    seconds: float
    # The part of `seconds` that overlaps no earlier load, from which the drives' rate is taken.
    busy_seconds: float


@dataclass
class SaveResult:
    number: int
    # Indices of the blocks whose put failed. One that the admission gate refused has not failed.
    dropped: list[int]
    moved_bytes: int
    seconds: float


@dataclass
class Results(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Every worker reports each load, save and download once."""

    loads: list[LoadResult] = field(default_factory=list)
    saves: list[SaveResult] = field(default_factory=list)
    # The numbers of the downloads that have ended.
    downloads: list[int] = field(default_factory=list)

    def aggregate(self, other: Self) -> Self:
        loads, saves = self.loads + other.loads, self.saves + other.saves
        return type(self)(loads, saves, self.downloads + other.downloads)
