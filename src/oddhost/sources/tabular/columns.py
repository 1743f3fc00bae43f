"""Infer the role of each column of a table from its name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from oddhost.sources.errors import NotARecordingError, quote_value, quote_values
from oddhost.sources.options import ReaderOptions

_split_words = str.split

# Each list is in order of preference, and is matched against `normalize_name` of a column.
_TIME_NAMES = _split_words("""
    timestamp datetime time ts date epoch unixtime unixtimestamp epochtime eventtime sampletime timegenerated
    collectedat recordedat createdat clock ds zeitstempel zeit uhrzeit datum
""")
_TIME_SUFFIXES = ("", *_split_words("utc gmt local iso s sec seconds ms millis us ns unix epoch"))
_DATE_NAMES = ["date", "dateutc", "day", "datum"]
_HOST_NAMES = _split_words("""
    host hostname instance server servername node nodename machine machinename computer computername vm vmname
    hostid instanceid serverid nodeid machineid vmid tagshost labelshost labelsinstance
""")
_METRIC_NAMES = _split_words("""
    metric metricname field name series variable measurement counter countername kpi item key
""")
_VALUE_NAMES = ["value", "metricvalue", "countervalue", "val"]
_DEVICE_NAMES = ["device", "dev", "disk", "interface", "iface", "mountpoint", "mount", "filesystem"]
# These describe a host or a row. As labels they would distinguish no series, and only lengthen the metric names.
_ANNOTATION_NAMES = _split_words("""
    job env environment region zone datacenter dc cluster unit units remark remarks comment comments note notes
    description help result table start stop
""")

_TIME_RANKS = {name + suffix: rank for rank, name in enumerate(_TIME_NAMES) for suffix in _TIME_SUFFIXES}
_SERIES_PATTERN = re.compile(r'([^{}]*)\{((?:\s*\w+="(?:[^"\\]|\\.)*"\s*,?)*)\}')
_LABEL_PATTERN = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class ColumnRoles:
    """The names of a table's columns, by role."""

    time_candidates: list[str]  # best first
    host: str | None
    metric: str | None  # in a long table, the column of metric names
    labels: list[str]
    values: list[str]
    ignored: list[str]


def infer_column_roles(names: list[str], options: ReaderOptions) -> ColumnRoles:
    """Infer the roles from the names. Time candidates also stay in `values` or `labels`, since their cells decide."""
    hosts = _match_option(names, options.host_column) if options.host_column else _match_names(names, _HOST_NAMES)
    host = next(iter(hosts), None)
    unnamed = [name for name in names if is_unnamed(name)]
    remaining = [name for name in names if name != host and not is_unnamed(name)]
    time_candidates = find_time_columns(names, options) or ([] if options.time_column else unnamed[:1])
    metrics, values = _match_names(remaining, _METRIC_NAMES), _match_names(remaining, _VALUE_NAMES)
    if metrics and values:
        annotations = _match_names(remaining, _ANNOTATION_NAMES)
        labels = [name for name in remaining if name not in (metrics[0], values[0], *annotations)]
        return ColumnRoles(time_candidates, host, metrics[0], labels, values[:1], unnamed + annotations)
    labels = _match_names(remaining, _DEVICE_NAMES)
    values = [name for name in remaining if name not in labels]
    return ColumnRoles(time_candidates, host, None, labels, values, unnamed)


@lru_cache(maxsize=1 << 14)
def normalize_name(name: str) -> str:
    """Return a column name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def is_unnamed(name: str) -> bool:
    """Return whether `name` is a placeholder for a column without a name."""
    return name.startswith(("Unnamed: ", "__index_level_"))


def has_utc_suffix(name: str) -> bool:
    """Return whether a column name declares its times to be UTC."""
    return normalize_name(name).endswith(("utc", "gmt"))


def find_time_columns(names: list[str], options: ReaderOptions) -> list[str]:
    """Return the candidates for the time column, best first."""
    if options.time_column:
        return _match_option(names, options.time_column)
    candidates = (name for name in names if normalize_name(name) in _TIME_RANKS)
    return sorted(candidates, key=lambda name: _TIME_RANKS[normalize_name(name)])


def find_date_columns(names: list[str]) -> list[str]:
    """Return the candidates for a date column that complements a time-of-day column, best first."""
    return _match_names(names, _DATE_NAMES)


def describe_missing_column(expected: str, names: list[str]) -> str:
    """Return the error message for a column that an option names and the table lacks."""
    return f"no column is named {quote_value(expected)}; found {quote_values(names)}"


def make_missing_time_error(source: str, names: list[str], options: ReaderOptions) -> NotARecordingError:
    """Create the error for a table without a time column."""
    if options.time_column:
        return NotARecordingError(source, describe_missing_column(options.time_column, names))
    return NotARecordingError(source, f"no time column among {quote_values(names)}; name it with --time-column")


@lru_cache(maxsize=1 << 14)
def parse_series_name(text: str, extra_labels: tuple[tuple[str, str | None], ...] = ()) -> tuple[str | None, str]:
    """Split a series such as `up{instance="a",device="sda"}` into its host, if it has one, and its metric name."""
    match = _SERIES_PATTERN.fullmatch(text)
    name, labels = (match[1].strip(), dict(_LABEL_PATTERN.findall(match[2]))) if match else (text, {})
    name = labels.pop("__name__", name) or "value"
    host = next((labels.pop(label) for label in _match_names(labels, _HOST_NAMES)), None)
    labels = {label: value for label, value in labels.items() if normalize_name(label) not in _ANNOTATION_NAMES}
    labels |= dict(extra_labels)
    label_text = ",".join(f'{label}="{value}"' for label, value in sorted(labels.items()) if value)
    if label_text:
        return host, f"{name}{{{label_text}}}"
    return host, f"{name}_value" if name in ("time", "host") else name


def _match_names(names: Iterable[str], known_names: list[str]) -> list[str]:
    matches = (name for name in names if normalize_name(name) in known_names)
    return sorted(matches, key=lambda name: known_names.index(normalize_name(name)))


def _match_option(names: list[str], expected: str) -> list[str]:
    """Return at most one name that equals `expected`, exactly if possible and otherwise ignoring case."""
    if expected in names:
        return [expected]
    return [name for name in names if name.casefold() == expected.strip().casefold()][:1]
