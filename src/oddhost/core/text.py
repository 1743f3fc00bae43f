"""Formatting of names, counts, times and durations for messages and reports."""

import unicodedata
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, tzinfo

from oddhost.core.time import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MINUTE

# Control, format and surrogate characters and line separators can move a terminal's cursor or reorder text.
_ESCAPED_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_DURATION_UNITS = (("d", SECONDS_PER_DAY), ("h", SECONDS_PER_HOUR), ("min", SECONDS_PER_MINUTE), ("s", 1))
_DATE_PREFIX_LENGTH = len("2026-01-31 ")


def escape_unprintable(text: str) -> str:
    """Return `text` as one line, with a backslash escape for each control or format character."""
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _ESCAPED_CATEGORIES else char for char in text)


def join_truncated(names: Iterable[str], limit: int, format_name: Callable[[str], str] = str) -> str:
    """Join the first `limit` names with commas and count the others, as in `a, b and 3 more`."""
    all_names = list(names)
    joined = ", ".join(map(format_name, all_names[:limit]))
    return f"{joined} and {len(all_names) - limit:,} more" if len(all_names) > limit else joined


def format_count(number: int, noun: str) -> str:
    """Format `number` with the singular or regular plural of `noun`, as in `1,200 hosts`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit that fits and the next smaller one, as in `2 h 5 min`."""
    remainder = round(seconds)
    parts: list[tuple[int, str]] = []
    for unit, unit_seconds in _DURATION_UNITS:
        amount, remainder = divmod(remainder, unit_seconds)
        if amount or parts:
            parts.append((amount, unit))
    return " ".join(f"{amount} {unit}" for amount, unit in parts[:2] if amount) or f"{seconds:.1g} s"


def format_local_time(time: datetime, zone: tzinfo) -> str:
    """Format `time` in `zone`, to the second and without the zone's name."""
    return f"{time.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def format_time_range(start: datetime, end: datetime, zone: tzinfo) -> str:
    """Format a time range with the name of `zone`. The date appears once if `start` and `end` share it."""
    start_text, end_text = format_local_time(start, zone), format_local_time(end, zone)
    if start == end:
        return f"{start_text} {zone}"
    return f"{start_text} to {end_text.removeprefix(start_text[:_DATE_PREFIX_LENGTH])} {zone}"


def format_iso_time(time: datetime) -> str:
    """Format `time` as ISO 8601 in UTC, with the suffix `Z`."""
    return time.astimezone(UTC).isoformat().replace("+00:00", "Z")
