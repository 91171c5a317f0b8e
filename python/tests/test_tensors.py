"""Torch tensors, on the CPU and on a GPU."""

import gc
import os
import signal

import pytest
import tutti_storage as tutti
from helpers import DELAY_CYCLES, other_process, random_tensor


def test_real_block_sizes_come_back_on_every_backend(torch, device, location):
    sizes = [0, 1, 2112, 4096, 8448, 9344, 10_496, 18_432, 65_536, 2 << 20] * 3
    keys = [str(number) for number in range(len(sizes))]
    values = [
        random_tensor(torch, size + n % 3, device, n)[n % 3 :] for n, size in enumerate(sizes)
    ]
    with tutti.Store(location, "64MiB") as store:
        assert all(store.put(keys, values))
        for destination in [device, "cpu"]:
            into = [torch.zeros(size, dtype=torch.uint8, device=destination) for size in sizes]
            assert all(store.get(keys, into))
            assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(values, into, strict=True))


def test_an_attached_process_moves_its_own_tensors_on_every_drive(torch, device, tmp_path):
    paths, keys = [tmp_path / "a", tmp_path / "b"], [f"{number}" for number in range(24)]
    source = random_tensor(torch, 24 << 20, device).view(24, -1)
    plain, paged = torch.zeros_like(source), torch.zeros_like(source)
    with other_process(*paths), tutti.Store(paths) as store:
        assert all(store.put(keys[:12], list(source[:12])))
        assert all(store.register_pages([source]).put(keys[12:], range(12, 24)))
        assert all(store.get(keys, list(plain)))
        assert all(store.register_pages([paged]).get(keys, range(24)))
        assert all(drive["keys"] > 0 for drive in store.stat()["drives"])
    assert torch.equal(plain, source) and torch.equal(paged, source)


def test_every_dtype_is_just_bytes(torch, device, store):
    source = random_tensor(torch, 64, device) % 2
    for dtype in [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64]:
        into = torch.zeros_like(source)
        assert store.put([b"k"], [source.view(dtype)]) == store.get([b"k"], [into.view(dtype)])
        assert torch.equal(source, into)
    weight = torch.nn.Parameter(torch.tensor(0.0, device=device))
    store.put([b"k"], [torch.tensor(3.0)])
    with torch.no_grad():
        assert store.get([b"k"], [weight]) == [True] and weight.item() == 3


def test_a_paged_cache_is_restored_layer_by_layer(torch, device, store):
    layers, pages, keys = 4, 16, [b"a", b"b", b"c"]
    cache = random_tensor(torch, layers * 2 * pages * 2112, device).view(layers, 2, pages, 2112)
    value = [[[cache[n, 0, page], cache[n, 1, page]] for n in range(layers)] for page in (9, 2, 5)]
    assert all(store.put(keys, value))
    into = torch.zeros_like(cache)
    loads = [
        store.submit_get(keys, [[into[n, 0, p], into[n, 1, p]] for p in range(3)], parts=n)
        for n in range(layers)
    ]
    assert all(all(load.wait()) for load in loads)
    assert torch.equal(into[:, :, :3], cache[:, :, [9, 2, 5]]) and not into[:, :, 3:].any()


def test_wrong_tensors_are_clear_errors(torch, device, store):
    freed = torch.zeros(8, device=device)
    freed.untyped_storage().resize_(0)
    for tensor, cause in [
        (torch.zeros(2, 4, device=device).T, "not contiguous"),
        (torch.zeros(1, device=device).expand(8), "not contiguous"),
        (torch.zeros(4, dtype=torch.complex64, device=device).conj(), "lazy view"),
        (torch.zeros(8, device=device).to_sparse(), "no bytes of its own"),
        (freed, "no bytes of its own"),
        (torch.zeros(8, device="meta"), "device meta"),
    ]:
        for call in [store.put, store.get]:
            with pytest.raises(tutti.InvalidArgumentError, match=f"key 0.*{cause}"):
                call([b"k"], [tensor])
    store.put([b"k"], [bytes(32)])
    with pytest.raises(tutti.InvalidArgumentError, match="32 bytes and the buffer has 28"):
        store.get([b"k"], [torch.zeros(7, device=device)])


def test_a_tensor_dropped_in_flight_is_safe(torch, device, store):
    def full(byte):
        return torch.full((8 << 20,), byte, dtype=torch.uint8, device=device)

    source = full(7)
    put = store.submit_put([b"k"], [source])
    source.set_()
    del source
    # These would reuse the memory of a tensor that had been freed.
    others = [full(1) for _ in range(4)]
    assert put.wait() == [True]
    store.submit_get([b"k"], [full(0)])
    gc.collect()
    others += [full(1) for _ in range(4)]
    into = full(0)
    assert store.get([b"k"], [into]) == [True] and (into == 7).all()
    store.close()
    assert all((tensor == 1).all() for tensor in others)


def test_a_flipped_bit_is_one_miss(torch, device, store, tmp_path, flip):
    values = random_tensor(torch, 3 * 9344, device).view(3, -1)
    store.put(["a", "b", "c"], values)
    flip(tmp_path / "kv", values[1].cpu().numpy())
    assert store.get(["a", "b", "c"], torch.zeros_like(values)) == [True, False, True]


def test_the_runtime_moves_tensors(torch, device, tmp_path):
    source = random_tensor(torch, 1_000_001, device)
    into = torch.zeros_like(source)
    with tutti.Runtime(tmp_path) as runtime:
        target, region = runtime.create("file://a", "2MiB"), runtime.register(into)
        runtime.write([(target, 3, source)])
        runtime.read([(target, 3, region[:10]), (target, 13, region[10:])])
    assert torch.equal(source, into)


@pytest.mark.parametrize("is_default", [True, False])
def test_io_is_ordered_on_the_current_stream(torch, cuda, store, is_default):
    source, into = (torch.zeros(1 << 20, dtype=torch.int32, device=cuda) for _ in range(2))
    store.register(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        source.fill_(5)
        put = store.submit_put([b"k"], [source])
        source.fill_(6)
        assert put.wait() == [True]
        torch.cuda._sleep(DELAY_CYCLES)
        into.fill_(9)
        get = store.submit_get([b"k"], [into])
        assert into.sum().item() == 5 << 20
    assert get.wait() == [True]


def test_a_wait_times_out_and_is_interrupted(torch, cuda, store):
    tensor = torch.zeros(8, device=cuda)
    store.put([b"k"], [tensor])
    torch.cuda._sleep(20 * DELAY_CYCLES)
    pending = store.submit_get([b"k"], [tensor])
    with pytest.raises(TimeoutError):
        pending.wait(0.01)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with pytest.raises(KeyboardInterrupt):
        pending.wait()
    signal.signal(signal.SIGALRM, previous)
    assert not pending.done() and pending.wait() == [True]


def test_one_put_of_three_times_the_capacity_evicts_as_it_goes(torch, device, tmp_path):
    values = random_tensor(torch, 384 << 16, device).view(384, -1)
    keys, into = [str(number) for number in range(384)], torch.zeros_like(values)
    with tutti.Store(tmp_path, "8MiB") as store:
        assert all(store.put(keys, values))
        found = store.get(keys, into)
    assert found == sorted(found) and sum(found) > 50 and torch.equal(into[found], values[found])
    assert sum(os.stat(file).st_blocks * 512 for file in tmp_path.iterdir()) <= 8 << 20


def test_cuda_is_left_alone_until_a_tensor_needs_it(cuda, run):
    run("""
        store = tutti.Store("kv", "8MiB")
        store.put([b"k"], [bytes(4)])
        assert "libcuda" not in open("/proc/self/maps").read()
        import torch
        store.submit_get([b"k"], [torch.ones(1, device="cuda")])
    """)


def test_a_region_of_a_tensor_that_moved_is_refused(torch, store):
    store.put([b"k"], [bytes(8)])
    for move in [torch.Tensor.share_memory_, lambda tensor: tensor.resize_(1 << 20)]:
        region = store.register(tensor := torch.ones(4))
        move(tensor)
        with pytest.raises(tutti.InvalidArgumentError, match="resized or shared"):
            store.get([b"k"], [region[:8]])
