"""Combine the sections of any sysstat format into records, with the same names, column order and values."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl

from oddhost.core.errors import InputError
from oddhost.core.records import KEY_COLUMNS, TIME_DTYPE
from oddhost.knowledge import get_sysstat_columns
from oddhost.sources.errors import (
    CellError,
    NotARecordingError,
    check_column_count,
    check_name_length,
    get_max_length,
    quote_value,
)
from oddhost.sources.merging import ChunkMerger, ConflictTracker, RecordChunk
from oddhost.sources.sysstat.activities import (
    ACTIVITIES_WITH_TOTALS,
    TOTAL_ROW_NAMES,
    format_metric_name,
    get_column_factors,
    get_input_columns,
)
from oddhost.sources.sysstat.sections import ActivitySection, reject_rows
from oddhost.sources.timezones import convert_to_utc

# A section is kept in long form if it has many devices that are mostly absent, or too many to process one by one.
_MIN_TRANSIENT_DEVICES = 32
_MAX_WIDE_DEVICES = 250
_ROW_COLUMNS = ["line", "device", "zone"]

_SortKeys = dict[str, tuple[int, str, int]]


def assemble_chunks(sections: Iterable[ActivitySection], source: str, timezone: str | None) -> list[RecordChunk]:
    """Return the records of all sections, with the metrics ordered by activity, device and column.

    The result is one wide chunk, sorted by host and time, and a long one for each section with short-lived devices,
    whose wide form would have a column for every device that ever existed.
    """
    sort_keys: _SortKeys = {}
    wide_chunks, long_chunks, conflicts = [], [], ConflictTracker()
    wide_metrics: set[str] = set()
    for section in sections:
        rows = _parse_section(section, source)
        if _needs_long_form(rows):
            long_chunks.append(_build_long_chunk(section.activity, rows, sort_keys, source, timezone))
            continue
        for (device, _, zone), series in rows.partition_by("device", "host", "zone", as_dict=True).items():
            records = series.drop(_ROW_COLUMNS).with_columns(time=_convert_times(series, str(zone), source, timezone))
            metric_names = _register_metrics(section.activity, str(device), records.columns[2:], sort_keys)
            wide_metrics.update(metric_names)
            check_column_count(source, len(wide_metrics))
            wide_chunks.append(
                RecordChunk(records.rename(dict(zip(records.columns[2:], metric_names, strict=True))), source)
            )
            conflicts.value_counts[source] += wide_chunks[-1].count_values()
    if not sort_keys:
        cause = "contains no samples of the supported sysstat activities (CPU, memory, disks, ...)"
        raise NotARecordingError(source, cause)
    metrics = sorted(sort_keys, key=sort_keys.__getitem__)
    if wide_chunks:
        records = ChunkMerger(wide_chunks).build_records([name for name in metrics if name in wide_metrics], conflicts)
        conflicts.report()
        wide_chunks = [RecordChunk(records, source)]
    first, *others = (replace(chunk, is_sysstat=True) for chunk in wide_chunks + long_chunks)
    return [replace(first, metric_order=metrics), *others]


def _register_metrics(activity: str, device: str, columns: list[str], sort_keys: _SortKeys) -> list[str]:
    """Return the metric name of each of a device's `columns`, and add it to `sort_keys`."""
    columns_by_activity = get_sysstat_columns()
    activity_index = list(columns_by_activity).index(activity)
    names = [format_metric_name(activity, device, column) for column in columns]
    for name, column in zip(names, columns, strict=True):
        sort_keys[name] = (activity_index, device, columns_by_activity[activity].index(column))
    return names


def _needs_long_form(rows: pl.DataFrame) -> bool:
    device_count = rows["device"].n_unique()
    if device_count <= _MIN_TRANSIENT_DEVICES or rows.width == len(_ROW_COLUMNS) + len(KEY_COLUMNS):
        return False
    return device_count > _MAX_WIDE_DEVICES or device_count * rows.n_unique(KEY_COLUMNS) > 4 * rows.height


def _build_long_chunk(
    activity: str, rows: pl.DataFrame, sort_keys: _SortKeys, source: str, timezone: str | None
) -> RecordChunk:
    rows = pl.concat(
        series.with_columns(time=_convert_times(series, str(zone), source, timezone))
        for (_, zone), series in rows.partition_by("host", "zone", as_dict=True).items()
    )
    columns, devices = rows.drop(*_ROW_COLUMNS, *KEY_COLUMNS).columns, rows["device"].unique()
    device_indices = rows["device"].cast(pl.Enum(devices)).to_physical()
    names_by_device = [_register_metrics(activity, device, columns, sort_keys) for device in devices]
    frames = (
        rows[KEY_COLUMNS].with_columns(metric=pl.Series(names).gather(device_indices), value=rows[column])
        for column, names in zip(columns, zip(*names_by_device, strict=True), strict=True)
    )
    return RecordChunk(pl.concat(frames), source, is_long=True)


def _parse_section(section: ActivitySection, source: str) -> pl.DataFrame:
    """Return a section's _ROW_COLUMNS, its KEY_COLUMNS and its metrics, under sysstat's column names."""
    columns = get_sysstat_columns()[section.activity]
    rows = section.rows if "device" in section.rows else section.rows.with_columns(device=pl.lit(""))
    is_total = pl.col("device").str.replace(r"[.,]0+$", "").is_in(TOTAL_ROW_NAMES)  # a spreadsheet may write -1.00
    if section.activity in ACTIVITIES_WITH_TOTALS and (totals := rows.filter(is_total)).height:
        rows = totals.with_columns(device=pl.lit(""))
    rows = _parse_numbers(rows, [column for column in get_input_columns(section.activity) if column in rows], source)
    metrics = [metric for column in columns if (metric := _build_metric(column, rows.columns)) is not None]
    for names in (rows["host"], rows["device"]):
        check_name_length(source, get_max_length(names))
        # The parsers replace invalid bytes, which could make two different names equal.
        if (is_invalid := names.str.contains("\N{REPLACEMENT CHARACTER}", literal=True)).any():
            row = is_invalid.arg_true()[0]
            cause = f"the name {quote_value(names[row])} is not UTF-8 text; save the file as UTF-8"
            raise InputError(source, cause, rows["line"][row])
    return rows.select(*_ROW_COLUMNS, *KEY_COLUMNS, *metrics)


def _parse_numbers(rows: pl.DataFrame, columns: list[str], source: str) -> pl.DataFrame:
    # sysstat writes at most two decimals and no thousands separators, so 385,144 was altered by another program.
    texts = pl.col(columns).str.replace(",", ".", literal=True)
    numbers = rows.with_columns(pl.when(~texts.str.contains(r"\.\d{3}")).then(texts.cast(pl.Float64, strict=False)))
    for column in columns:
        if numbers[column].has_nulls():
            invalid_rows = rows.filter(numbers[column].is_null() & (rows[column] != ""))
            reject_rows(invalid_rows, source, f"under {column} is not a number in sysstat's format", column)
    return numbers.with_columns(pl.when(pl.col(columns).is_finite()).then(pl.col(columns)))


def _build_metric(column: str, available_columns: list[str]) -> pl.Expr | None:
    terms = [pl.col(name) * factor for name, factor in get_column_factors(column, available_columns).items()]
    if not terms:
        return None
    first, *components = terms
    return (sum(components, first).round(2) if components else first).alias(column)


def _convert_times(series: pl.DataFrame, zone_abbreviation: str, source: str, timezone: str | None) -> pl.Series:
    """Convert the times to UTC. `zone_abbreviation` is from the file, and `timezone` from the caller."""
    if zone_abbreviation in ("UTC", "GMT"):
        return series["time"].cast(TIME_DTYPE)
    if zone_abbreviation and timezone is None:
        cause = (
            f"the time zone {quote_value(zone_abbreviation)} is ambiguous; specify --timezone, such as Europe/Berlin"
        )
        raise InputError(source, cause, series["line"][0])
    try:
        return convert_to_utc(series["time"], timezone)
    except CellError as error:
        raise InputError(source, str(error), series["line"][error.row]) from None
