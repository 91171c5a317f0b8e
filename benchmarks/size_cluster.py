#!/usr/bin/env python
"""Computes the requests, bytes and cost of a bucket that vLLM servers share, from a trace.

It makes no request. It follows the rules of `store/src/remote` and of the connector's `_remote.py`
for a model with full attention only, and scales the mean request to the cluster's rate.
"""

import argparse
import itertools
import json
import lzma
import math
import random
import sys
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runs import GIB, KIB, MIB, byte_size, run_script

TRACE_BLOCK_TOKENS = 512
# The store's, the `s3` plugin's and the connector's constants.
SPAN_BYTES, SPAN_BLOCKS_MAX, SPAN_READERS = 32 * MIB, 64, 32
INDEX_READ_BYTES, RANGE_BYTES = 64 * KIB, 8 * MIB
KNOWLEDGE_SECONDS, MISSING_TOKENS_MIN, CROSSOVER_PER_HIDDEN = 600, 256, 6
UPLOADS_PER_SWEEP, SWEEP_OBJECTS, SWEEP_DIGITS_MAX = 125, 500, 5
# S3 Standard in us-east-1, in September 2026. A storage tier is its start in GiB, and its price.
GET_DOLLARS, PUT_OR_LIST_DOLLARS = 0.0004 / 1000, 0.005 / 1000
STORAGE_TIERS = [(512_000, 0.021), (51_200, 0.022), (0, 0.023)]
PREFIX_READS_PER_SECOND, PREFIX_WRITES_PER_SECOND, LIST_PAGE_OBJECTS = 5500, 3500, 1000
HOUR_SECONDS, MONTH_HOURS = 3600, 730
TIMED_PREFILL_TOKENS = 32_768


@dataclass(frozen=True)
class Request:
    seconds: float
    input_tokens: int
    output_tokens: int
    ids: list[int]


@dataclass(frozen=True)
class Model:
    token_bytes: int
    block_tokens: int
    shards: int
    hidden_size: int
    # The GPU-seconds of a prefill of `TIMED_PREFILL_TOKENS`.
    prefill_seconds: float

    def gpu_seconds(self, tokens: int) -> float:
        """A prefill's time, on the curve that the connector's cost model uses."""
        crossover = CROSSOVER_PER_HIDDEN * self.hidden_size
        work, timed = (n * (1 + n / 2 / crossover) for n in (tokens, TIMED_PREFILL_TOKENS))
        return self.prefill_seconds * work / timed


@dataclass
class Totals:
    """Over the whole trace. The bucket's requests and bytes are those of one shard."""

    gets: int = 0
    puts: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    local_tokens: int = 0
    remote_tokens: int = 0
    saved_gpu_seconds: float = 0


@dataclass
class Node:
    # Its drives never evict.
    ids: set[int] = field(default_factory=set)
    # The last keys of the spans that it knows to be in the bucket, and when it last forgot them.
    complete: set[int] = field(default_factory=set)
    forgot_at: float = -math.inf


class Replay:
    """Runs requests one at a time, and counts what they ask of the bucket."""

    def __init__(self, model: Model, ttl_seconds: float) -> None:
        self.model, self.ttl_seconds, self.now, self.totals = model, ttl_seconds, 0.0, Totals()
        self.block_bytes = max(model.token_bytes * model.block_tokens // model.shards, 1)
        self.span = min(max(SPAN_BYTES // self.block_bytes, 1), SPAN_BLOCKS_MAX)
        # By its first key, each object's keys and the time of its upload.
        self.objects: dict[int, tuple[Sequence[int], float]] = {}
        # A trace does not name the generated blocks, so each gets a key that never comes again.
        self.generated_keys = itertools.count(-1, -1)

    def serve(self, request: Request, node: Node) -> None:
        self.now, step, totals = request.seconds, self.model.block_tokens, self.totals
        starts = range(0, request.input_tokens - step + 1, step)
        size = TRACE_BLOCK_TOKENS
        keys = array("q", (request.ids[at // size] * size + at % size for at in starts))
        # The last token is always computed.
        usable = (request.input_tokens - 1) // step
        local_ids = sum(1 for _ in itertools.takewhile(node.ids.__contains__, request.ids))
        hit = local = min(local_ids * size // step, usable)
        if (usable - local) * step >= min(MISSING_TOKENS_MIN, local * step):
            hit = self.download(keys[:usable], local)
        totals.local_tokens += local * step
        totals.remote_tokens += (hit - local) * step
        totals.saved_gpu_seconds += self.model.gpu_seconds(hit * step)
        totals.saved_gpu_seconds -= self.model.gpu_seconds(local * step)
        node.ids.update(request.ids)
        self.upload(keys, node)
        blocks = (request.input_tokens + max(request.output_tokens - 1, 0)) // step
        keys.extend(itertools.islice(self.generated_keys, blocks - len(keys)))
        self.upload(keys, node)

    def read_index(self, keys: Sequence[int]) -> int:
        """How many of `keys` are in the object that is named after the first."""
        self.totals.gets += 1
        stored, written_at = self.objects.get(keys[0], ((), -math.inf))
        if self.now - written_at > self.ttl_seconds:
            return 0
        self.totals.read_bytes += min(INDEX_READ_BYTES, len(stored) * self.block_bytes)
        count = min(len(keys), len(stored))
        return next((at for at in range(count) if keys[at] != stored[at]), count)

    def download(self, keys: Sequence[int], local: int) -> int:
        """Returns how many blocks hit, of which the first `local` were on the drives already."""
        at = first = local - local % self.span
        while max(at, local) < len(keys):
            span_end = at - at % self.span + self.span
            if not (count := self.read_index(keys[at:span_end])):
                if at > first:
                    # At worst, each of the other readers has asked for a span beyond the gap.
                    later_spans = range(span_end, len(keys), self.span)
                    self.totals.gets += min(len(later_spans), SPAN_READERS - 1)
                break
            value_bytes = max(at + count - max(at, local), 0) * self.block_bytes
            self.totals.gets += math.ceil(value_bytes / RANGE_BYTES)
            self.totals.read_bytes += value_bytes
            at += count
        return max(at, local)

    def upload(self, keys: Sequence[int], node: Node) -> None:
        if self.now - node.forgot_at > KNOWLEDGE_SECONDS:
            node.complete, node.forgot_at = set(), self.now
        for start in range(0, len(keys), self.span):
            rest = keys[start : start + self.span]
            if rest[-1] in node.complete:
                continue
            node.complete.add(rest[-1])
            while rest and (count := self.read_index(rest)):
                rest = rest[count:]
            if rest:
                self.objects[rest[0]] = rest, self.now
                self.totals.puts += 1
                self.totals.written_bytes += len(rest) * self.block_bytes


def replay_trace(
    trace: list[Request], model: Model, nodes: int, affinity: float, ttl_seconds: float
) -> Totals:
    replay, chance = Replay(model, ttl_seconds), random.Random(0)
    cluster = defaultdict[int, Node](Node)
    last_node: dict[int, int] = {}
    for request in trace:
        number = chance.randrange(nodes)
        if chance.random() < affinity:
            number = next((last_node[i] for i in reversed(request.ids) if i in last_node), number)
        last_node.update(dict.fromkeys(request.ids, number))
        replay.serve(request, cluster[number])
    return replay.totals


def sweep(live_objects: float) -> tuple[float, int]:
    """The objects in the bucket, counting expired ones, and the LIST requests of one sweep.

    A sweep drops digits from a random name until it lists enough objects. With d digits it sees
    1/16^d of the bucket, so an expired object stays for 16^d sweeps on average.
    """
    for digits in range(SWEEP_DIGITS_MAX, -1, -1):
        objects = live_objects + UPLOADS_PER_SWEEP * 16**digits
        if (listed := objects / 16**digits) >= SWEEP_OBJECTS:
            break
    return objects, SWEEP_DIGITS_MAX - digits + math.ceil(listed / LIST_PAGE_OBJECTS)


def storage_dollars(gib: float) -> float:
    dollars = 0.0
    for start, price in STORAGE_TIERS:
        dollars, gib = dollars + max(gib - start, 0) * price, min(gib, start)
    return dollars


def figures(
    trace: list[Request], model: Model, nodes: int, ttl_hours: float, options: argparse.Namespace
) -> dict[str, float]:
    ttl_seconds, month_seconds = ttl_hours * HOUR_SECONDS, MONTH_HOURS * HOUR_SECONDS
    totals = replay_trace(trace, model, nodes, options.affinity, ttl_seconds)
    traces_per_second = nodes * options.rate / len(trace)
    gets, puts, read_bytes, written_bytes = (
        total * model.shards * traces_per_second
        for total in (totals.gets, totals.puts, totals.read_bytes, totals.written_bytes)
    )
    objects, lists_per_sweep = sweep(puts * ttl_seconds)
    lists = puts / UPLOADS_PER_SWEEP * lists_per_sweep
    stored_bytes = objects * totals.written_bytes / max(totals.puts, 1)
    request_cost = (gets * GET_DOLLARS + (puts + lists) * PUT_OR_LIST_DOLLARS) * month_seconds
    storage_cost = storage_dollars(stored_bytes / GIB)
    saving = totals.saved_gpu_seconds * traces_per_second * MONTH_HOURS * options.gpu_dollars
    cost_ratio = (request_cost + storage_cost) / saving if saving else math.inf
    prompt_tokens = sum(request.input_tokens for request in trace)
    # Each object that is written is also deleted once.
    prefixes = max(gets / PREFIX_READS_PER_SECOND, 2 * puts / PREFIX_WRITES_PER_SECOND)
    return {
        "Nodes": nodes,
        "remote_ttl, hours": ttl_hours,
        "Prompt tokens from the drives, %": 100 * totals.local_tokens / prompt_tokens,
        "Prompt tokens from the bucket, %": 100 * totals.remote_tokens / prompt_tokens,
        "GETs a second": gets,
        "PUTs a second, and as many DELETEs": puts,
        "LISTs a second": lists,
        "Partitioned prefixes needed": math.ceil(prefixes),
        "Into the bucket, GB/s": written_bytes / 1e9,
        "Out of the bucket, GB/s": read_bytes / 1e9,
        "Stored, TB": stored_bytes / 1e12,
        "Requests, $ a month": request_cost,
        "Storage, $ a month": storage_cost,
        "GPU time saved, $ a month": saving,
        "--prefill-seconds to break even": model.prefill_seconds * cost_ratio,
    }


def read_trace(path: Path) -> list[Request]:
    trace: list[Request] = []
    # Ids are numbered from 0, so that any hash fits in a key.
    numbers = defaultdict[object, int](itertools.count().__next__)
    with lzma.open(path) if path.suffix == ".xz" else path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                tokens, output = int(row["input_length"]), int(row["output_length"])
                ids = [numbers[one] for one in row["hash_ids"]]
                if tokens < 1 or len(ids) != math.ceil(tokens / TRACE_BLOCK_TOKENS):
                    raise ValueError(f"{len(ids)} ids for {tokens} tokens")
                trace.append(Request(row["timestamp"] / 1000, tokens, output, ids))
            except (KeyError, OverflowError, TypeError, ValueError) as error:
                sys.exit(
                    f"error: line {line_number} of {path} is not a request ({error!r}); give a JSON "
                    "object with timestamp in ms, input_length, output_length, and hash_ids with "
                    f"an id for each {TRACE_BLOCK_TOKENS} tokens"
                )
    if not trace:
        sys.exit(f"error: {path} is empty; give a trace with one request on each line")
    return sorted(trace, key=lambda request: request.seconds)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("trace", type=Path, help="in Mooncake's format, plain or .xz")
    option("--nodes", type=int, nargs="+", default=[50, 1000], help="vLLM servers (50 1000)")
    option("--rate", type=float, default=1.0, help="requests a second for each node (1)")
    option("--ttl-hours", type=float, nargs="+", default=[1.0], help="`remote_ttl` (1)")
    option(
        "--affinity",
        type=float,
        default=0.0,
        help="the share of requests that go where their longest prefix last ran, and not to a "
        "random node (0)",
    )
    option("--token-bytes", type=byte_size, default=128 * KIB, help="KV of all shards (131072)")
    option("--block-tokens", type=int, default=16, help="vLLM's block size (16)")
    option("--shards", type=int, default=1, help="ranks that have different KV (1)")
    option("--hidden-size", type=int, default=4096, help="the model's (4096)")
    option("--prefill-seconds", type=float, default=1.314, help="GPU time of 32,768 tokens (1.314)")
    option("--gpu-dollars", type=float, default=5.0, help="the price of a GPU for an hour (5)")
    options = parser.parse_args(arguments)
    for name, given in vars(options).items():
        values = given if isinstance(given, list) else [given]
        if name not in ("trace", "affinity") and not all(0 < one < math.inf for one in values):
            parser.error(f"--{name.replace('_', '-')} must be a number above 0")
    if not 0 <= options.affinity <= 1:
        parser.error("--affinity must be from 0 to 1")
    if TRACE_BLOCK_TOKENS % options.block_tokens:
        parser.error(f"--block-tokens must divide the trace's blocks of {TRACE_BLOCK_TOKENS}")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    try:
        trace = read_trace(options.trace)
    except (EOFError, lzma.LZMAError) as error:
        sys.exit(f"error: cannot decompress {options.trace} ({error}); give a whole .xz file")
    model = Model(**{name: getattr(options, name) for name in Model.__annotations__})
    cases = itertools.product(options.nodes, options.ttl_hours)
    columns = [figures(trace, model, nodes, hours, options) for nodes, hours in cases]
    minutes = (trace[-1].seconds - trace[0].seconds) / 60
    print(f"Computed from {len(trace):,} requests over {minutes:,.0f} minutes, and not measured")
    for name in columns[0]:
        cells = (f"{one[name]:,.0f}" if one[name] >= 100 else f"{one[name]:.3g}" for one in columns)
        print(f"{name:<36}" + "".join(f"{cell:>13}" for cell in cells))


if __name__ == "__main__":
    run_script(main)
