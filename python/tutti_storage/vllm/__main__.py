"""Removes the stores that TuttiTier left on the drives."""

import argparse
import os
import sys

from .._errors import Error
from .._native import parse_location
from . import _old_stores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tutti_storage.vllm", description=__doc__)
    parser.add_argument("command", choices=["remove-old-stores"])
    parser.add_argument("path", nargs="+", help="the connector's directories, or its YAML file")
    parser.add_argument("--name", default="vllm", help="the connector's `name` (vllm)")
    options = parser.parse_args()
    try:
        paths = parse_location("the path", options.path)
        for path in paths:
            if not os.path.exists(path):
                sys.exit(f"error: {path} does not exist; mount its drive")
        found = {}
        if runtime := _old_stores.start_runtime(paths, options.name, read_only=False):
            with runtime:
                found = _old_stores.find(runtime, options.name)
                for store in found:
                    _old_stores.remove(runtime, store)
                    print(f"removed {store}")
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
    if not found:
        print(f"there is no store {options.name}-dpN")


main()
