"""A connector for LMCache's `native_plugin` L2 adapter. `docs/serve/lmcache.md` has its config.

| Module | Job |
|---|---|
| `_connector` | Looks up, loads and saves LMCache's objects in the store |
| `_hooks` | Pins LMCache's memory during I/O |
| `_weights`, `_markers` | Learn of new engines and resets, and remember resets across a restart |
| `_adapter` | Extends LMCache's adapter around the connector, so that it reports on the store |
| `_inventory` | Follows which objects are on the drives, for LMCache's usage and listeners |
| `_monitor`, `_metrics` | Sample the store's health and statistics, and export them |

The connector works without LMCache, and imports the last four only inside it.
"""

from ._connector import TuttiConnector

__all__ = ["TuttiConnector"]
