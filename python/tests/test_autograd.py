"""A write into a tensor behaves as torch's own in-place writes do."""

import pytest
import tutti_storage as tutti

KEYS = [b"k"]


@pytest.fixture
def reads(torch, tmp_path):
    """Ways to read nines, by name. Each takes a (1, 4) tensor, and returns a call that fills it."""
    nines = torch.full((1, 4), 9.0)
    with tutti.Runtime(tmp_path) as runtime, tutti.Store(runtime, "8MiB") as store:
        target = runtime.create("file://nines", 16)
        runtime.write([(target, 0, nines)])
        assert store.put(KEYS, nines) == store.register_pages([nines]).put([b"page"], [0]) == [True]

        def through_region(tensor):
            region = store.register(tensor)
            return lambda: store.submit_get(KEYS, [[region[:8], region[8:]]])

        def through_pages(method):
            def prepare(tensor):
                cache = store.register_pages([tensor])
                return lambda: getattr(cache, method)([b"page"], [0])

            return prepare

        yield {
            "get": lambda tensor: lambda: store.get(KEYS, [tensor]),
            "rows": lambda tensor: lambda: store.get(KEYS, tensor),
            "read": lambda tensor: lambda: runtime.read([(target, 0, tensor)]),
            "paged get": through_pages("get"),
            "submit_get": lambda tensor: lambda: store.submit_get(KEYS, [tensor]),
            "submit_read": lambda tensor: lambda: runtime.submit_read([(target, 0, tensor)]),
            "region": through_region,
            "paged submit_get": through_pages("submit_get"),
        }


BACKGROUND = ["submit_get", "submit_read", "region", "paged submit_get"]
METHODS = ["get", "rows", "read", "paged get", *BACKGROUND]


def finish(started):
    if hasattr(started, "wait"):
        started.wait()


@pytest.mark.parametrize("method", METHODS)
def test_backward_refuses_a_tensor_that_was_filled_since(torch, device, reads, method):
    weight = torch.ones(4, requires_grad=True, device=device)
    tensor = torch.full((1, 4), 2.0, device=device)
    start = reads[method](tensor)
    loss = (weight * tensor).sum()
    started = start()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    finish(started)
    loss = (weight * tensor).sum()
    finish(started)
    loss.backward()
    assert weight.grad.tolist() == [9.0] * 4


@pytest.mark.parametrize("method", BACKGROUND)
def test_backward_refuses_a_tensor_that_was_used_in_flight(torch, reads, method):
    weight, tensor = torch.ones(4, requires_grad=True), torch.full((1, 4), 2.0)
    started = reads[method](tensor)()
    loss = (weight * tensor).sum()
    started.wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("method", METHODS)
def test_a_tensor_that_requires_grad_is_filled_only_under_no_grad(torch, reads, method):
    leaf = torch.zeros(1, 4, requires_grad=True)
    for tensor in [leaf * 2, leaf]:
        start = reads[method](tensor)
        with pytest.raises(RuntimeError, match="requires grad") as raised:
            start()
        assert isinstance(raised.value, tutti.InvalidArgumentError) and not tensor.any()
        with torch.no_grad():
            finish(start())
        assert tensor.tolist() == [[9.0] * 4]


@pytest.mark.parametrize("method", METHODS)
def test_an_inference_tensor_is_filled(torch, reads, method):
    with torch.inference_mode():
        tensor = torch.zeros(1, 4)
    finish(reads[method](tensor)())
    assert tensor.tolist() == [[9.0] * 4]


def test_a_layer_that_was_waited_for_may_be_used(torch, store):
    layers, weight = [torch.ones(1, 4), torch.ones(1, 4)], torch.ones(4, requires_grad=True)
    cache = store.register_pages(layers)
    cache.put(KEYS, [0])
    transfer, loss = cache.submit_get(KEYS, [0], by_layer=True), 0
    for number, layer in enumerate(layers):
        assert transfer.wait_for_layer(number)
        loss += (weight * layer).sum()
    assert transfer.wait() == [True]
    loss.backward()
    assert weight.grad.tolist() == [2.0] * 4


def test_a_put_is_no_write_into_its_tensor(torch, store):
    weight = torch.full((1, 4), 3.0, requires_grad=True)
    loss = (weight * weight).sum()
    assert store.put(KEYS, [weight]) == store.register_pages([weight]).put(KEYS, [0]) == [True]
    loss.backward()
    assert weight.grad.tolist() == [[6.0] * 4]
