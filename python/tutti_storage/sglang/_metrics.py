"""What the backend adds to SGLang's `/metrics`."""

import threading
import time
from typing import Any

from sglang.srt.observability.metrics_collector import StorageMetrics

from .._errors import Error
from .._native import Store

_REFRESH_SECONDS = 5
# A process may register each name only once, however many backends it makes.
_gauges: dict[str, Any] = {}
_gauges_lock = threading.Lock()


class Transfers:
    """The samples for SGLang's own histograms, which its scheduler collects at every step."""

    def __init__(self, is_collected: bool) -> None:
        self._is_collected = is_collected
        self._lock = threading.Lock()
        self._samples = StorageMetrics()

    def record(self, direction: str, pages: int, page_bytes: int, started: float) -> None:
        """`direction` is SGLang's word, `prefetch` or `backup`."""
        if self._is_collected and pages:
            gb_per_second = pages * page_bytes / 1e9 / (time.perf_counter() - started)
            with self._lock:
                getattr(self._samples, f"{direction}_pgs").append(pages)
                getattr(self._samples, f"{direction}_bandwidth").append(gb_per_second)

    def take(self) -> StorageMetrics:
        with self._lock:
            samples, self._samples = self._samples, StorageMetrics()
        return samples


def export_statistics(store: Store, path: str, stop: threading.Event) -> None:
    """Copies the store's metrics, for which `StorageMetrics` has no place, into gauges.

    SGLang gathers only what its processes write to files, so a collector would not be asked. The
    copying has a thread of its own, because the store's owner may take seconds to answer.
    """
    # SGLang must name the directory of those files before this is imported.
    from prometheus_client import Gauge
    from prometheus_client.parser import text_string_to_metric_families

    def set_gauge(name: str, meaning: str, labels: dict[str, str], value: float) -> None:
        labels = {**labels, "path": path}
        with _gauges_lock:
            if name not in _gauges:
                _gauges[name] = Gauge(name, meaning, list(labels), multiprocess_mode="mostrecent")
        _gauges[name].labels(**labels).set(value)

    def refresh() -> None:
        while not stop.is_set():
            try:
                text = store.prometheus()
            except Error:
                text = ""
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    set_gauge(sample.name, family.documentation, sample.labels, sample.value)
            set_gauge("tutti_store_up", "Whether the store's owner answers.", {}, bool(text))
            stop.wait(_REFRESH_SECONDS)

    threading.Thread(target=refresh, name="tutti-metrics", daemon=True).start()
