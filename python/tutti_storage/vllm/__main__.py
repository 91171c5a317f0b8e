"""Removes the stores that TuttiTier left on the drives."""

import argparse
import sys

from .._errors import Error
from .._location import existing_paths
from .._native import Runtime
from . import _old_stores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tutti_storage.vllm", description=__doc__)
    parser.add_argument("command", choices=["remove-old-stores"])
    parser.add_argument("path", nargs="+", help="the connector's directories, or its YAML file")
    parser.add_argument("--name", default="vllm", help="the connector's `name` (vllm)")
    options = parser.parse_args()
    try:
        with Runtime(existing_paths(options.path)) as runtime:
            found = _old_stores.find(runtime, options.name)
            for store in found:
                _old_stores.remove(runtime, store)
                print(f"removed {store}")
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
    if not found:
        print(f"there is no store {options.name}-dpN")


main()
