"""Types of request parameters, restricted to values that SQLite and PostgreSQL can both store, and pagination."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Annotated, TypeVar

from fastapi import Query
from pydantic import AfterValidator, Field, StringConstraints

from oddhost.server.ingest.reorder_buffer import MAX_NAME_LENGTH

API_PREFIX = "/api/v1"
DEFAULT_PAGE_SIZE = 100
NO_NUL_PATTERN = r"^[^\x00]*$"  # PostgreSQL cannot store NUL in text.
_MIN_TIME = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_TIME = datetime(2200, 1, 1, tzinfo=UTC)

_Item = TypeVar("_Item")


def _validate_time(time: datetime) -> datetime:
    time = time if time.tzinfo else time.replace(tzinfo=UTC)
    if not _MIN_TIME <= time <= _MAX_TIME:
        raise ValueError(f"the time must be between {_MIN_TIME.year} and {_MAX_TIME.year}, got {time.isoformat()}")
    return time


Name = Annotated[str, StringConstraints(min_length=1, max_length=MAX_NAME_LENGTH, pattern=NO_NUL_PATTERN)]
Note = Annotated[str, StringConstraints(max_length=10_000, pattern=NO_NUL_PATTERN)]
Timestamp = Annotated[datetime, AfterValidator(_validate_time)]
"""A time, which is in UTC if it has no zone."""
PageSize = Annotated[int, Query(ge=1, le=1_000, description="The size of a page.")]
PlanId = Annotated[int, Field(ge=1, le=2**53)]


def split_page(
    items: Sequence[_Item], limit: int, get_cursor: Callable[[_Item], object]
) -> tuple[Sequence[_Item], str | None]:
    """Return the first `limit` items and the cursor of the next page, which is None on the last page.

    `items` must come from a query for `limit + 1` rows: the extra row shows that a next page exists.
    """
    return items[:limit], str(get_cursor(items[limit - 1])) if len(items) > limit else None
