"""Where a server's store may be."""

import os
from collections.abc import Sequence
from typing import TypeAlias

from ._errors import NotReadyError
from ._native import parse_location

Location: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def existing(location: Location) -> list[str]:
    """Refuses to make a directory: a server that starts before its drive would fill the root disk."""
    paths = parse_location("the location", location)
    for path in paths:
        try:
            os.stat(path)
        except FileNotFoundError:
            raise NotReadyError(
                f"{path!r} does not exist; mount its drive, or make that directory"
            ) from None
        except OSError:
            pass  # Opening it names this fault, such as a missing permission.
    return paths
