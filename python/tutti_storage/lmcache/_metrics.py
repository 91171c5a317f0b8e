"""Exports the monitors' samples through OpenTelemetry, which LMCache serves or pushes."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from opentelemetry.metrics import Observation, get_meter

if TYPE_CHECKING:
    from ._monitor import Monitor

# Those of the adapters that are open. An instrument cannot be removed, so each serves them all.
monitors: list["Monitor"] = []

_declared: set[str] = set()
_lock = threading.Lock()


def declare(families: Iterable[Any]) -> None:
    """Makes an instrument for each of the store's metrics that has none yet."""
    _declare("tutti_store_up", "gauge", "1 if the store's owner answers.", _observe_up)
    for family in families:
        observe = functools.partial(_observe, family.name)
        _declare(family.name, family.type, family.documentation, observe)


def _declare(name: str, kind: str, meaning: str, observe: Callable[[Any], Iterator[Any]]) -> None:
    with _lock:
        if name in _declared:
            return
        _declared.add(name)
    meter = get_meter("tutti_storage")
    create = meter.create_observable_counter if kind == "counter" else meter.create_observable_gauge
    create(name, callbacks=[observe], description=meaning)


def _observe(name: str, _options: Any) -> Iterator[Any]:
    for monitor in monitors.copy():
        if family := monitor.latest().families.get(name):
            for sample in family.samples:
                yield Observation(sample.value, sample.labels | monitor.labels)


def _observe_up(_options: Any) -> Iterator[Any]:
    for monitor in monitors.copy():
        yield Observation(int(bool(monitor.latest().families)), monitor.labels)
