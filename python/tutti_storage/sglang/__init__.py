"""A storage backend for SGLang's HiCache. `docs/serve/sglang.md` has its config.

It runs in each rank's scheduler process. `_backend` answers SGLang's calls, `_pools` finds a page's
bytes, and `_lookup` finds the stored prefix. `_identity` and `_updates` make the keys name the KV.
"""

import sglang

from .._errors import UnsupportedError

# `_updates` wraps methods of SGLang's scheduler, and another version may change weights elsewhere.
if not sglang.__version__.startswith("1.0."):
    raise UnsupportedError(
        f"TuttiHiCache is for SGLang 1.0, and this is {sglang.__version__}; install that one"
    )

from ._backend import TuttiHiCache

__all__ = ["TuttiHiCache"]
