"""A fast, checksummed KV-cache store on local drives. `docs/reference/python.md` is the manual.

Begin with `Store`. `Runtime` is the layer below it, with objects and byte ranges. The modules
`vllm` and `lmcache` are the connectors for those servers.
"""

from ._errors import (
    AlreadyExistsError,
    BusyError,
    DataLossError,
    DeviceError,
    Error,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    NotReadyError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    TimeoutError,
    UnsupportedError,
)
from ._native import (
    Batch,
    EventFd,
    PagedCache,
    Pending,
    Region,
    Runtime,
    Store,
    Target,
    Transfer,
    __version__,
)
from ._safetensors import load_safetensors

__all__ = [
    "AlreadyExistsError",
    "Batch",
    "BusyError",
    "DataLossError",
    "DeviceError",
    "Error",
    "EventFd",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "NotReadyError",
    "OutOfRangeError",
    "PagedCache",
    "Pending",
    "PermissionDeniedError",
    "Region",
    "ResourceExhaustedError",
    "Runtime",
    "Store",
    "Target",
    "TimeoutError",
    "Transfer",
    "UnsupportedError",
    "__version__",
    "load_safetensors",
]
