"""Checks the location of a server's store."""

import os
from collections.abc import Sequence
from typing import TypeAlias

from ._errors import NotReadyError
from ._native import parse_location

Location: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def existing_paths(location: Location) -> list[str]:
    """Requires each path to exist: a server started before its mount would fill the root disk."""
    paths = parse_location("the location", location)
    for path in paths:
        try:
            os.stat(path)
        except FileNotFoundError:
            raise NotReadyError(
                f"{path!r} does not exist; mount its drive, or make that directory"
            ) from None
        except OSError:
            pass  # Opening the store reports any other error, such as a missing permission.
    return paths
