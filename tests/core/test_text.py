from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.core.text import escape_unprintable, format_duration, format_time_range, join_truncated


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.1, "0.1 s"), (59.6, "1 min"), (61, "1 min 1 s"), (3605, "1 h"), (7500, "2 h 5 min"), (90_000, "1 d 1 h")],
)
def test_format_duration_uses_two_largest_units(seconds, expected):
    assert format_duration(seconds) == expected


def test_format_time_range_has_date_once_and_zone():
    start = datetime(2026, 3, 2, tzinfo=UTC)
    end, next_day = start + timedelta(minutes=5), start + timedelta(minutes=1400)
    assert format_time_range(start, end, UTC) == "2026-03-02 00:00:00 to 00:05:00 UTC"
    assert format_time_range(end, end, UTC) == "2026-03-02 00:05:00 UTC"
    berlin = ZoneInfo("Europe/Berlin")
    assert format_time_range(start, next_day, berlin) == "2026-03-02 01:00:00 to 2026-03-03 00:20:00 Europe/Berlin"


def test_escape_unprintable_escapes_control_characters_and_keeps_letters():
    assert escape_unprintable("a\x1b[2J\n\u202eж東") == r"a\x1b[2J\n\u202eж東"


@given(st.text())
def test_escape_unprintable_returns_one_line_without_control_characters(text):
    escaped = escape_unprintable(text)
    assert len(f"<{escaped}>".splitlines()) == 1
    assert not set(escaped) & set("\x00\x07\x08\x1b\x9b")


def test_join_truncated_counts_names_beyond_limit():
    assert join_truncated("ab", 2) == "a, b"
    assert join_truncated("a" * 1202, 2, repr) == "'a', 'a' and 1,200 more"
