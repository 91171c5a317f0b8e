"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


def shard_keys(shard: int, keys: list[bytes]) -> list[bytes]:
    """The store's keys for one rank's share of some blocks."""
    tag = shard.to_bytes(2, "little")
    return [tag + key for key in keys]


@dataclass(frozen=True)
class Rank:
    """A worker's place in the store. Ranks with the same KV have the same shard."""

    shard: int
    store_id: str
    store_address: str
    # By the number of each cache group that it has layers of.
    block_bytes: dict[int, int]


@dataclass
class Blocks:
    """Some blocks of one cache group."""

    group: int
    keys: list[bytes] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)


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
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """For one step."""

    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    # Saves whose blocks the next step may overwrite.
    cancelled: list[int] = field(default_factory=list)


@dataclass
class LoadResult:
    request_id: str
    passed: bool
    moved_bytes: int
    seconds: float
    # The part of the time that no earlier result has counted.
    busy_seconds: float


@dataclass
class SaveResult:
    number: int
    # Indices of the blocks that were not stored.
    dropped: list[int]
    moved_bytes: int
    seconds: float


@dataclass
class Results(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Every worker reports each load and each save once."""

    loads: list[LoadResult] = field(default_factory=list)
    saves: list[SaveResult] = field(default_factory=list)

    def aggregate(self, other: Self) -> Self:
        return type(self)(self.loads + other.loads, self.saves + other.saves)
