"""A fast, checksummed KV-cache store on local drives. `docs/python.md` is the manual."""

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
    ResourceExhaustedError,
    TimeoutError,
    UnsupportedError,
)
from ._native import Batch, EventFd, PagedCache, Pending, Region, Runtime, Store, Target, Transfer, __version__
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
