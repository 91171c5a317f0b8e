"""Stands in for kernels that a CPU lacks, under vLLM's real scheduler and on its real KV tensors.

A token's KV is a hash of the tokens up to it. Every step checks all the KV that it would read.
"""

import hashlib
import random

import torch
from vllm.v1.kv_cache_interface import MambaSpec, group_kernel_blocks
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput


def token_bytes(tokens, layer):
    """The byte that stands for each token's KV in `layer`."""
    digest = hashlib.blake2b(layer.encode(), digest_size=1)
    return torch.tensor(
        [digest.update(token.to_bytes(4)) or digest.digest()[0] for token in tokens]
    )


def next_token(tokens):
    return 10 + hash(tuple(tokens)) % 500


class Simulation:
    def __init__(self, engine, tensors):
        self.scheduler, self.random = engine.core.scheduler, random.Random(0)
        worker = engine.core.model_executor.driver_worker.worker
        self.connector, self.cache = (
            worker.model_runner.kv_connector,
            worker.model_runner.kv_cache_config,
        )
        # Indexed by block, head, token and byte.
        self.pages = {
            name: group_kernel_blocks(tensor, self.cache.num_blocks).view(torch.uint8)
            for name, tensor in tensors.items()
        }
        self.drafts = {}
        worker.execute_model = self.step
        worker.take_draft_token_ids = lambda: DraftTokenIds([*self.drafts], [*self.drafts.values()])

    def step(self, step):
        self.connector.pre_forward(step)
        self.drafts, sampled = {}, []
        for copy in step.kv_cache_block_copies or ():
            for pages in self.pages.values():
                pages[copy.dst_block_id] = pages[copy.src_block_id]
        for request_id, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            known, end = list(request.all_token_ids), request.num_computed_tokens
            drafts = step.scheduled_spec_decode_tokens.get(request_id, [])
            self.forward(request_id, (known + drafts)[:end], end - count)
            sampled.append(self.sample(request_id, known, drafts) if end >= len(known) else [])
        self.connector.finish_forward()
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled)
        output.kv_connector_output = self.connector.post_forward(step.finished_req_ids)
        return output

    def forward(self, request_id, tokens, start):
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        for group, manager in zip(self.cache.kv_cache_groups, managers, strict=True):
            table = [block.block_id for block in manager.req_to_blocks[request_id]]
            for layer, spec in group.kv_cache_specs.items():
                self.connector.kv_connector.wait_for_layer_load(layer)
                pages, size = self.pages[layer], manager.block_size
                right = token_bytes(tokens, layer)
                if isinstance(spec, MambaSpec):
                    assert (
                        not start or (pages[table[(start - 1) // size]] == right[start - 1]).all()
                    )
                    # The last state, and one for each boundary that vLLM has given a block.
                    for at in range(start // size, (len(tokens) - 1) // size + 1):
                        pages[table[at]] = right[: (at + 1) * size][-1]
                    continue
                read = torch.arange(manager.get_num_skipped_tokens(start), start)
                blocks = torch.tensor(table)
                found = pages.numpy()[blocks[read // size].numpy(), :, (read % size).numpy()]
                assert (found == right[read, None, None].byte().numpy()).all()
                new = torch.arange(start, len(tokens))
                pages[blocks[new // size], :, new % size] = right[new, None, None].to(torch.uint8)

    def sample(self, request_id, known, drafts):
        sampled = [next_token(known)]
        for draft in drafts:
            if draft != sampled[-1]:
                break
            sampled.append(next_token(known + sampled))
        guesses = self.drafts[request_id] = []
        for _ in range(self.scheduler.num_spec_tokens):
            guesses.append(self.random.choice([5, next_token(known + sampled + guesses)]))
        return sampled
