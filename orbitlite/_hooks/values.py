"""Goes once `_keras/` imports from `_callbacks.logs`."""

from orbitlite._callbacks.logs import as_logs, unnested

__all__ = ["as_logs", "unnested"]
