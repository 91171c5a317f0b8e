"""Loads that a step's forward pass waits for layer by layer."""

from .._native import Transfer
from ._log import logger

STALL_SECONDS = 10.0


class Layerwise:
    """Some attention paths read their KV with no call to the connector.

    So a layer counts as announcing itself only once it has been seen to, and the others are loaded
    before the pass begins.
    """

    def __init__(self, layers: list[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(layers)}
        # Layers that announce themselves in the pass, and those that do so after it, in a drafter's.
        self._in_pass: set[int] = set()
        self._after_pass: set[int] = set()
        self._never: set[int] = set()
        # `None` outside a pass.
        self._seen: set[int] | None = None
        self._transfers: list[Transfer] = []
        self._loaded = 0

    def start(self, transfers: list[Transfer]) -> None:
        self._transfers, self._seen, self._loaded = transfers, set(), 0
        if transfers:
            announced = (self._in_pass | self._after_pass) - self._never
            self._wait(max(set(self._numbers.values()) - announced, default=-1))

    def wait_for(self, layer: str) -> None:
        if (number := self._numbers.get(layer)) is None:
            return
        if self._seen is None:
            self._after_pass.add(number)
        else:
            self._seen.add(number)
            self._wait(number)

    def finish(self) -> bool:
        """Waits for the rest. `False` if a layer may have run before its pages were there."""
        seen, self._seen = self._seen or set(), None
        silent = self._in_pass - seen - self._never if self._transfers else set()
        self._in_pass |= seen
        if silent:
            logger.error(
                "%d layers did not wait for their KV, and are now loaded first", len(silent)
            )
            self._never |= silent
        for transfer in self._transfers:
            _until_stalled(transfer, len(self._numbers) - 1)
            transfer.results()
        self._transfers = []
        return not silent

    def _wait(self, layer: int) -> None:
        if layer >= self._loaded:
            for transfer in self._transfers:
                _until_stalled(transfer, layer)
            self._loaded = layer + 1


def _until_stalled(transfer: Transfer, layer: int) -> None:
    while True:
        moved = transfer.moved_bytes()
        try:
            transfer.wait_for_layer(layer, STALL_SECONDS)
            return
        except TimeoutError:
            if transfer.moved_bytes() == moved:
                transfer.cancel()
