"""Loads that a step's forward pass waits for layer by layer."""

from .._native import Transfer
from ._log import logger

STALL_SECONDS = 10.0


class LayerwiseLoads:
    """Makes each layer wait for its pages.

    Some attention code reads its KV without calling `wait_for_layer_load`. So a layer is trusted to
    call only once it has been seen to, and all other layers are loaded before the pass begins.
    """

    def __init__(self, layers: list[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(layers)}
        # The layers seen to call during the pass, and after it, as a draft model's do.
        self._call_in_pass: set[int] = set()
        self._call_after_pass: set[int] = set()
        self._untrusted: set[int] = set()
        # The layers that have called in this pass, or `None` outside a pass.
        self._called: set[int] | None = None
        self._transfers: list[Transfer] = []
        self._loaded_layers = 0

    def start(self, transfers: list[Transfer]) -> None:
        self._transfers, self._called, self._loaded_layers = transfers, set(), 0
        if transfers:
            trusted = (self._call_in_pass | self._call_after_pass) - self._untrusted
            self._wait(max(set(self._numbers.values()) - trusted, default=-1))

    def wait_for(self, layer: str) -> None:
        if (number := self._numbers.get(layer)) is None:
            return
        if self._called is None:
            self._call_after_pass.add(number)
        else:
            self._called.add(number)
            self._wait(number)

    def finish(self) -> bool:
        """Waits for all layers. Returns `False` if one may have run before its pages arrived."""
        called, self._called = self._called or set(), None
        skipped = self._call_in_pass - called - self._untrusted if self._transfers else set()
        self._call_in_pass |= called
        if skipped:
            logger.error(
                "%d layers did not wait for their KV, and are now loaded first", len(skipped)
            )
            self._untrusted |= skipped
        for transfer in self._transfers:
            _wait_or_cancel_if_stalled(transfer, len(self._numbers) - 1)
            transfer.results()
        self._transfers = []
        return not skipped

    def _wait(self, layer: int) -> None:
        if layer >= self._loaded_layers:
            for transfer in self._transfers:
                _wait_or_cancel_if_stalled(transfer, layer)
            self._loaded_layers = layer + 1


def _wait_or_cancel_if_stalled(transfer: Transfer, layer: int) -> None:
    while True:
        moved = transfer.moved_bytes()
        try:
            transfer.wait_for_layer(layer, STALL_SECONDS)
            return
        except TimeoutError:
            if transfer.moved_bytes() == moved:
                transfer.cancel()
