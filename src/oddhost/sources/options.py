"""The options that all readers share."""

import re
from dataclasses import dataclass

from oddhost.core.errors import OddhostError
from oddhost.core.time import check_timezone

# Polars, which converts the times, accepts these spellings of a fixed offset in addition to the IANA names.
_FIXED_OFFSET = re.compile(r"(utc)?|[+-]\d\d(:?00)?", re.IGNORECASE)


@dataclass(frozen=True)
class ReaderOptions:
    """What the caller specifies about the input, where it cannot be inferred from the content.

    Attributes
    ----------
    time_column : str or None, default=None
        Name of the time column. None infers it from the column names.
    host_column : str or None, default=None
        Name of the host column. None infers it from the column names.
    host : str or None, default=None
        Host of the rows that have none.
    timezone : str or None, default=None
        IANA time zone of the times that have none. None means UTC.
    date_order : {"dmy", "mdy"} or None, default=None
        Order of day and month in dates such as 01/02/2024. None infers it from the dates.
    """

    time_column: str | None = None
    host_column: str | None = None
    host: str | None = None
    timezone: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        if not _FIXED_OFFSET.fullmatch(self.timezone or ""):
            check_timezone(self.timezone)
        if self.date_order not in (None, "dmy", "mdy"):
            raise OddhostError(f"date_order must be 'dmy' or 'mdy', got {self.date_order!r}")
