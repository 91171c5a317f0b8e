"""The scheduler's side of the remote level: which requests wait for the bucket, and what is shared.

The workers copy a request's blocks from the bucket to the drives, and the request then hits there as
any other does. Meanwhile it holds no GPU memory, and the scheduler goes on with other requests.
"""

import itertools
import time
from collections import deque
from dataclasses import dataclass

from ._costs import CostModel
from ._groups import CacheGroup
from ._messages import Chain, Download, Plan, Upload
from ._prefix import Prefix
from ._saves import SaveQueue

# A request that hits for the most part does not wait for the bucket, if fewer tokens than this miss.
_MISSING_TOKENS_MIN = 256
# A request waits for as long as recomputing would take, or this long before any step has been timed.
_WAIT_SECONDS_MIN, _UNTIMED_WAIT_SECONDS = 2.0, 10.0
# After a wait that took this much longer than it saved, requests skip the bucket for a growing time.
_LOSS_SECONDS_MAX, _PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 1.0, 2.0, 60.0
# Windows and Mamba states are looked for this many blocks before the end of the hit.
_SPARSE_BLOCKS = 64


@dataclass
class _Search:
    """One request's. Full attention goes first, and says where the other groups are needed."""

    stages_left: list[bool]
    started: float
    deadline: float
    local_tokens: int
    # The number of its latest download.
    download: int | None = None
    has_ended: bool = False


class RemoteLevel:
    def __init__(
        self, groups: list[CacheGroup], ranks: int, costs: CostModel, saves: SaveQueue
    ) -> None:
        self._groups, self._ranks, self._costs, self._saves = groups, ranks, costs, saves
        self._numbers = itertools.count(1)
        self._searches: dict[str, _Search] = {}
        # For each download under way, how many ranks have yet to report it.
        self._ranks_left: dict[int, int] = {}
        self._unsent: list[Download] = []
        # Each waits for the saves whose numbers are below the one that it comes with.
        self._uploads: deque[tuple[int, Upload]] = deque()
        self._paused_until = self._pause_seconds = 0.0

    def is_waiting(self, request_id: str) -> bool:
        search = self._searches.get(request_id)
        if not search or search.has_ended:
            return False
        return search.download in self._ranks_left and time.monotonic() < search.deadline

    def search(self, prefix: Prefix, hit_tokens: int) -> bool:
        """Takes a request's search one stage on, and returns whether the request must wait."""
        request_id, now = prefix.request.request_id, time.monotonic()
        if (search := self._searches.get(request_id)) is None:
            missing = prefix.tokens_max() - hit_tokens
            if missing < min(_MISSING_TOKENS_MIN, hit_tokens) or now < self._paused_until:
                return False
            seconds = self._costs.compute_seconds(hit_tokens, hit_tokens + missing)
            wait = max(seconds, _WAIT_SECONDS_MIN) if seconds else _UNTIMED_WAIT_SECONDS
            search = _Search([True, False], now, now + wait, hit_tokens)
            self._searches[request_id] = search
        while search.stages_left and now < search.deadline:
            if download := self._start(prefix, is_full_attention=search.stages_left.pop(0)):
                search.download = download
                return True
        if search.download and not search.has_ended:
            self._judge(search, hit_tokens)
        search.stages_left, search.has_ended = [], True
        return False

    def share(self, prefix: Prefix, computed_tokens: int) -> None:
        """Has a request's blocks uploaded, once the saves so far have ended."""
        tokens, chains = prefix.confirmed_tokens(computed_tokens), []
        for group in self._groups:
            blocks = range(tokens // group.block_tokens)
            if keys := group.keys(prefix.request, prefix.origin, blocks):
                chains.append(Chain(group.number, keys, group.is_full_attention))
        if chains:
            self._uploads.append((self._saves.next_number, Upload(prefix.namespace, chains)))

    def finish(self, request_id: str) -> None:
        self._searches.pop(request_id, None)

    def has_work(self) -> bool:
        return bool(self._uploads or self._unsent)

    def plan_step(self, plan: Plan) -> None:
        plan.downloads, self._unsent = self._unsent, []
        plan.uploads = self.take_uploads(self._saves.oldest_number())

    def take_uploads(self, oldest_save: int) -> list[Upload]:
        ready = []
        while self._uploads and self._uploads[0][0] <= oldest_save:
            ready.append(self._uploads.popleft()[1])
        return ready

    def apply_result(self, number: int) -> None:
        self._ranks_left[number] -= 1
        if not self._ranks_left[number]:
            del self._ranks_left[number]

    def _start(self, prefix: Prefix, is_full_attention: bool) -> int | None:
        end = prefix.tokens_max() if is_full_attention else prefix.full_attention_tokens()
        chains = []
        for group in self._groups:
            if group.is_full_attention == is_full_attention and end > prefix.gpu_tokens:
                blocks = group.needed(prefix.gpu_tokens, end)
                first = 0 if is_full_attention else max(0, blocks.start - _SPARSE_BLOCKS)
                if prefix.lacks_any(group, blocks):
                    keys = prefix.keys[group.number][first : blocks.stop]
                    chains.append(Chain(group.number, keys, is_full_attention))
        if not chains:
            return None
        number = next(self._numbers)
        self._unsent.append(Download(number, prefix.namespace, chains))
        self._ranks_left[number] = self._ranks
        return number

    def _judge(self, search: _Search, hit_tokens: int) -> None:
        """Pauses the searches if this one has cost much more time than it saved."""
        now, has_gained = time.monotonic(), hit_tokens > search.local_tokens
        saved = self._costs.compute_seconds(search.local_tokens, hit_tokens)
        if now - search.started - saved <= _LOSS_SECONDS_MAX or (has_gained and not saved):
            self._pause_seconds = 0.0
        elif now >= self._paused_until:
            doubled = max(2 * self._pause_seconds, _PAUSE_SECONDS_MIN)
            self._pause_seconds = min(doubled, _PAUSE_SECONDS_MAX)
            self._paused_until = now + self._pause_seconds
