"""vLLM loads this in each of its processes. It changes nothing in a server without the connector.

No connector hook sees the model or its updates. Every call that can change them goes from the engine
core through its executor, so the connector is handed that core, once, as it starts.
"""

import functools
from typing import Any

VLLM_VERSION = "0.35"

# Why the connector cannot run, if it cannot.
fault: str | None = (
    "vLLM has not loaded the plugin `tutti`; install tutti-storage with pip, and if VLLM_PLUGINS "
    "is set, add `tutti` to it"
)


def register() -> None:
    global fault
    import vllm

    if fault is None:
        return
    if not vllm.__version__.startswith(f"{VLLM_VERSION}."):
        fault = f"it is for vLLM {VLLM_VERSION}, and this is {vllm.__version__}; install that one"
        return
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.engine.core import EngineCore

    # MultiConnector finds its children's metrics by their registered names.
    KVConnectorFactory.register_connector("TuttiConnector", "tutti_storage.vllm", "TuttiConnector")
    # The core is already being built when it loads plugins. This is its first step with a scheduler.
    handshake = EngineCore._set_kv_connector_handshake_metadata

    @functools.wraps(handshake)
    def attach_and_handshake(core: Any) -> None:
        if core.scheduler.get_kv_connector() is not None:
            from .vllm._engine import attach

            attach(core)
        handshake(core)

    EngineCore._set_kv_connector_handshake_metadata = attach_and_handshake
    fault = None
