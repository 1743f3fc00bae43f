"""Unit conversion factors, and formatting of values with their units."""

import math
from collections.abc import Mapping

from oddhost.knowledge.metadata import MetricMetadata

BYTES_PER_UNIT = {"B": 1, "sectors": 512, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}
SECONDS_PER_UNIT = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}

_BYTES_PER_DISPLAY_UNIT = {unit: size for unit, size in BYTES_PER_UNIT.items() if unit != "sectors"}


def format_value(value: float, metadata: MetricMetadata, rate: bool = False) -> str:
    """Format `value` with its unit, as in "3.9 GB", "97%" or "1,200/s".

    If `rate` is true, `value` is a counter's change per second.
    """
    if not math.isfinite(value):
        return "no value"
    unit = metadata.unit.removesuffix("/s")
    rate_suffix = "/s" if rate or unit != metadata.unit else ""
    if value and unit in BYTES_PER_UNIT:
        value, unit = _convert_to_largest_unit(value * BYTES_PER_UNIT[unit], _BYTES_PER_DISPLAY_UNIT)
    elif value and unit in SECONDS_PER_UNIT:
        value, unit = _convert_to_largest_unit(value * SECONDS_PER_UNIT[unit], SECONDS_PER_UNIT)
    elif unit == "sectors":
        unit = "KB"
    separator = "" if unit in ("", "%") else " "
    return f"{_format_number(value)}{separator}{unit}{rate_suffix}"


def _convert_to_largest_unit(amount: float, unit_sizes: Mapping[str, float]) -> tuple[float, str]:
    units = list(unit_sizes)
    unit = next((unit for unit in reversed(units) if abs(amount) >= unit_sizes[unit]), units[0])
    return amount / unit_sizes[unit], unit


def _format_number(value: float) -> str:
    """Format `value` as an integer if its magnitude is at least 10, and otherwise with two significant digits."""
    return f"{value:,.0f}" if 10 <= abs(value) < 1e15 else f"{value + 0.0:.2g}"
