"""Time units, time zones, and conversion between datetimes and microseconds since the Unix epoch."""

from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from oddhost.core.errors import OddhostError

SECONDS_PER_MINUTE = 60
SECONDS_PER_HOUR = 3_600
SECONDS_PER_DAY = 86_400
MICROSECONDS_PER_SECOND = 1_000_000
NEVER_US = -(2**62)
"""A sentinel time that is earlier than any record. Its negation is later than any."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class UnknownTimezoneError(OddhostError):
    """The name `timezone` is not in the IANA time zone database."""

    def __init__(self, timezone: str | None) -> None:
        super().__init__(timezone)
        self.timezone = timezone

    def __str__(self) -> str:
        return f"unknown time zone {self.timezone!r}; use a name such as Europe/Berlin or UTC"


def from_us(time_us: int) -> datetime:
    """Convert microseconds since the Unix epoch to a datetime in UTC."""
    return _EPOCH + int(time_us) * _MICROSECOND


def to_us(time: datetime) -> int:
    """Convert a datetime to microseconds since the Unix epoch. A naive datetime is UTC, as it is in records."""
    if not isinstance(time, datetime):
        raise OddhostError(f"a time must be a datetime, not {time!r}")
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def check_timezone(timezone: str | None) -> None:
    """Raise UnknownTimezoneError unless `timezone` is None or an IANA time zone name."""
    if timezone is None:
        return
    try:
        ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UnknownTimezoneError(timezone) from None


def get_timezone(timezone: str | None) -> tzinfo:
    """Return the time zone with the IANA name `timezone`, or UTC for None."""
    return ZoneInfo(timezone) if timezone else UTC


def get_utc_offset(time_us: int, timezone: str | None) -> int:
    """Return the seconds by which local time in `timezone` is ahead of UTC at `time_us`."""
    offset = from_us(time_us).astimezone(get_timezone(timezone)).utcoffset()
    return round(offset.total_seconds()) if offset else 0


def get_local_day_and_second(time_us: int, timezone: str | None) -> tuple[int, int]:
    """Return the day since the Unix epoch and the second of that day, in the local time of `timezone`."""
    return divmod(int(time_us) // MICROSECONDS_PER_SECOND + get_utc_offset(time_us, timezone), SECONDS_PER_DAY)
