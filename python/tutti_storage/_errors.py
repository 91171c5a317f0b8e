"""An exception class for each status of the runtime."""

import builtins
from typing import Any, ClassVar

_BY_STATUS: dict[str, type["Error"]] = {}


class Error(Exception):
    """The base of Tutti's exceptions. A message gives the place, the cause and the remedy."""

    __module__ = "tutti_storage"
    status: ClassVar[str] = "INTERNAL"

    def __init_subclass__(cls, status: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if status:
            cls.status, cls.__module__ = status, Error.__module__
            _BY_STATUS[status] = cls


class InvalidArgumentError(Error, ValueError, status="INVALID_ARGUMENT"):
    """The input is wrong, and repeating the call cannot help."""


class OutOfRangeError(Error, ValueError, status="OUT_OF_RANGE"):
    """A range ends past its object or memory, or a value is too large."""


class NotFoundError(Error, FileNotFoundError, status="NOT_FOUND"):
    """There is no such object, scheme or GPU."""


class UnsupportedError(Error, status="UNSUPPORTED"):
    """This backend, release or machine cannot do that."""


class NotReadyError(Error, status="NOT_READY"):
    """Something is absent or closed, and may come back."""


class BusyError(Error, status="BUSY"):
    """A resource is in use or a queue is full. Retry later."""


class ResourceExhaustedError(Error, status="RESOURCE_EXHAUSTED"):
    """Space, memory or descriptors ran out."""


class TimeoutError(Error, builtins.TimeoutError, status="TIMEOUT"):
    """The time allowed has passed. Nothing was cancelled."""


class DeviceError(Error, status="DEVICE_ERROR"):
    """A drive, the kernel or a GPU failed."""


class DataLossError(Error, status="DATA_LOSS"):
    """Stored bytes are missing or damaged."""


class InternalError(Error, status="INTERNAL"):
    """A bug, such as a panic in a plugin."""


class AlreadyExistsError(Error, FileExistsError, status="ALREADY_EXISTS"):
    """The name to be created is taken."""


class PermissionDeniedError(Error, PermissionError, status="PERMISSION_DENIED"):
    """This user may not do that, or the file, mount, store or runtime is read-only."""


class InPlaceError(InvalidArgumentError, RuntimeError):
    """A read into a tensor that torch would refuse to write in place, with a `RuntimeError`."""


def from_status(status: str, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)
