"""Times the engine's steps and the drives' loads, to choose how much of a hit is worth loading."""

import statistics
import time
from collections import deque
from collections.abc import Callable

# A token's attention costs as much as the rest of the model once its context is about this many
# times the hidden size.
_CROSSOVER_PER_HIDDEN = 6
# Shorter steps and loads mostly measure their overheads.
_STEP_TOKENS_MIN, _LOAD_BYTES_MIN, _LOAD_SECONDS_MIN = 256, 16 << 20, 0.05
# Each new load multiplies the weight of the earlier ones in the average rate by this.
_DECAY = 0.6
# Drives that seem slower than recomputing get a trial load of at most this size. The first comes soon,
# as the cause may have been one stall, and the wait doubles with each.
_TRIAL_BYTES, _RETRY_SECONDS_MIN, _RETRY_SECONDS_MAX = 128 << 20, 1.0, 30.0
# The share of a layer-wise load, its first or last layers, that cannot overlap with compute.
_EXPOSED_SHARE = 1 / 8
# Recomputing delays the other requests, and a load does not. At most this many of them count.
_DELAYED_REQUESTS_MAX = 3
_CANDIDATES_MAX = 32


class CostModel:
    def __init__(self, hidden_size: int, overlapped_tokens: int) -> None:
        """`overlapped_tokens` are computed during a load: one step's if it is layer-wise, or none."""
        self._crossover = _CROSSOVER_PER_HIDDEN * hidden_size
        self._overlapped_tokens = overlapped_tokens
        self._steps: deque[tuple[float, float]] = deque(maxlen=16)
        self._seconds_per_work = 0.0
        self._load_bytes = self._load_seconds = self._loaded_at = 0.0
        self._retry_seconds, self._is_on_trial = _RETRY_SECONDS_MIN, False

    def work(self, start: int, end: int) -> float:
        """The cost of computing these positions, where a token with no context costs 1."""
        return (end - start) * (1 + (start + end) / 2 / self._crossover)

    def compute_seconds(self, start: int, end: int) -> float:
        """How long these positions take to compute. It is 0 until a step has been timed."""
        return self._seconds_per_work * self.work(start, end)

    def note_step(self, tokens: int, work: float, seconds: float) -> None:
        if tokens >= _STEP_TOKENS_MIN:
            self._steps.append((work, seconds))
            # The largest steps have the least overhead, and a median ignores one that compiled a kernel.
            work_min = max(self._steps)[0] / 2
            rates = [seconds / work for work, seconds in self._steps if work >= work_min]
            self._seconds_per_work = statistics.median_low(rates)

    def note_load(self, moved_bytes: int, seconds: float) -> None:
        # A short load can still show that the drives are faster than they seemed.
        is_faster = moved_bytes * self._load_seconds > self._load_bytes * seconds
        if moved_bytes >= _LOAD_BYTES_MIN or seconds >= _LOAD_SECONDS_MIN or is_faster:
            now = time.monotonic()
            decay = _DECAY if now - self._loaded_at < _RETRY_SECONDS_MAX else 0
            if self._is_on_trial:
                decay, self._is_on_trial = 0, False
                self._retry_seconds = min(2 * self._retry_seconds, _RETRY_SECONDS_MAX)
            self._load_bytes = decay * self._load_bytes + max(moved_bytes, 1)
            self._load_seconds = decay * self._load_seconds + seconds
            self._loaded_at = now

    def choose(
        self,
        lengths: list[int],
        tokens: range,
        size: Callable[[int], int],
        others: int,
        queued_bytes: int,
    ) -> int:
        """Picks the hit length that ends the prefill soonest, or `tokens.start` to load nothing.

        `lengths` are the possible hits, longest first, and `tokens` are the positions that the GPU
        lacks. `size` gives the bytes of a hit, and `others` counts the engine's other requests.
        """
        if not self._load_bytes:
            return lengths[0]
        seconds_per_byte = self._load_seconds / self._load_bytes
        if not self._seconds_per_work:
            # If every request hits, no step is ever timed. So recompute the end of a slow load.
            is_slow = size(lengths[0]) * seconds_per_byte > 5 * _LOAD_SECONDS_MIN
            limit = lengths[0] - is_slow * max(_STEP_TOKENS_MIN, (lengths[0] - tokens.start) // 8)
            return next((length for length in lengths if length <= limit), lengths[0])
        weight = 1 if self._overlapped_tokens else 1 + min(others, _DELAYED_REQUESTS_MAX)

        def seconds(length: int) -> float:
            compute = self.compute_seconds(length, tokens.stop)
            if length == tokens.start:
                return weight * compute
            load = (queued_bytes + size(length)) * seconds_per_byte
            overlapped_work = self.work(length, min(tokens.stop, length + self._overlapped_tokens))
            hidden = min(load, self._seconds_per_work * overlapped_work) * (1 - _EXPOSED_SHARE)
            return load + weight * compute - hidden

        best = min([*lengths[:: 1 + len(lengths) // _CANDIDATES_MAX], tokens.start], key=seconds)
        if best != tokens.start:
            self._retry_seconds = _RETRY_SECONDS_MIN
        elif time.monotonic() - self._loaded_at > self._retry_seconds:
            self._is_on_trial = True
            return next((length for length in lengths if size(length) <= _TRIAL_BYTES), lengths[-1])
        return best
