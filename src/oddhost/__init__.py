"""Finds and explains incidents in server metrics, and learns from an operator's verdicts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oddhost.core.errors import InputError, InputWarning, OddhostError

if TYPE_CHECKING:
    from oddhost.core.incident import Incident
    from oddhost.engine.monitor import Monitor
    from oddhost.sources import read

__all__ = ["Incident", "InputError", "InputWarning", "Monitor", "OddhostError", "read"]

# Numba and Polars take a second to import, which `oddhost --help` should not pay.
_LAZY_MODULES = {"Incident": "oddhost.core.incident", "Monitor": "oddhost.engine.monitor", "read": "oddhost.sources"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'oddhost' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
