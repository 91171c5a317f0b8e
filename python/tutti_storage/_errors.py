"""An exception class for each status of the runtime."""

import builtins
from typing import ClassVar


class Error(Exception):
    """Any failure of Tutti's. Its message has the place, the cause and the remedy."""

    status: ClassVar[str] = "INTERNAL"


class InvalidArgumentError(Error, ValueError):
    """The input is wrong, and repeating the call cannot help."""

    status = "INVALID_ARGUMENT"


class OutOfRangeError(Error, ValueError):
    """A range ends past its object or memory, or a value is too large."""

    status = "OUT_OF_RANGE"


class NotFoundError(Error, FileNotFoundError):
    """There is no such object, scheme or GPU."""

    status = "NOT_FOUND"


class UnsupportedError(Error):
    """This backend, release or machine cannot do that."""

    status = "UNSUPPORTED"


class NotReadyError(Error):
    """Something is absent or closed, and may come back."""

    status = "NOT_READY"


class BusyError(Error):
    """It is in use; retry when that ends."""

    status = "BUSY"


class ResourceExhaustedError(Error):
    """Space, memory or descriptors ran out."""

    status = "RESOURCE_EXHAUSTED"


class TimeoutError(Error, builtins.TimeoutError):
    """The time allowed has passed. Nothing was cancelled."""

    status = "TIMEOUT"


class DeviceError(Error):
    """A drive, the kernel or a GPU failed."""

    status = "DEVICE_ERROR"


class DataLossError(Error):
    """Stored bytes are missing or damaged."""

    status = "DATA_LOSS"


class InternalError(Error):
    """A bug, such as a panic in a plugin."""

    status = "INTERNAL"


class AlreadyExistsError(Error, FileExistsError):
    """The name to be created is taken."""

    status = "ALREADY_EXISTS"


class PermissionDeniedError(Error, PermissionError):
    """This user may not do that, or the file, mount, store or runtime is read-only."""

    status = "PERMISSION_DENIED"


_BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}
for _kind in (Error, *_BY_STATUS.values()):
    _kind.__module__ = "tutti_storage"


class InPlaceError(InvalidArgumentError, RuntimeError):
    """Torch would refuse to write into this tensor too, with a `RuntimeError`."""


def from_status(status: str, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)
