"""A KV connector that serves vLLM from the drives. `docs/reference/vllm.md` has its config.

Begin with `_connector`, which passes each of vLLM's calls to one of two sides:

- In the engine core's process, `_scheduler` plans each step's loads and saves. It finds hits with
  `_prefix`, `_groups` and `_index`, sizes loads with `_costs`, queues saves in `_saves`, and reports
  through `_events` and `_metrics`. `_engine` and `_identity` guard against KV of other weights, and
  `_remote` decides which requests wait for a bucket.
- In each worker's process, `_worker` moves the KV, with `_layout` and `_layerwise`. `_weights` and
  `_fingerprint` digest the model that the worker holds.

The two sides exchange `_messages` at every step. No KV passes through Python.
"""

from ._connector import TuttiConnector

__all__ = ["TuttiConnector"]


def __getattr__(name: str) -> object:
    if name == "TuttiTier":
        raise ImportError(
            "TuttiTier is gone, as it could serve KV of other weights; use TuttiConnector, as "
            "CHANGELOG.md shows"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
