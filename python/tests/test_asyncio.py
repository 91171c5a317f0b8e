"""`await` on the handles of I/O in flight."""

import asyncio
import os
import threading

import numpy as np
import pytest
import tutti_storage as tutti
from helpers import other_process, wait_until


def count_eventfds():
    links = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    return sum("eventfd" in link for link in links)


def test_await_returns_what_wait_does(store, tmp_path):
    async def use(runtime):
        into, pages = bytearray(5), np.arange(2 * 4096, dtype=np.uint16).reshape(2, -1)
        assert await store.submit_put([b"k"], [b"value"]) == [True]
        get = store.submit_get([b"k", b"absent"], [into, bytearray(1)])
        assert await asyncio.gather(get, get) == [[True, False]] * 2 and into == b"value"
        assert await get == [True, False]
        with pytest.raises(tutti.InvalidArgumentError, match="the buffer has 4"):
            await store.submit_get([b"k"], [bytearray(4)])

        cache = store.register_pages([pages])
        assert await cache.submit_put([b"block"], [0]) == [True]
        assert await cache.submit_get([b"block"], [1]) == [True] and (pages[0] == pages[1]).all()

        target = runtime.create("file://a", 5)
        assert await runtime.submit_write([(target, 0, b"bytes")]) is None
        assert await runtime.submit_read([(target, 0, into)]) is None and into == b"bytes"
        with pytest.raises(tutti.OutOfRangeError):
            await runtime.submit_read([(target, 1, into)])

    with tutti.Runtime(tmp_path / "objects") as runtime:
        asyncio.run(use(runtime))


def test_many_awaits_and_their_cancellations_take_one_descriptor_and_no_thread(tmp_path):
    async def use(owner, cache):
        before = count_eventfds(), threading.active_count()
        # No transfer can end while the owner is stopped, until it has been silent for 2 s.
        with owner.stopped():
            transfers = [cache.submit_put([b"%d" % n], [0]) for n in range(50)]
            for _ in range(3):
                tasks = [asyncio.ensure_future(transfer) for transfer in transfers]
                await asyncio.sleep(0)
                assert count_eventfds() <= before[0] + 1 and threading.active_count() == before[1]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
        assert await asyncio.gather(*transfers[::2]) == [one.wait() for one in transfers[::2]]
        async with asyncio.timeout(60):
            while count_eventfds() > before[0]:
                await asyncio.sleep(0.01)

    with other_process(tmp_path) as owner, tutti.Store(tmp_path) as store:
        cache = store.register_pages([np.ones((1, 4096), np.uint8)])
        # The first transfer starts the store's threads, which have eventfds of their own.
        cache.put([b"first"], [0])
        asyncio.run(use(owner, cache))


def test_a_loop_that_closes_during_an_await_leaves_no_descriptor(tmp_path):
    async def abandon(transfer):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, 0.01)

    with other_process(tmp_path) as owner, tutti.Store(tmp_path) as store:
        cache = store.register_pages([np.ones((1, 4096), np.uint8)])
        cache.put([b"first"], [0])
        before = count_eventfds()
        with owner.stopped():
            asyncio.run(abandon(transfer := cache.submit_put([b"k"], [0])))
        transfer.wait()
        wait_until(lambda: count_eventfds() == before)
