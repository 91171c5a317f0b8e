"""No block is ever served to other weights or settings than those that it came from."""

import shutil
import uuid
from types import SimpleNamespace

import pytest
import torch
import transformers
from engines import (
    BLOCK,
    FULL,
    HAS_GPU,
    IMAGE_TOKEN,
    connector,
    is_same,
    prompt,
    sampling,
    together,
    write_adapter,
    write_image_model,
    write_model,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from tutti_storage.vllm import _fingerprint
from vllm.inputs import mm_input
from vllm.model_executor.offloader.prefetch import _CpuParamOffloader


def assert_fresh(engine, old, text=prompt(0), **options):  # noqa: B008
    """The prompt misses, has a new answer, and then hits with that."""
    new = engine.ask(text, **options)
    assert new.cached_tokens == 0 and not is_same(old, new)
    assert is_same(new, engine.ask_uncached(text, **options))
    again = engine.ask_drives(text, **options)
    assert again.cached_tokens == FULL and is_same(new, again)


def edit_weights(model, edit):
    tensors = load_file(model / "model.safetensors")
    edit(tensors)
    save_file(tensors, model / "model.safetensors")


def update(engine, path):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})


@pytest.fixture
def tuned(tmp_path):
    return write_model(tmp_path / "tuned", seed=1)


def test_the_same_model_hits_under_another_path_name_and_size_of_cache(start, model, tmp_path):
    first = start().ask(prompt(0))
    copy = shutil.copytree(model, tmp_path / "copy")
    other = {"served_model_name": "other", "seed": 7, "max_num_seqs": 2}
    again = start(copy, kv_cache_memory_bytes=16 << 20, **other).ask(prompt(0))
    assert again.cached_tokens == FULL and is_same(first, again)


def test_a_fine_tune_at_the_same_path_misses(start, model):
    old = start().ask(prompt(0))
    write_model(model, seed=1)
    assert_fresh(start(), old)


def test_one_changed_weight_misses(start, model):
    start().ask(prompt(0))
    edit_weights(model, lambda all: all["model.layers.0.mlp.up_proj.weight"][77, 5].neg_())
    assert start().ask(prompt(0)).cached_tokens == 0


def test_weights_that_are_offloaded_to_the_host_are_fingerprinted(monkeypatch):
    def fingerprint(seed):
        torch.manual_seed(seed)
        layer = torch.nn.Linear(4, 4, bias=False)
        weight = _CpuParamOffloader(layer, "weight")
        weight.assign_static_buffer(torch.zeros(4, 4))
        # The offloader itself needs a GPU.
        layers = [SimpleNamespace(_param_offloaders={"weight": weight})]
        offloader = SimpleNamespace(module_offloaders=layers)
        monkeypatch.setattr("vllm.model_executor.offloader.base._instance", offloader)
        return _fingerprint.of_models([layer])

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)


@pytest.mark.parametrize(
    "change",
    [
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}},
        {"hf_overrides": {"rms_norm_eps": 0.5}},
        {"kv_cache_dtype": "fp8"},
        {"quantization": "fp8"} if HAS_GPU else {"dtype": "bfloat16"},
    ],
    ids=["rope", "epsilon", "fp8-kv", "quantization"],
)
def test_another_setting_misses(start, change):
    old = start().ask(prompt(0))
    engine = start(**change)
    new, again = engine.ask(prompt(0)), engine.ask_drives(prompt(0))
    assert (new.cached_tokens, again.cached_tokens) == (0, FULL)
    assert new.logprobs != old.logprobs and again.logprobs == engine.ask(prompt(0)).logprobs


def test_another_namespace_misses(start):
    start().ask(prompt(0))
    assert start(settings={"namespace": "../tenant\n"}).ask(prompt(0)).cached_tokens == 0


def test_other_fp8_scales_alone_miss(start):
    def rescale(model):
        for layer in engine.core.vllm_config.compilation_config.static_forward_context.values():
            layer._v_scale_float = 0.001

    engine = start(kv_cache_dtype="fp8")
    engine.ask(prompt(0))
    engine.llm.apply_model(rescale)
    assert engine.ask_drives(prompt(0)).cached_tokens == 0


@pytest.mark.parametrize("is_reset", [False, True], ids=["no-reset", "reset"])
def test_an_update_and_then_a_restart_from_the_old_checkpoint(start, model, tuned, is_reset):
    engine, longer = start(), prompt(0) + prompt(1)
    old = engine.ask(prompt(0))
    update(engine, tuned)
    if is_reset:
        assert engine.llm.reset_prefix_cache(reset_connector=True)
    # With no reset, vLLM alone would compute this from the old blocks in its own cache.
    new = engine.ask(longer)
    assert new.cached_tokens == 0 and is_same(new, engine.ask_uncached(longer))

    engine = start(model)
    answer = engine.ask(longer)
    assert answer.cached_tokens == FULL and is_same(answer, engine.ask_uncached(longer))
    assert is_same(old, engine.ask_drives(prompt(0))) and not is_same(answer, new)
    answer = start(tuned).ask(longer)
    assert answer.cached_tokens == 2 * FULL and is_same(answer, new)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_request_that_runs_through_an_update_leaves_nothing_wrong(start, model, tuned, steps):
    engine = start(max_num_batched_tokens=2 * BLOCK)
    engine.begin(prompt(0), steps)
    update(engine, tuned)
    engine.finish()
    for weights in (tuned, model):
        update(engine, weights)
        assert is_same(engine.ask(prompt(0)), engine.ask_uncached(prompt(0)))


def test_weights_changed_with_no_call_are_noticed_at_the_reset(start):
    engine = start()
    old = engine.ask(prompt(0))
    model = engine.core.model_executor.driver_worker.get_model()
    with torch.inference_mode():
        for weight in model.parameters():
            weight.copy_(weight.flip(0))
    assert engine.llm.reset_prefix_cache()
    assert_fresh(engine, old)


def test_a_reset_empties_this_model_alone_and_drops_its_saves(start, model, tuned):
    start(tuned).ask(prompt(0))
    engine = start(model)
    engine.ask(prompt(0))
    engine.llm.generate({"prompt_token_ids": prompt(1)}, sampling(1), use_tqdm=False)
    assert engine.llm.reset_prefix_cache(reset_connector=True)
    engine.finish()
    engine = start(model)
    assert [engine.ask(prompt(seed)).cached_tokens for seed in (0, 1)] == [0, 0]
    assert start(tuned).ask(prompt(0)).cached_tokens == FULL


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_keeps_the_blocks_of_unchanged_weights(start, model, tuned, level):
    engine = start(enable_sleep_mode=HAS_GPU)
    old = engine.ask(prompt(0))
    engine.llm.sleep(level)
    engine.llm.wake_up()
    if level == 2:
        update(engine, model)
    again = engine.ask(prompt(0))
    assert again.cached_tokens == FULL and is_same(old, again)

    engine.llm.sleep(level)
    engine.llm.wake_up(["weights"])
    update(engine, tuned)
    engine.llm.wake_up()
    assert_fresh(engine, old)


def test_vllms_cpu_tier_beside_the_connector_serves_nothing_stale(start, kv, tuned):
    ram = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    ram["kv_connector_extra_config"] = {"cpu_bytes_to_use": 32 << 20}
    engine = start(kv_transfer_config=together(ram, connector(kv)))
    old = engine.ask(prompt(0))
    update(engine, tuned)
    assert_fresh(engine, old)
    [saved_bytes] = engine.metrics("saved_bytes")
    engine.ask(prompt(1))
    assert engine.metrics("saved_bytes") > [saved_bytes]


def test_kv_that_another_connector_brings_is_never_saved(start, kv):
    # This one fills the cache with made-up KV.
    other = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    engine = start(kv_transfer_config=together(connector(kv), other))
    assert engine.ask(prompt(0)).cached_tokens == FULL
    # This request finds those blocks in the GPU's cache.
    assert engine.ask(prompt(0)).cached_tokens == FULL
    assert engine.metrics("saved_bytes") == [0]


class TestAdapters:
    @pytest.fixture
    def adapter(self, tmp_path):
        from vllm.lora.request import LoRARequest

        def adapter(number=1, name="tenant", **options):
            return LoRARequest(name, number, str(tmp_path / name), **options)

        write_adapter(tmp_path / "tenant", seed=0)
        return adapter

    @pytest.fixture
    def start(self, start):
        return lambda **more: start(enable_lora=True, max_lora_rank=8, dtype="bfloat16", **more)

    def test_one_overwritten_and_not_reloaded_is_saved_as_the_old(self, start, adapter, tmp_path):
        engine = start()
        base = engine.ask(prompt(1))
        assert_fresh(engine, base, prompt(1), adapter=adapter())
        write_adapter(tmp_path / "tenant", seed=1)
        # The connector takes these calls to keep the adapters and the weights.
        for call in ("execute_dummy_batch", "probe_forward", "supports_draft_weight_updates"):
            engine.llm.collective_rpc(call)
        assert engine.llm.llm_engine.list_loras() == {1}
        old = engine.ask(prompt(0), adapter=adapter())
        assert_fresh(start(), old, adapter=adapter())
        write_adapter(tmp_path / "tenant", seed=0)
        again = start().ask(prompt(0), adapter=adapter(number=5))
        assert again.cached_tokens == FULL and is_same(old, again)

    def test_loads_do_not_evict_a_running_one(self, start, adapter, tmp_path):
        engine, others = start(max_loras=2), [adapter(n, str(n)) for n in (2, 3)]
        for number, other in enumerate(others):
            write_adapter(tmp_path / other.name, seed=1 + number)
            engine.ask(prompt(1), adapter=other)
        engine.llm.reset_prefix_cache()
        engine.begin(prompt(0), steps=3, tokens=30, adapter=adapter())
        shutil.rmtree(tmp_path / "tenant")
        for other in others:
            engine.begin(prompt(1), steps=0, adapter=other)
        assert [answer.finish_reason for answer in engine.finish()] == 3 * ["length"]

    @pytest.mark.parametrize("how", ["unloaded", "in place", "evicted", "new id"])
    def test_one_overwritten_and_reloaded_misses(self, start, adapter, tmp_path, how):
        engine = start()
        old = engine.ask(prompt(0), adapter=adapter())
        write_adapter(tmp_path / "tenant", seed=1)
        if how == "unloaded":
            engine.llm.llm_engine.remove_lora(1)
        elif how == "in place":
            engine.llm.llm_engine.add_lora(adapter(load_inplace=True))
        elif how == "evicted":
            write_adapter(tmp_path / "other", seed=2)
            engine.ask(prompt(1), adapter=adapter(2, "other"))
        assert_fresh(engine, old, adapter=adapter(3 if how == "new id" else 1))


def test_other_draft_weights_alone_miss(start, tuned, monkeypatch):
    def engine():
        if HAS_GPU:
            draft = {"method": "draft_model", "model": str(tuned), "num_speculative_tokens": 2}
            return start(speculative_config=draft)
        # No drafter runs on the CPU, so the worker is only made to hold one.
        held = transformers.AutoModelForCausalLM.from_pretrained(tuned)
        monkeypatch.setattr("vllm.v1.worker.gpu_worker.Worker.get_draft_model", lambda _: held)
        return start()

    first, again = engine().ask(prompt(0), tokens=8), engine().ask(prompt(0), tokens=8)
    assert again.cached_tokens >= FULL - BLOCK and is_same(first, again)
    write_model(tuned, seed=2)
    assert engine().ask(prompt(0)).cached_tokens == 0


@pytest.mark.parametrize("ids", ["counters", "client-with-options", "hashes"])
def test_an_image_hits_only_by_its_content(start, tmp_path, ids):
    model = write_image_model(tmp_path / "llava")
    common = {"skip_tokenizer_init": False, "model_impl": "transformers"}
    counted = {"mm_processor_cache_gb": 0, "enable_prefix_caching": False}
    text = [*prompt(0, 2), IMAGE_TOKEN, *prompt(1, 2)]

    def ask(colour):
        engine = start(model, **common, **counted if ids == "counters" else {})
        image = {"multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)}}
        uuids = {"image": [64 * "1"]} if "client" in ids else None
        # With options, vLLM hashes the id and tags that as content.
        options = {"do_normalize": True} if "options" in ids else None
        return engine.ask(text, **image, multi_modal_uuids=uuids, mm_processor_kwargs=options)

    red, blue, red_again = ask("red"), ask("blue"), ask("red")
    assert blue.cached_tokens == 2 * BLOCK and not is_same(red, blue)
    assert red_again.cached_tokens == (4 if ids == "hashes" else 2) * BLOCK
    assert is_same(red, red_again)


def test_only_the_front_end_can_say_that_an_image_has_a_content_hash(start, tmp_path):
    def ask(engine_input, is_reset=True):
        assert not is_reset or engine.llm.reset_prefix_cache()
        engine.llm.llm_engine.add_request("one", engine_input, sampling())
        return engine.finish()[0]

    def render(colour="red", exif_id=None, **more):
        image = Image.new("RGB", (32, 32), colour)
        if exif_id:
            image.getexif()[Image.ExifTags.Base.ImageID] = exif_id
        text = [*prompt(0, 2), IMAGE_TOKEN, *prompt(1, 2)]
        raw = {"prompt_token_ids": text, "multi_modal_data": {"image": image}, **more}
        return engine.llm.renderer.render_cmpl([raw])[0]

    model = write_image_model(tmp_path / "llava")
    common = {"skip_tokenizer_init": False, "model_impl": "transformers"}
    engine = start(model, **common, mm_processor_cache_gb=0)
    # A client of the generate endpoint sends tensors with hashes of its choice.
    blue, red_hashes = render("blue"), render()["mm_hashes"]
    sent = mm_input(
        blue["prompt_token_ids"], blue["mm_kwargs"], red_hashes, blue["mm_placeholders"]
    )
    first, red, red_again = ask(sent), ask(render(), is_reset=False), ask(render())
    assert red.cached_tokens == 2 * BLOCK and not is_same(first, red)
    assert red_again.cached_tokens == 4 * BLOCK and is_same(red, red_again)
    assert ask(sent).cached_tokens == 2 * BLOCK
    for ids in {"exif_id": uuid.UUID(int=1)}, {"multi_modal_uuids": {"image": 64 * "1"}}:
        assert [ask(render(**ids)).cached_tokens for _ in range(2)] == [2 * BLOCK, 2 * BLOCK]


def test_an_images_embedding_does_not_outlive_its_weights(start, tmp_path):
    def change(model):
        for name, weight in model.named_parameters():
            weight.data.mul_(-1 if "projector" in name else 1)

    model, text = write_image_model(tmp_path / "llava"), [IMAGE_TOKEN, *prompt(1, 2)]
    image = {"multi_modal_data": {"image": Image.new("RGB", (32, 32), "red")}}
    engine = start(model, skip_tokenizer_init=False, model_impl="transformers")
    old = engine.ask(text, **image)
    engine.llm.apply_model(change)
    new = engine.ask(text, **image)
    assert new.cached_tokens == 0 and not is_same(old, new)
