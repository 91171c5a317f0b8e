"""`--load-format tutti`, against vLLM's default loader."""

import weakref

import pytest
import torch
import transformers
from engines import is_same, prompt, write_image_model, write_model
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tutti_storage import InvalidArgumentError, Runtime, _vllm_loader
from tutti_storage._safetensors_header import read_header
from tutti_storage.vllm._fingerprint import of_tensors


def weights(engine):
    return engine.llm.apply_model(lambda model: of_tensors(dict(model.named_parameters())))


def sharded(path):
    """Beside the shards is a file that their index leaves out."""
    model = transformers.AutoModelForCausalLM.from_pretrained(write_model(path.with_name("whole")))
    model.save_pretrained(path, max_shard_size="120KB")
    save_file({"lm_head.weight": torch.ones_like(model.lm_head.weight)}, path / "z.safetensors")
    return path


def pickled(path):
    single = write_model(path) / "model.safetensors"
    torch.save(load_file(single), path / "pytorch_model.bin")
    single.unlink()
    return path


@pytest.mark.parametrize("write", [sharded, pickled, write_image_model])
def test_it_gives_the_default_loaders_weights(start, tmp_path, monkeypatch, write):
    monkeypatch.setattr(_vllm_loader, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(_vllm_loader, "TENSOR_BYTES_MAX", 200_000)
    monkeypatch.setattr(_vllm_loader, "HUGE_PAGE_BYTES", 20_000)
    model, plain = write(tmp_path / "model"), {"kv_transfer_config": None}
    if write is write_image_model:
        plain |= {"skip_tokenizer_init": False, "model_impl": "transformers"}
    engine = start(model, **plain)
    expected, answer = weights(engine), engine.ask(prompt(0))
    engine = start(model, load_format="tutti", **plain)
    assert weights(engine) == expected and is_same(answer, engine.ask(prompt(0)))


def test_a_model_hits_its_kv_whichever_loader_read_it_until_it_is_reloaded(start, tmp_path):
    first = start().ask(prompt(0))
    engine = start(load_format="tutti")
    again = engine.ask(prompt(0))
    assert again.cached_tokens > 0 and is_same(first, again)
    other = write_model(tmp_path / "other", seed=1)
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    reloaded = engine.ask(prompt(0))
    assert reloaded.cached_tokens == 0 and not is_same(first, reloaded)
    assert is_same(reloaded, start(other, kv_transfer_config=None).ask(prompt(0)))


def test_a_file_that_is_cut_short_stops_the_start(start, model):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    # For some models, vLLM opens the file first.
    errors = InvalidArgumentError, SafetensorError
    with pytest.raises(errors, match="is not a safetensors file|not fully covered"):
        start(load_format="tutti", kv_transfer_config=None)


def test_it_holds_two_batches_at_most(tmp_path, monkeypatch, device):
    monkeypatch.setattr(_vllm_loader, "BATCH_BYTES", 4 * 4096)
    expected = {f"{n:02}": torch.full((1024,), float(n)) for n in range(40)}
    save_file(expected | {"empty": torch.zeros(0)}, tmp_path / "a.safetensors")
    made, empty = [], torch.empty

    def watched(*shape, **options):
        made.append(weakref.ref(tensor := empty(*shape, **options)))
        return tensor

    monkeypatch.setattr(torch, "empty", watched)
    with Runtime("/", read_only=True) as runtime:
        stored = sorted(read_header(runtime, tmp_path / "a.safetensors"), key=lambda one: one.name)
        for name, tensor in _vllm_loader._stream(runtime, stored, device, None):
            assert torch.equal(tensor.cpu(), expected.pop(name, torch.zeros(0)))
            assert len(made) <= 8 * 4 or made[0]() is None
            assert len(made) - (40 - len(expected)) <= 2 * 4 + 1
    assert not expected
