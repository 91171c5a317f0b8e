"""vLLM loads this in each of its processes. It changes nothing in a server that does not name Tutti.

vLLM's connector interface shows neither the model nor its updates. Every call that can change the
weights goes through the engine core, so this hands the core to the connector as it starts.
"""

import functools
from typing import Any

VLLM_VERSION = "0.35"

# Why the connector cannot run, or `None` once `register` has succeeded.
refusal: str | None = (
    "vLLM has not loaded the plugin `tutti`; install tutti-storage with pip, and if VLLM_PLUGINS "
    "is set, add `tutti` to it"
)


def register() -> None:
    global refusal
    import vllm

    if refusal is None:
        return
    if not vllm.__version__.startswith(f"{VLLM_VERSION}."):
        refusal = f"it is for vLLM {VLLM_VERSION}, and this is {vllm.__version__}; install that one"
        return
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.engine.core import EngineCore

    from . import _vllm_media
    from ._vllm_loader import TuttiModelLoader

    _vllm_media.wrap_front_end()
    register_model_loader("tutti")(TuttiModelLoader)
    # MultiConnector finds its children's metrics by their registered names.
    KVConnectorFactory.register_connector("TuttiConnector", "tutti_storage.vllm", "TuttiConnector")
    # `EngineCore.__init__` is already running when it loads plugins, so it is too late to wrap.
    # This is the first method that it calls once it has a scheduler.
    handshake = EngineCore._set_kv_connector_handshake_metadata

    @functools.wraps(handshake)
    def attach_and_handshake(core: Any) -> None:
        if core.scheduler.get_kv_connector() is not None:
            from .vllm._engine import attach

            attach(core)
        handshake(core)

    EngineCore._set_kv_connector_handshake_metadata = attach_and_handshake
    refusal = None
