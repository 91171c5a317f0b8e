"""Paged caches, on the CPU and on a GPU."""

import gc
import random

import numpy as np
import pytest
import tutti_storage as tutti
from helpers import DELAY_CYCLES, random_tensor


def keys(count):
    return [f"key {number}" for number in range(count)]


# Long pages go by the GPU's copy engines, and short ones by a kernel if they are aligned.
@pytest.mark.parametrize(
    ("layers", "blocks", "page_bytes"),
    [(5, 20, 65_536), (80, 20, 8192), (3, 4000, 16), (7, 50, 1001), (2, 2, 3 << 20)],
)
@pytest.mark.parametrize("by_layer", [False, True])
def test_blocks_come_back_in_other_places_and_another_layout(
    torch, device, location, layers, blocks, page_bytes, by_layer
):
    source = random_tensor(torch, layers * blocks * page_bytes, device).view(layers, blocks, -1)
    target = torch.zeros(blocks + 1, layers, page_bytes, dtype=torch.uint8, device=device)
    table = random.Random(0).sample(range(blocks), blocks)
    with tutti.Store(location, "64MiB") as store:
        assert store.register_pages(source).put(keys(blocks), range(blocks)) == [True] * blocks
        cache = store.register_pages(target.transpose(0, 1))
        transfer = cache.submit_get([*keys(blocks), "absent"], [*table, blocks], by_layer=by_layer)
        assert transfer.wait() == [True] * blocks + [False]
        assert transfer.moved_bytes() == source.numel() and not transfer.wait_for_layer(0)
    assert torch.equal(target[table].transpose(0, 1), source) and not target[blocks].any()


def test_each_layer_is_there_when_its_wait_ends(torch, device, store):
    source = random_tensor(torch, 16 << 20, device).view(16, 16, -1)
    target = torch.zeros_like(source)
    store.register_pages(source).put(keys(16), torch.arange(16))
    transfer = store.register_pages(target).submit_get(keys(16), np.arange(16), by_layer=True)
    for layer in range(16):
        assert transfer.wait_for_layer(layer) and torch.equal(target[layer], source[layer])


def test_transfers_wait_for_earlier_kernels(torch, cuda, store):
    layer = torch.zeros(2, 65_536, dtype=torch.uint8, device=cuda)
    cache = store.register_pages([layer])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        layer[0] = 7
        assert cache.put(["a"], [0]) == [True]
        torch.cuda._sleep(DELAY_CYCLES)
        layer[1] = 9
        assert cache.get(["a"], [1]) == [True]
    torch.cuda.synchronize()
    assert (layer == 7).all()


def test_a_block_that_changes_after_a_cancel_is_not_stored(torch, cuda, store):
    layer = torch.zeros(1, 65_536, dtype=torch.uint8, device=cuda)
    cache = store.register_pages([layer])
    torch.cuda._sleep(DELAY_CYCLES)
    transfer = cache.submit_put(["a"], [0])
    transfer.cancel()
    layer[0] = 7
    assert transfer.wait() == [False]
    torch.cuda.synchronize()
    assert cache.put(["b"], [0]) == [True] and store.contains(["a"]) == [False]


def test_damage_never_reaches_the_cache(torch, device, tmp_path, store, flip):
    source = random_tensor(torch, 2 << 16, device).view(1, 2, -1)
    target = torch.zeros_like(source)
    store.register_pages(source).put(keys(2), [0, 1])
    flip(tmp_path / "kv", source[0, 1].cpu().numpy())
    assert store.register_pages(target).get(keys(2), [0, 1]) == [True, False]
    assert torch.equal(target[0, 0], source[0, 0]) and not target[0, 1].any()


def test_a_cache_keeps_its_store_open_and_its_namespaces_apart(tmp_path):
    layer = np.arange(3 * 8, dtype=np.int16).reshape(3, 2, 4)
    cache = tutti.Store(tmp_path, "8MiB").register_pages([layer])
    gc.collect()
    assert cache.put(["a"], [0]) == cache.put(["a"], [1], replace=False) == [True]
    assert cache.in_namespace("other").get(["a"], [2]) == [False]
    assert cache.get(["a"], [2]) == [True] and (layer[2] == layer[0]).all()


def test_bad_layers_and_tables_are_refused(torch, store):
    layer = torch.zeros(4, 2, 8)
    for layers, cause in [
        ([torch.zeros(4)], "a row of bytes for each block"),
        ([layer.transpose(0, 1)], "not each one run of memory"),
        ([layer, layer], "layers 0 and 1 overlap"),
        ([np.zeros((4, 8))[:, ::2]], "not contiguous"),
        ([], "0 layers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            store.register_pages(layers)
    with pytest.raises(TypeError, match="layer 0 has the type list"):
        store.register_pages([[1, 2]])
    with pytest.raises(ValueError, match="read-only"):
        store.register_pages([memoryview(bytes(8)).cast("B", [2, 4])]).get(["a"], [0])
    cache = store.register_pages([layer])
    with pytest.raises(TypeError, match="block numbers"):
        cache.get(["a"], [-1])
    with pytest.raises(tutti.OutOfRangeError, match="no block 4"):
        cache.get(["a"], [4])
    layer.untyped_storage().resize_(1 << 20)
    with pytest.raises(ValueError, match="register it again"):
        cache.get(["a"], [0])
