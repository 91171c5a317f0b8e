"""What `vllm_serve.py` asks of each server. Each workload gives its figures by name."""

import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from vllm_server import Server

BLOCK_TOKENS, VOCABULARY = 16, 128256
STREAMS, CLIENTS, CONVERSATIONS, TURNS = 32, 8, 40, 4
LOAD_PERIOD_SECONDS = 0.5


@dataclass
class Workloads:
    server: Server
    # The length of the long prefix. Every other length is a share of it.
    tokens: int
    rounds: int
    # How long the side takes to save the long prefix.
    save_seconds: float
    # Whether a reset must empty the connector's CPU tier too, for a hit to come from the drives.
    resets_connector: bool

    def __post_init__(self) -> None:
        self.random = random.Random(0)
        self.prefix = self.text(self.tokens)

    def text(self, tokens: int) -> list[int]:
        return self.random.choices(range(VOCABULARY), k=tokens)

    def wait_for_saves(self, share: float = 1) -> None:
        """Keeps the engine stepping, as vLLM's tiers finish their saves only then."""
        end = time.monotonic() + share * self.save_seconds
        while time.monotonic() < end:
            self.server.complete([1])
            time.sleep(0.01)

    def miss(self) -> dict[str, float]:
        """The last prompt is the long prefix, which the other workloads then find."""
        self.server.complete(self.text(self.tokens // 4 + 1), 2)
        seconds = []
        for prefix in [*(self.text(self.tokens) for _ in range(self.rounds // 2)), self.prefix]:
            self.wait_for_saves()
            seconds.append(self.server.complete([*prefix, 1]).first_token_seconds)
        self.wait_for_saves()
        return {"miss s": statistics.median(seconds)}

    def remote_hit(self) -> dict[str, float]:
        """The long prompts that another server's `miss` has computed, after one that it has not."""
        self.server.complete(self.text(self.tokens // 4 + 1), 2, cache_salt="new")
        prefixes = [*(self.text(self.tokens) for _ in range(self.rounds // 2)), self.prefix]
        answers = []
        for prefix in prefixes:
            self.wait_for_saves(0.5)
            answers.append(self.server.complete([*prefix, 1]))
        return {
            "remote hit s": statistics.median(one.first_token_seconds for one in answers),
            "loaded share": statistics.median(one.cached_tokens for one in answers) / self.tokens,
        }

    def hit(self) -> dict[str, float]:
        """Also checks that a full hit gives the same tokens as a hit in the GPU's cache."""
        prompt, answers = [*self.prefix, 1], []
        in_gpu = [self.server.complete(prompt, 8) for _ in range(self.rounds)]
        for _ in range(self.rounds if self.save_seconds else 0):
            self.server.reset(self.resets_connector)
            answers.append(self.server.complete(prompt, 8))
            self.wait_for_saves(0.05)
        for answer in answers:
            is_same = (answer.tokens, answer.logprobs) == (in_gpu[0].tokens, in_gpu[0].logprobs)
            if answer.cached_tokens == self.tokens and not is_same:
                sys.exit(f"a hit gave {answer}, and the GPU's cache {in_gpu[0]}")
        figures = {"GPU hit s": statistics.median(one.first_token_seconds for one in in_gpu)}
        if answers:
            figures["hit s"] = statistics.median(one.first_token_seconds for one in answers)
            loaded_tokens = statistics.median(one.cached_tokens for one in answers)
            figures["loaded share"] = loaded_tokens / self.tokens
        return figures

    def partial_hit(self) -> dict[str, float]:
        """Seven eighths of the prompt are cached."""
        new = self.tokens // 8

        def first_token(is_reset: bool) -> float:
            if is_reset:
                self.server.reset(self.resets_connector)
            answer = self.server.complete(self.prefix[:-new] + self.text(new))
            self.wait_for_saves(1 / 8)
            return answer.first_token_seconds

        def median(is_reset: bool) -> float:
            return statistics.median(first_token(is_reset) for _ in range(self.rounds))

        figures = {"partial GPU hit s": median(is_reset=False)}
        if self.save_seconds:
            figures["partial hit s"] = median(is_reset=True)
        return figures

    def decode(self) -> dict[str, float]:
        """Many streams, alone and beside requests for cached prefixes. Their own blocks are saved.

        Four prefixes in turn outgrow the GPU's cache, so each is loaded. With no connector there is
        one, which hits in the GPU, and shows what vLLM's handling of such requests costs.
        """
        prefixes = [self.text(self.tokens // 2 + 1) for _ in range(4 if self.save_seconds else 1)]
        for prefix in prefixes:
            self.server.complete(prefix)
        self.wait_for_saves()
        length, rates = self.tokens // 64, dict[str, list[float]]()
        for name, beside in [("warm-up", []), *2 * [("decode", []), ("decode beside", prefixes)]]:
            prompts, ended = [self.text(BLOCK_TOKENS) for _ in range(STREAMS)], threading.Event()
            body = {"prompt": prompts, "max_tokens": length, "ignore_eos": True, "temperature": 0}
            with ThreadPoolExecutor(1) as pool:
                loads = pool.submit(self._request_in_rotation, beside, ended)
                start = time.perf_counter()
                try:
                    self.server.post("/v1/completions", body)
                finally:
                    ended.set()
                rates.setdefault(name, []).append(STREAMS * length / (time.perf_counter() - start))
                loads.result()
        return {f"{name} tokens/s": statistics.mean(rates[name]) for name in list(rates)[1:]}

    def _request_in_rotation(self, prompts: list[list[int]], ended: threading.Event) -> None:
        spent = 0.0
        while prompts and not ended.wait(LOAD_PERIOD_SECONDS - spent):
            prompts.append(prompts.pop(0))
            spent = self.server.complete(prompts[-1]).first_token_seconds

    def conversations(self) -> dict[str, float]:
        """Each starts with a document of its own, which is not timed, and grows with every turn."""
        self.random.seed(1)
        histories = [self.text(self.tokens // 8) for _ in range(CONVERSATIONS)]
        order = [n for _ in range(TURNS) for n in self.random.sample(histories, len(histories))]
        questions = [self.text(self.tokens // 256) for _ in order]
        locks = {id(history): threading.Lock() for history in histories}

        def turn(history: list[int], question: list[int]) -> float:
            with locks[id(history)]:
                history += question
                answer = self.server.complete(history, BLOCK_TOKENS)
                history += answer.tokens
            return answer.first_token_seconds

        for history in histories:
            self.server.complete(history)
        self.wait_for_saves(2)
        with ThreadPoolExecutor(CLIENTS) as pool:
            start = time.perf_counter()
            waits = list(pool.map(turn, order, questions))
            seconds = time.perf_counter() - start
        p99 = statistics.quantiles(waits, n=100, method="inclusive")[-1]
        return {"requests/s": len(waits) / seconds, "p99 first token s": p99}
