"""The choice between loading a hit and recomputing it."""

from types import SimpleNamespace

import pytest
from tutti_storage.vllm import _costs

TOKENS = 4096


def loads_by_second(monkeypatch, token_bytes, rates):
    """Has a request hit in each second, on drives of these rates. Lists the tokens that each loads."""
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(_costs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    costs, lengths, loads = _costs.CostModel(4096, 0), list(range(TOKENS, 0, -256)), []
    costs.note_step(TOKENS, costs.work(0, TOKENS), 0.2)
    for rate in rates:
        loads.append(costs.choose(lengths, range(TOKENS + 1), lambda n: n * token_bytes, 0, 0))
        if loads[-1]:
            costs.note_load(loads[-1] * token_bytes, loads[-1] * token_bytes / rate)
        clock.now += 1.01
    return loads


@pytest.mark.parametrize("token_bytes", [1 << 10, 128 << 10])
def test_one_stalled_load_costs_hits_for_only_a_moment(monkeypatch, token_bytes):
    stalled = TOKENS * token_bytes / 2
    loads = loads_by_second(monkeypatch, token_bytes, [10e9, stalled, *[10e9] * 8])
    assert loads[3:] == [TOKENS] * 7


def test_slow_drives_get_small_trials_ever_more_rarely(monkeypatch):
    loads = loads_by_second(monkeypatch, 128 << 10, [0.2e9] * 100)
    trials = {second: tokens for second, tokens in enumerate(loads) if tokens}
    assert trials == {0: TOKENS} | dict.fromkeys([1, 3, 7, 15, 31, 61, 91], 1024)
