"""Samples the store in the background, so that LMCache's HTTP handlers never wait for it."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from .._errors import Error
from .._native import Store
from . import _metrics as metrics

_PERIOD_SECONDS = 1.0
# A change of the store's owner takes less than this.
_OVERDUE_SECONDS = 5.0
_NO_ANSWER = "the store's owner does not answer; check whether that process is stopped"


@dataclass(frozen=True)
class Sample:
    # The metric families of `Store.prometheus`, by name. There are none if it has not answered.
    families: dict[str, Any] = field(default_factory=dict)
    # By drive, what is wrong with it and the remedy. A problem of the whole store has no name.
    problems: dict[str, str] = field(default_factory=dict)

    def capacity_bytes(self) -> int | None:
        family = self.families.get("tutti_store_capacity_bytes")
        return int(family.samples[0].value) if family else None


class Monitor:
    def __init__(self, store: Store, labels: dict[str, str]) -> None:
        self._store, self.labels = store, labels
        self._sample = Sample()
        self._asked_at: float | None = None
        self._stopped, has_sampled = threading.Event(), threading.Event()
        self.thread = threading.Thread(
            target=self._run, args=[has_sampled], name="tutti-monitor", daemon=True
        )
        self.thread.start()
        has_sampled.wait(_OVERDUE_SECONDS)
        metrics.monitors.append(self)

    def latest(self) -> Sample:
        asked_at = self._asked_at
        if asked_at is not None and time.monotonic() - asked_at >= _OVERDUE_SECONDS:
            return Sample(problems={"": _NO_ANSWER})
        return self._sample

    def stop(self) -> None:
        if not self._stopped.is_set():
            self._stopped.set()
            metrics.monitors.remove(self)

    def _run(self, has_sampled: threading.Event) -> None:
        while not self._stopped.is_set():
            self._asked_at = time.monotonic()
            try:
                self._sample = self._take_sample()
            except Error as error:
                self._sample = Sample(problems={"": str(error)})
            self._asked_at = None
            metrics.declare(self._sample.families.values())
            has_sampled.set()
            self._stopped.wait(_PERIOD_SECONDS)

    def _take_sample(self) -> Sample:
        parsed = text_string_to_metric_families(self._store.prometheus())
        families, problems = {family.name: family for family in parsed}, self._sample.problems
        drives = families["tutti_store_drive_healthy"].samples
        # `health` examines every object of a backend with redundancy, so ask only after a change.
        if {drive.labels["drive"] for drive in drives if not drive.value} != problems.keys():
            health = self._store.health()["drives"]
            problems = {drive["name"]: drive["problem"] for drive in health if drive["problem"]}
        return Sample(families, problems)
