"""The host's own metrics, from one long-running `sar`, under the names that the sysstat reader gives them."""

import math
import re
import select
import shutil
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import NamedTuple

from oddhost.agent.process import ChildProcess
from oddhost.core.errors import OddhostError
from oddhost.knowledge import get_sysstat_columns
from oddhost.sources.sysstat.activities import (
    ACTIVITIES_WITH_TOTALS,
    format_metric_name,
    get_column_factors,
    identify_activity,
)

EXTRA_COLUMNS = {
    "net": ("rxcmp/s", "rxmcst/s", "txcarr/s", "rxfram/s", "rxfifo/s", "txfifo/s"),
    "sockets": ("rawsck", "ip-frag"),
}
"""Columns, by activity, that the dissertation's tables have and the sysstat reader omits."""

_ACTIVITY_OPTIONS = "-u ALL -w -I SUM -W -B -b -r ALL -S -v -q ALL -d -F -n DEV,EDEV,NFS,NFSD,SOCK,TCP,ETCP,UDP,SOFT"
# sar does not mark the end of a sample. It prints this metric last; on a kernel without pressure stall information,
# an idle timeout ends the sample instead.
_LAST_METRIC = "pressure.%fmem"
_IDLE_TIMEOUT_SECONDS = 0.5
_TIME_PREFIX = re.compile(r"\d\d:\d\d:\d\d ")


class SarSample(NamedTuple):
    """The metrics of one interval, and its end as HH:MM:SS in UTC."""

    time_of_day: str
    metrics: dict[str, float]


class _TableSchema(NamedTuple):
    """The meaning of a table's fields. Each column is a weighted sum of fields, given as factors by field index."""

    activity: str
    device_index: int | None
    column_factors: dict[str, dict[int, float]]


def check_sar_installed() -> None:
    """Raise OddhostError unless `sar` is on the PATH."""
    if shutil.which("sar") is None:
        raise OddhostError("the agent needs sysstat's sar; install it with `apt install sysstat` or the like")


def iter_samples(interval_seconds: int, stop_fd: int) -> Generator[tuple[datetime, dict[str, float]]]:
    """Run sar and yield the end time and the metrics of each interval, until `stop_fd` becomes readable."""
    # sar truncates times to whole seconds. Starting just after one keeps them accurate and distinct.
    time.sleep(1.01 - time.time() % 1)
    parser, previous_end = SarParser(), None
    with closing(ChildProcess(["sar", *_ACTIVITY_OPTIONS.split(), str(interval_seconds)])) as sar:
        while True:
            readable_fds = select.select([sar.fileno(), stop_fd], [], [], parser.idle_timeout_seconds)[0]
            try:
                samples = parser.parse_lines(sar.read_lines()) if readable_fds else parser.flush()
            except EOFError:
                if stop_fd in readable_fds:
                    return
                detail = f" ({parser.error_line})" if parser.error_line else ""
                raise OddhostError(f"sar ended{detail}; the agent needs sysstat 12.4 or later") from None
            for time_of_day, metrics in samples:
                if (end := resolve_time_of_day(time_of_day, datetime.now(UTC))) != previous_end:
                    yield end, metrics
                previous_end = end
            if stop_fd in readable_fds:
                return


def resolve_time_of_day(time_of_day: str, now: datetime) -> datetime:
    """Return the datetime nearest to `now` whose time in UTC is `time_of_day`."""
    same_day = datetime.fromisoformat(f"{now.date()}T{time_of_day}Z")
    return same_day + timedelta(days=round((now - same_day) / timedelta(days=1)))


class SarParser:
    """An incremental parser of sar's output.

    Each sample is a series of tables, and each table is a blank line, a header, and one row for each device.

    Attributes
    ----------
    error_line : str
        The first line that was neither sar's banner nor part of a table, or an empty string.
    """

    def __init__(self) -> None:
        self.error_line = ""
        self._header: tuple[str, ...] = ()
        self._time_of_day = ""
        self._has_seen_last_metric = False
        self._metrics: dict[str, float] = {}

    @property
    def idle_timeout_seconds(self) -> float | None:
        """The time without output after which the caller should `flush`, or None to wait indefinitely."""
        return _IDLE_TIMEOUT_SECONDS if self._metrics and not self._has_seen_last_metric else None

    def parse_lines(self, lines: list[str]) -> list[SarSample]:
        """Consume `lines`, and return the samples that they complete."""
        samples = []
        for line in lines:
            if not line.strip():
                self._header = ()
                continue
            if not _TIME_PREFIX.match(line):
                if not line.startswith("Linux "):
                    self.error_line = self.error_line or line.strip()
                continue
            time_of_day, *fields = line.split()
            if not self._header:
                self._header = tuple(fields)
                continue
            if time_of_day != self._time_of_day:
                samples += self.flush()
            self._time_of_day = time_of_day
            self._metrics.update(_parse_row(self._header, fields))
            if _LAST_METRIC in self._metrics:
                self._has_seen_last_metric = True
                samples += self.flush()
        return samples

    def flush(self) -> list[SarSample]:
        """End the current sample, and return it unless it is empty."""
        metrics, self._metrics = self._metrics, {}
        return [SarSample(self._time_of_day, metrics)] if metrics else []


def _parse_row(header: tuple[str, ...], fields: list[str]) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each known metric that has a finite value in the row."""
    activity, device_index, column_factors = _get_table_schema(header)
    if len(fields) < len(header):
        return
    device = "" if device_index is None or activity in ACTIVITIES_WITH_TOTALS else fields[device_index]
    for column, factors in column_factors.items():
        try:
            value = round(sum(float(fields[index]) * factor for index, factor in factors.items()), 2)
        except ValueError:
            continue
        if math.isfinite(value):
            yield format_metric_name(activity, device, column), value


@cache
def _get_table_schema(header: tuple[str, ...]) -> _TableSchema:
    if not (identified := identify_activity(list(header))):
        return _TableSchema("", None, {})
    activity, field_indices = identified
    extra_columns = EXTRA_COLUMNS.get(activity, ())
    field_indices |= {column: header.index(column) for column in extra_columns if column in header}
    column_factors = {
        column: {field_indices[field_name]: factor for field_name, factor in factors.items()}
        for column in (*get_sysstat_columns()[activity], *extra_columns)
        if (factors := get_column_factors(column, field_indices))
    }
    return _TableSchema(activity, field_indices.get("device"), column_factors)
