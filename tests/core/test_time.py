import pickle
from datetime import UTC, datetime

import pytest

from oddhost import OddhostError
from oddhost.core.time import check_timezone, from_us, get_local_day_and_second, to_us


def test_to_us_treats_naive_time_as_utc():
    time = datetime(2026, 3, 2, 1, 2, 3, 456_789)
    assert from_us(to_us(time)) == time.replace(tzinfo=UTC)


def test_local_day_and_second_follow_timezone():
    time_us = to_us(datetime(1970, 1, 1, 23, 30))
    assert get_local_day_and_second(time_us, None) == (0, 84_600)
    assert get_local_day_and_second(time_us, "Europe/Berlin") == (1, 1_800)


@pytest.mark.parametrize("timezone", [None, "UTC", "Europe/Berlin"])
def test_check_timezone_accepts_iana_names(timezone):
    check_timezone(timezone)


@pytest.mark.parametrize("timezone", ["Mars/Olympus", "Europe", "", "../UTC"])
def test_check_timezone_error_names_value_and_survives_pickling(timezone):
    with pytest.raises(OddhostError, match="unknown time zone") as error:
        check_timezone(timezone)
    assert repr(timezone) in str(error.value)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
