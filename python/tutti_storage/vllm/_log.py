"""The connector's logger, whose name puts it under vLLM's own handlers."""

import logging

from vllm.logger import init_logger

logger = init_logger("vllm.tutti_storage")


def forward_store_records() -> None:
    """Has the store's warnings appear in vLLM's format, unless the user has routed them."""
    store = logging.getLogger("tutti_storage")
    if not store.hasHandlers():
        for handler in logging.getLogger("vllm").handlers:
            store.addHandler(handler)
