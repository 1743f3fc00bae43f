"""Read server metrics from Prometheus, and from CSV, JSON Lines, Parquet and sysstat files or standard input."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oddhost.sources.reading import Recording, open_recording, read, stream

__all__ = ["Recording", "open_recording", "read", "stream"]


# The exports are lazy because the agent imports a few modules of this package and must not load Polars.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("oddhost.sources.reading"), name)
