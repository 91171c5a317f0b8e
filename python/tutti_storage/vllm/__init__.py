"""A KV connector that serves vLLM from the drives. `docs/vllm.md` has its config."""

from ._connector import TuttiConnector

__all__ = ["TuttiConnector"]


def __getattr__(name: str) -> object:
    if name == "TuttiTier":
        raise ImportError(
            "TuttiTier is gone, as it could serve KV of other weights; use TuttiConnector, as "
            "CHANGELOG.md shows"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
