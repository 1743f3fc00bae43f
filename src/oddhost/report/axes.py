"""Linear scales and round tick marks. Positions are percentages, so that a chart fits any screen."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple, TypeVar

from oddhost.core.arrays import Float64Array
from oddhost.core.time import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MINUTE
from oddhost.knowledge import MetricMetadata, format_value
from oddhost.knowledge.units import BYTES_PER_UNIT, SECONDS_PER_UNIT

_ScalarOrArray = TypeVar("_ScalarOrArray", float, Float64Array)

_UNIT_SIZES = BYTES_PER_UNIT | SECONDS_PER_UNIT
_TIME_STEPS_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(SECONDS_PER_MINUTE * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(SECONDS_PER_HOUR * hours for hours in (1, 2, 3, 6, 12)),
    *(SECONDS_PER_DAY * days for days in (1, 2, 4, 7, 14, 28)),
)
_LABEL_MARGIN_PERCENT = 6
"""The part of a time axis, at either end, in which a centred label would overflow the chart."""
_MAX_VALUE_INTERVALS = 4.9
"""Just under five intervals, so that a value axis has at most five ticks."""


class Tick(NamedTuple):
    """A labelled position on an axis, in percent."""

    position: float
    label: str


class Extent(NamedTuple):
    """A range on a horizontal axis, in percent."""

    left: float
    width: float


@dataclass(frozen=True)
class LinearScale:
    """A mapping of the values from `low` to `high` onto 0 to 100 percent."""

    low: float
    high: float

    def to_percent(self, value: _ScalarOrArray) -> _ScalarOrArray:
        """Return the position of `value`, without clipping."""
        return (value - self.low) * (100 / ((self.high - self.low) or 1))

    def get_extent(self, start: float, end: float) -> Extent:
        """Return the position of the range from `start` to `end`, clipped to the scale."""
        left, right = (min(max(self.to_percent(value), 0), 100) for value in (start, end))
        return Extent(round(left, 2), round(right - left, 2))


def compute_time_ticks(scale: LinearScale, zone: tzinfo, max_count: int) -> list[Tick]:
    """Return up to `max_count` ticks at round local times in `zone`, for a scale in seconds since the Unix epoch."""
    min_step = (scale.high - scale.low) / max_count
    whole_days_step = math.ceil(min_step / SECONDS_PER_DAY) * SECONDS_PER_DAY
    step = next((step for step in _TIME_STEPS_SECONDS if step >= min_step), whole_days_step)
    local_low, local_high = (
        datetime.fromtimestamp(bound, zone).replace(tzinfo=UTC).timestamp() for bound in (scale.low, scale.high)
    )
    # Keyed by position, because a local time that daylight saving skips coincides with a later one.
    ticks = {}
    for multiple in range(math.ceil(local_low / step), math.floor(local_high / step) + 1):
        timestamp = datetime.fromtimestamp(multiple * step, UTC).replace(tzinfo=zone).timestamp()
        position = round(scale.to_percent(timestamp), 2)
        if _LABEL_MARGIN_PERCENT <= position <= 100 - _LABEL_MARGIN_PERCENT:
            ticks[position] = Tick(position, _format_time_label(datetime.fromtimestamp(timestamp, zone), step))
    return list(ticks.values())


def _format_time_label(time: datetime, step_seconds: int) -> str:
    if step_seconds > _TIME_STEPS_SECONDS[-1]:
        return f"{time:%b %Y}"
    if step_seconds < SECONDS_PER_MINUTE:
        return f"{time:%H:%M:%S}"
    return f"{time:%H:%M}" if time.hour or time.minute else f"{time.day} {time:%b}"


def compute_value_ticks(scale: LinearScale, metadata: MetricMetadata, rate: bool) -> list[Tick]:
    """Return two to five ticks that are round in the display unit of the largest value, such as GB for many KB.

    `rate` says that the values are a counter's increase per second.
    """
    largest_text = format_value(max(abs(scale.low), abs(scale.high)), metadata, rate=rate)
    suffix = re.sub(r"^[\d.,]+(e[+-]\d+)?", "", largest_text)
    metric_unit, display_unit = (unit.strip().removesuffix("/s") for unit in (metadata.unit, suffix))
    factor = _UNIT_SIZES.get(metric_unit, 1) / _UNIT_SIZES.get(display_unit, 1)
    scale = LinearScale(scale.low * factor, scale.high * factor)
    min_step = (scale.high - scale.low) / _MAX_VALUE_INTERVALS
    decade = 10.0 ** math.floor(math.log10(min_step))
    step = next(decade * mantissa for mantissa in (1, 2, 2.5, 5, 10) if decade * mantissa >= min_step)
    values = (multiple * step for multiple in range(math.ceil(scale.low / step), math.floor(scale.high / step) + 1))
    return [Tick(round(scale.to_percent(value), 2), f"{value:,.14g}{suffix}" if value else "0") for value in values]
