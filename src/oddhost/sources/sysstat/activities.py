"""sysstat's activities and their columns, in any file format. The agent imports this, so it must not load Polars."""

from collections.abc import Container
from functools import cache

from oddhost.knowledge import get_sysstat_columns

# The names of columns that identify a device, and the activities that have them.
ACTIVITIES_BY_DEVICE_COLUMN = {
    "CPU": ("cpu", "softnet"),
    "INTR": ("interrupts",),
    "DEV": ("disk",),
    "IFACE": ("net",),
    "FILESYSTEM": ("fs",),
    "MOUNTPOINT": ("fs",),
}
# The first column of each activity that is deliberately not read.
IGNORED_ACTIVITY_COLUMNS = frozenset(
    "kbhugfree TTY irec/s ihdrerr/s imsg/s ierr/s tcp6sck irec6/s ihdrer6/s imsg6/s ierr6/s idgm6/s "  # noqa: SIM905
    "MHz wghMHz FAN TEMP IN BUS BAT FCHOST fch_rxf/s frmpg/s i000/s".split()
)
# Of these activities, only the row for the whole machine is read.
ACTIVITIES_WITH_TOTALS = ("cpu", "softnet", "interrupts")
TOTAL_ROW_NAMES = ("all", "-1", "sum")

# Other names of a column, each with the factor that converts its unit. The column's own name takes precedence.
_COLUMN_ALIASES = {
    "%user": {"%usr": 1.0},
    "%system": {"%sys": 1.0},
    "intr/s": {"all": 1.0, "CPU*": 1.0},
    "rkB/s": {"rd_sec/s": 0.5},
    "wkB/s": {"wr_sec/s": 0.5},
    "aqu-sz": {"avgqu-sz": 1.0},
    "retrans/s": {"retrseg/s": 1.0},
}
# `-u ALL` and `-A` report these components separately, whereas `-u` includes them.
_COLUMN_COMPONENTS = {"%user": ("%guest",), "%nice": ("%gnice",), "%system": ("%irq", "%soft")}


def format_metric_name(activity: str, device: str, column: str) -> str:
    """Return `activity.column`, or `activity[device].column` if `device` is not empty."""
    return f"{activity}[{device}].{column}" if device else f"{activity}.{column}"


def get_column_factors(column: str, available_columns: Container[str]) -> dict[str, float]:
    """Return the available columns whose weighted sum is the metric `column`, with their factors, or {} if none."""
    for name, factor in ({column: 1.0} | _COLUMN_ALIASES.get(column, {})).items():
        if name in available_columns:
            components = (part for part in _COLUMN_COMPONENTS.get(column, ()) if part in available_columns)
            return {name: factor} | dict.fromkeys(components, 1.0)
    return {}


@cache
def get_input_columns(activity: str) -> list[str]:
    """Return every sysstat column that contributes to the activity's metrics, including aliases and components."""
    names = (
        name
        for column in get_sysstat_columns()[activity]
        for name in (column, *_COLUMN_ALIASES.get(column, ()), *_COLUMN_COMPONENTS.get(column, ()))
    )
    return list(dict.fromkeys(names))


def identify_activity(header: list[str]) -> tuple[str, dict[str, int]] | None:
    """Return the activity of a header row and the index of each input column and of "device", or None if unknown."""
    indices = {column.lower(): index for index, column in enumerate(header)}
    device_column = next((name for name in ACTIVITIES_BY_DEVICE_COLUMN if name.lower() in indices), None)
    if device_column:
        candidates = list(ACTIVITIES_BY_DEVICE_COLUMN[device_column])
    else:
        with_devices = {activity for activities in ACTIVITIES_BY_DEVICE_COLUMN.values() for activity in activities}
        candidates = [activity for activity in get_sysstat_columns() if activity not in with_devices]
    matches = {
        activity: {name: indices[name.lower()] for name in get_input_columns(activity) if name.lower() in indices}
        for activity in candidates
    }
    activity = max(matches, key=lambda activity: len(matches[activity]))
    if not matches[activity]:
        return None
    return activity, matches[activity] | ({"device": indices[device_column.lower()]} if device_column else {})
