"""Convert naive local times to UTC.

When daylight saving time ends, the local times of one hour are ambiguous, and only the row order can resolve them.
"""

from datetime import timedelta
from typing import Literal

import numpy as np
import polars as pl

from oddhost.core.arrays import BoolArray, Int64Array
from oddhost.core.records import TIME_DTYPE
from oddhost.core.time import UnknownTimezoneError
from oddhost.sources.errors import CellError, reject_first_cell


def convert_to_utc(naive_times: pl.Series, timezone: str | None) -> pl.Series:
    """Convert naive datetimes in file order to UTC, resolving ambiguous times by that order. Raises CellError."""
    naive_times = naive_times.dt.cast_time_unit("us")
    times = convert_unambiguous_to_utc(naive_times, timezone)
    is_ambiguous = times.is_null() & naive_times.is_not_null()
    if not is_ambiguous.any():
        return times
    resolver = AmbiguousTimeResolver()
    resolver.observe(naive_times)
    # A file may cover the day once per section, and may have several rows per time.
    run_ids = pl.DataFrame({"run_id": (~is_ambiguous).cum_sum()}).filter(is_ambiguous)
    rows_per_time = naive_times.filter(~is_ambiguous).rle().struct.field("len").mode().min()
    resolved = resolver.resolve(naive_times.filter(is_ambiguous), run_ids, timezone, int(str(rows_per_time or 1)))
    return times.scatter(is_ambiguous.arg_true(), resolved)


def convert_unambiguous_to_utc(naive_times: pl.Series, timezone: str | None) -> pl.Series:
    """Convert naive datetimes to UTC, with null for each ambiguous time. Raises CellError for a nonexistent time."""
    if timezone in (None, "UTC"):
        return naive_times.cast(TIME_DTYPE)
    times = _convert_from_timezone(naive_times, timezone, "null")
    if times.null_count() > naive_times.null_count():
        is_nonexistent = _convert_from_timezone(naive_times, timezone, "earliest").is_null() & naive_times.is_not_null()
        cause = f"never occurred in {timezone}, because the clocks were set forward; check --timezone"
        reject_first_cell(is_nonexistent, naive_times, cause)
    return times


def _convert_from_timezone(
    naive_times: pl.Series, timezone: str | None, ambiguous: Literal["null", "earliest", "latest"]
) -> pl.Series:
    try:
        local_times = naive_times.dt.replace_time_zone(timezone, ambiguous=ambiguous, non_existent="null")
    except pl.exceptions.PolarsError:  # Polars has its own time zone database, which lacks a few of zoneinfo's names
        raise UnknownTimezoneError(str(timezone)) from None
    return local_times.dt.convert_time_zone("UTC")


class AmbiguousTimeResolver:
    """Resolves ambiguous local times from the sort direction and the range of all times in a file."""

    def __init__(self) -> None:
        self._net_direction = 0  # increasing minus decreasing steps
        self._range_us: list[int] = []  # minimum and maximum, or empty

    def observe(self, naive_times: pl.Series) -> None:
        """Account for the next times of the file, ambiguous or not."""
        times_us = naive_times.drop_nulls().to_physical().to_numpy()
        if len(times_us):
            self._net_direction += int(np.sign(np.diff(times_us)).sum())
            extremes = [*self._range_us, times_us.min(), times_us.max()]
            self._range_us = [min(extremes), max(extremes)]

    def resolve(
        self, naive_times: pl.Series, series_keys: pl.DataFrame, timezone: str | None, rows_per_time: int = 1
    ) -> pl.Series:
        """Convert times that are all ambiguous to UTC. Rows with equal `series_keys` were written by one clock."""
        times_us = naive_times.to_physical().to_numpy()
        # Some zones repeat the hour around midnight, so a night is identified by the date 12 hours later.
        keys = series_keys.with_columns(night=(naive_times + timedelta(hours=12)).dt.date())
        is_second_occurrence = np.zeros(len(naive_times), dtype=bool)
        for group in keys.with_row_index("row").group_by(keys.columns, maintain_order=True).agg("row")["row"]:
            rows = group.to_numpy()[:: -1 if self._net_direction < 0 else 1]
            steps = np.diff(times_us[rows])
            if (steps < 0).sum() > max(2, len(steps) / 4):
                cause = f"occurred twice in {timezone}, and the rows are too unordered to resolve the ambiguity"
                raise CellError(int(rows[0]), f"{naive_times[int(rows[0])]} {cause}")
            is_second_occurrence[rows] = self._mask_second_occurrence(times_us[rows], rows_per_time)
        latest = _convert_from_timezone(naive_times, timezone, "latest")
        earliest = _convert_from_timezone(naive_times, timezone, "earliest")
        return latest.zip_with(pl.Series(is_second_occurrence), earliest)

    def _mask_second_occurrence(self, times_us: Int64Array, rows_per_time: int) -> BoolArray:
        indices, steps = np.arange(len(times_us)), np.diff(times_us)
        if (steps < 0).any():
            return indices > steps.argmin()
        if (np.unique_counts(times_us).counts == 2 * rows_per_time).all():  # hourly, or sorted by local time
            return indices % (2 * rows_per_time) >= rows_per_time
        # Only one occurrence is present. It is the second if the file starts within it and continues after it.
        is_second = self._range_us[0] >= times_us[0] and self._range_us[1] > times_us[-1]
        return np.full(len(times_us), is_second)
