"""Split the output of `sadf -dh`, which has a whole sample on one line and no device count for each activity."""

import re
from collections.abc import Iterator

import polars as pl

from oddhost.core.errors import InputError
from oddhost.sources.sysstat.activities import ACTIVITIES_BY_DEVICE_COLUMN, IGNORED_ACTIVITY_COLUMNS
from oddhost.sources.sysstat.sections import warn_skipped_rows

MAX_ACTIVITIES = 200  # sysstat has about 45

_DEVICE_COLUMNS = {*ACTIVITIES_BY_DEVICE_COLUMN, "TTY", "FAN", "TEMP", "IN", "BUS", "BAT", "FCHOST"}
_FIRST_COLUMNS = (IGNORED_ACTIVITY_COLUMNS - {"MHz", "wghMHz", "fch_rxf/s"}) | {
    *("proc/s", "pswpin/s", "pgpgin/s", "tps", "kbmemfree", "kbswpfree", "dentunusd", "runq-sz", "call/s"),
    *("scall/s", "totsck", "active/s", "atmptf/s", "idgm/s", "%scpu-10", "%sio-10", "%smem-10"),
}
_DECIMAL = re.compile(r"-?\d+[.,]\d+")
_INTEGER = re.compile(r"-?\d+")
_NON_NUMERIC = re.compile(r"(?!-?[\d.,]+$).+")
_INTERRUPT_NAME = re.compile(r"sum|-?\d+|[A-Z]\w*")
_DEVICE_PATTERNS = {"INTR": _INTERRUPT_NAME, "CPU": _INTEGER, "TTY": _INTEGER}
# Disks and network interfaces are adjacent and have eight values each, so only their names distinguish them.
_DISK_NAME = re.compile(
    r"(sd|vd|xvd|hd|dasd)[a-z]+\d*|(nvme|dm-|md|loop|sr|fd|dev|mmcblk|z?ram|nbd|rbd|drbd|bcache|pmem)\d.*"
)
_INTERFACE_NAME = re.compile(r"lo|(eth|bond|docker|virbr|ib|em|br|tun|tap)\d.*|(en[opsx]|wl|veth|br-).+")


class _RowMismatchError(Exception):
    """The fields of a row cannot be assigned to the columns of its header."""


def split_horizontal_rows(rows: pl.DataFrame, source: str, last_line: int) -> pl.DataFrame:
    """Replace each row that has several activities or devices by one row for each, as in plain `sadf -d`."""
    groups_by_header = {header: _group_columns(header) for header in rows["header"].drop_nulls().unique()}
    if any(len(groups) > MAX_ACTIVITIES for groups in groups_by_header.values()):
        raise InputError(source, f"has a header of more than {MAX_ACTIVITIES} activities, which sadf does not write")
    horizontal_headers = [header for header, groups in groups_by_header.items() if len(groups) > 1 or "[...]" in header]
    if not horizontal_headers:
        return rows
    is_horizontal = pl.col("header").is_in(horizontal_headers).fill_null(False)
    items = []
    for line_number, header, text in rows.filter(is_horizontal).select("line", "header", "text").iter_rows():
        try:
            items += [(line_number, *item) for item in _split_row(groups_by_header[header], text.split(";"))]
        except _RowMismatchError:
            if line_number != last_line or not items:
                cause = "cannot assign the values to devices; export the file again without -h"
                raise InputError(source, cause, line_number) from None
            warn_skipped_rows(rows.filter(line=line_number), source, "truncated at the end of the file")
    split_rows = pl.DataFrame(items, schema={"line": pl.UInt32, "header": pl.String, "text": pl.String}, orient="row")
    split_rows = split_rows.join(rows.drop("header", "text"), on="line", maintain_order="left")
    return pl.concat([rows.filter(~is_horizontal), split_rows], how="diagonal")


def _group_columns(header: str) -> list[list[str]]:
    """Split a header into the columns of each activity."""
    groups: list[list[str]] = []
    for column in header.replace("[...]", "").split(";"):
        is_disk_tps = groups[-1:] == [["DEV"]]
        if not groups or column in _DEVICE_COLUMNS or (column in _FIRST_COLUMNS and not is_disk_tps):
            groups.append([])
        groups[-1].append(column)
    return groups


def _split_row(groups: list[list[str]], fields: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the header and the text of each activity and device in a row."""
    offset, cpu_count = 0, 1
    for group, next_group in zip(groups, [*groups[1:], [""]], strict=True):
        header = ";".join(group)
        width = 1 + cpu_count if group[-1] == "CPU*" else len(group)
        device_count = 1
        if group[0] in _DEVICE_COLUMNS:
            device_count = _count_devices(group[0], next_group[0], width, fields[offset:])
            cpu_count = device_count if group[0] == "CPU" else cpu_count
        for start in range(offset, offset + device_count * width, width):
            yield header, ";".join(fields[start : start + width])
        offset += device_count * width
    if offset != len(fields):
        raise _RowMismatchError


def _count_devices(device_column: str, next_column: str, width: int, fields: list[str]) -> int:
    """Count the devices at the start of `fields`, each of which has `width` fields."""
    name_pattern = _DEVICE_PATTERNS.get(device_column, _NON_NUMERIC)
    # Rates have decimals and file system sizes have none, which distinguishes a device from the next activity.
    expects_decimal = device_column not in ("FILESYSTEM", "MOUNTPOINT")
    devices: set[str] = set()
    for device, value in zip(fields[::width], fields[1::width], strict=False):
        if (
            not name_pattern.fullmatch(device)
            or bool(_DECIMAL.fullmatch(value)) != expects_decimal
            or device in devices
        ):
            break
        if (device_column, next_column) == ("DEV", "IFACE") and not _DISK_NAME.fullmatch(device):
            if not _INTERFACE_NAME.fullmatch(device):
                raise _RowMismatchError
            break
        devices.add(device)
    return len(devices)
