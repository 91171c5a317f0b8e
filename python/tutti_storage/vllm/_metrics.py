"""What the connector adds to vLLM's `/metrics` and to its periodic log line."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_PREFIX = "vllm:kv_offload_tutti_"
# The counters that are copied from the store's statistics.
_STORE_COUNTERS = {
    "evictions": "Values that this node's store dropped to make room.",
    "damaged": "Values that failed their checksums and were dropped.",
    "expired": "Values that were dropped because their ttl had passed.",
    "refused_puts": "Values that the admission gate kept out of this node's store.",
    "remote_hits": "Values that this node copied from the bucket to its drives.",
    "remote_read_bytes": "Bytes that this node copied from the bucket.",
    "remote_uploads": "Values that this node copied to the bucket.",
    "remote_written_bytes": "Bytes that this node copied to the bucket.",
    "remote_dropped_uploads": "Values not copied, because the bucket failed or was too slow.",
    "remote_errors": "Requests to the bucket that failed, and objects that were damaged.",
}
_COUNTERS = {
    "hit_tokens": "Tokens whose KV was loaded from the drives.",
    "skipped_tokens": "Tokens that were on the drives, and quicker to recompute.",
    "loaded_bytes": "Bytes loaded, by all ranks.",
    "saved_bytes": "Bytes saved, by all ranks.",
    "failed_loads": "Loads that met a damaged, evicted or unreadable block.",
    "dropped_saves": "Blocks that were not saved, because the drives failed or were slow.",
    **_STORE_COUNTERS,
}
_GAUGES = {
    "keys": "Values in this node's store, of all models.",
    "used_bytes": "What this node's store takes of its drives.",
    "capacity_bytes": "The most that this node's store may take.",
    "listed_drives": "Drives that this node's store lists.",
    "failed_drives": "Drives of this node's store that are missing, failing, hung or full.",
}
_HISTOGRAMS = {
    "load_seconds": "The time of a request's load, on its slowest rank.",
    "save_seconds": "The time of a step's save, on its slowest rank.",
}
_BUCKET_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]


@dataclass
class Stats(KVConnectorStats):  # type: ignore[misc]
    """By store, `data` has each counter's increase, gauge's value and histogram's samples."""

    def reset(self) -> None:
        self.data: dict[str, dict[str, Any]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Self) -> Self:
        for store, values in other.data.items():
            sums = self.data[store] = dict(self.data.get(store, {}))
            for name, value in values.items():
                sums[name] = value if name in _GAUGES or name not in sums else sums[name] + value
        return self

    def reduce(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for values in self.data.values():
            total.update({name: n for name, n in values.items() if name not in _HISTOGRAMS and n})
        return dict(total)


class Recorder:
    """Gathers one store's figures in the scheduler."""

    def __init__(self, store: str) -> None:
        self._store = store
        # Every counter starts at 0, so that an alert on its rate sees the first event.
        self._values: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
        self._statistics: Counter[str] = Counter()

    def count(self, name: str, amount: int) -> None:
        self._values[name] = self._values.get(name, 0) + amount

    def observe(self, name: str, seconds: float) -> None:
        self._values.setdefault(name, []).append(seconds)

    def has_updates(self) -> bool:
        return bool(self._values)

    def note_store(self, statistics: Counter[str]) -> bool:
        """Records the store's statistics, and returns whether it may have lost any more values."""
        before, self._statistics = self._statistics or statistics, statistics
        self._values.update({name: statistics[name] for name in _GAUGES})
        for name in _STORE_COUNTERS:
            # The counts start again when another process takes over the store.
            self.count(name, max(0, statistics[name] - before[name]))
        removals = ("evictions", "damaged", "expired", "deletes")
        # No counter has the values that went with a drive, or with a process that owned the store.
        has_gap = statistics["keys"] - before["keys"] != statistics["puts"] - before["puts"]
        return has_gap or any(statistics[name] != before[name] for name in removals)

    def take(self) -> Stats | None:
        values, self._values = self._values, {}
        return Stats({self._store: values}) if values else None


class Exporter(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = [*self._labelnames, "store"]
        kinds: list[tuple[Any, dict[str, str], dict[str, object]]] = [
            (self._counter_cls, _COUNTERS, {}),
            (self._gauge_cls, _GAUGES, {"multiprocess_mode": "mostrecent"}),
            (self._histogram_cls, _HISTOGRAMS, {"buckets": _BUCKET_SECONDS}),
        ]
        self._metrics = {
            name: kind(name=_PREFIX + name, documentation=meaning, labelnames=labels, **options)
            for kind, meanings, options in kinds
            for name, meaning in meanings.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for store, values in transfer_stats_data.items():
            for name, value in values.items():
                metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], store)
                if name in _COUNTERS:
                    metric.inc(value)
                elif name in _GAUGES:
                    metric.set(value)
                else:
                    for seconds in value:
                        metric.observe(seconds)
