"""Stores the KV cache of a long prefix, and goes on generating from it in a new process."""

import argparse
import hashlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import tutti_storage as tutti
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig

BLOCK_TOKENS = 256
NEW_TOKENS = 16
RULE = "Rule {0}: the keeper of lighthouse {0} lights the lamp at dusk.\n"
QUESTION = "Rule 2: the keeper of lighthouse 2"

# The seconds to the first token, each step's logits as bytes, and the text.
Answer = tuple[float, bytes, str]


class Session:
    """A model, a prompt and a store."""

    def __init__(self, options: argparse.Namespace) -> None:
        torch.set_grad_enabled(False)
        # cuDNN's attention gives different logits each time, even from one cache.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = torch.device(options.device)
        self.tokenizer: Any = None
        if options.random_layers:
            name = f"random-{options.random_layers}"
            self.model = random_model(options.random_layers, self.device)
            tokens = [number * 7919 % 32000 for number in range(options.tokens + 12)]
        else:
            name = options.model
            self.model = AutoModelForCausalLM.from_pretrained(name).to(self.device)
            self.tokenizer = AutoTokenizer.from_pretrained(name)
            rules = "".join(RULE.format(n) for n in range(options.tokens // 8))
            tokens = self.tokenizer.encode(rules, verbose=False)[: options.tokens]
            tokens += self.tokenizer.encode("\n" + QUESTION, add_special_tokens=False)
        prompt = torch.tensor([tokens], device=self.device)
        self.prefix, self.question = prompt[:, : options.tokens], prompt[:, options.tokens :]
        self.keys = block_keys(tokens[: options.tokens])
        # Everything that decides a block's bytes belongs in the namespace.
        namespace = f"{name}/{self.model.dtype}/{self.device.type}/{BLOCK_TOKENS}"
        self.store = tutti.Store(options.directory, options.capacity, namespace=namespace)

    def forward(self, tokens: torch.Tensor, cache: DynamicCache) -> torch.Tensor:
        return self.model(tokens, past_key_values=cache, logits_to_keep=1).logits[:, -1]

    def seconds_to_first_token(self, work: Callable[[], torch.Tensor]) -> float:
        """Times the second of two runs, since a real server is warm."""
        work().argmax().item()
        start = time.perf_counter()
        work().argmax().item()
        return time.perf_counter() - start

    def generate(self, cache: DynamicCache) -> tuple[bytes, str]:
        logits = [self.forward(self.question, cache)]
        while len(logits) < NEW_TOKENS:
            logits.append(self.forward(logits[-1].argmax(-1, keepdim=True), cache))
        steps = torch.cat(logits).float().cpu()
        text = self.tokenizer.decode(steps.argmax(-1)) if self.tokenizer else ""
        return steps.numpy().tobytes(), text

    def save(self, cache: DynamicCache) -> None:
        """Stores each block of tokens under one key, with a part for each layer."""
        layers = [to_blocks(layer.keys, layer.values) for layer in cache.layers]
        if not all(self.store.put(self.keys, zip(*layers, strict=True))):
            sys.exit("the cache could not be stored")

    def restore(self, shapes: list[torch.Size]) -> DynamicCache:
        cache, loads = DynamicCache(), []
        for number, shape in enumerate(shapes):
            blocks = torch.empty(len(self.keys), *shape, dtype=self.model.dtype, device=self.device)
            load = self.store.submit_get(self.keys, blocks, parts=number)
            loads.append((blocks, load))
        for number, (blocks, load) in enumerate(loads):
            if not all(load.wait()):
                sys.exit("a block missed, which a server would recompute; raise --capacity")
            cache.update(*from_blocks(blocks), number)
        return cache


def random_model(layers: int, device: torch.device) -> Any:
    """Layers of the shape of Llama 3 70B's, of 0.86 billion weights each."""
    config = LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=1 << 17,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def block_keys(tokens: list[int]) -> list[bytes]:
    """A block's cache depends on every token up to its end, so its key is a hash of them all."""
    hasher, keys = hashlib.sha256(), []
    for start in range(0, len(tokens), BLOCK_TOKENS):
        hasher.update(repr(tokens[start : start + BLOCK_TOKENS]).encode())
        keys.append(hasher.digest())
    return keys


def to_blocks(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """From two of (1, heads, tokens, width) to (blocks, 2, heads, BLOCK_TOKENS, width)."""
    return torch.cat([keys, values]).unflatten(2, (-1, BLOCK_TOKENS)).movedim(2, 0).contiguous()


def from_blocks(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(blocks.movedim(0, 2).flatten(2, 3).chunk(2))


def compute(options: argparse.Namespace) -> Answer:
    session = Session(options)
    prompt = torch.cat([session.prefix, session.question], dim=1)
    seconds = session.seconds_to_first_token(lambda: session.forward(prompt, DynamicCache()))
    cache = DynamicCache()
    session.forward(session.prefix, cache)
    with session.store:
        session.save(cache)
        stored = session.store.statistics()["written_bytes"]
    weights = session.model.num_parameters()
    print(f"{options.tokens} tokens, {weights / 1e9:.2f}B weights, {stored >> 20} MiB of cache")
    return seconds, *session.generate(cache)


def resume(options: argparse.Namespace) -> Answer:
    session, probe = Session(options), DynamicCache()
    session.forward(session.prefix[:, :BLOCK_TOKENS], probe)
    shapes = [to_blocks(layer.keys, layer.values).shape[1:] for layer in probe.layers]
    with session.store:
        seconds = session.seconds_to_first_token(
            lambda: session.forward(session.question, session.restore(shapes))
        )
        return seconds, *session.generate(session.restore(shapes))


def in_new_process(work: Callable[[argparse.Namespace], Answer], options: Any) -> Answer:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    option("--random-layers", type=int, default=0, help="use a large random model of this depth")
    option("--device", default="cpu")
    option("--tokens", type=int, default=2048, help=f"of the prefix: a multiple of {BLOCK_TOKENS}")
    option("--directory", default=".", help="where the store is made, and then removed")
    option("--capacity", default="32GiB")
    options = parser.parse_args()
    if options.tokens <= 0 or options.tokens % BLOCK_TOKENS:
        parser.error(f"--tokens must be a multiple of {BLOCK_TOKENS}")
    with tempfile.TemporaryDirectory(prefix="tutti-prefix-", dir=options.directory) as directory:
        options.directory = directory
        computing, kept, _ = in_new_process(compute, options)
        restoring, restored, text = in_new_process(resume, options)
    if text:
        print(f"{QUESTION}{text}")
    print(f"first token: {computing:.3f} s recomputed, {restoring:.3f} s restored", end=" ")
    print(f"({computing / restoring:.1f} x)")
    if kept != restored:
        sys.exit("the logits differ from those of the cache kept in memory")
    print(f"the logits of {NEW_TOKENS} tokens are identical to those of the cache kept in memory")


if __name__ == "__main__":
    main()
