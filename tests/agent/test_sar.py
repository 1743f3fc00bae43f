from datetime import UTC, datetime, timedelta

import pytest

from oddhost.agent.sar import SarParser, resolve_time_of_day


def test_parser_accepts_any_chunking_and_ends_sample_at_next_time():
    lines = [
        *("Linux 6.1.0 (web-1) \t03/02/26 \t_x86_64_\t(2 CPU)", ""),
        *("23:59:58 CPU %usr %nice %sys %irq %soft %guest", "23:59:59 all 1.10 0.00 2.00 0.10 0.20 2.20", ""),
        *("23:59:58 IFACE rxpck/s rxmcst/s", "23:59:59 lo 5.00 nan", "23:59:59 eth0 -nan 1.00", "23:59:59 cut", ""),
        *("23:59:58 TTY rcvin/s", "23:59:59 0 1.00", ""),
        *("23:59:59 CPU %usr", "00:00:00 all 7.00"),
    ]
    metrics = {"cpu.%user": 3.3, "cpu.%nice": 0, "cpu.%system": 2.3, "cpu.%soft": 0.2}
    metrics |= {"net[lo].rxpck/s": 5, "net[eth0].rxmcst/s": 1}
    for split_index in range(len(lines)):
        parser = SarParser()
        assert parser.parse_lines(lines[:split_index]) + parser.parse_lines(lines[split_index:]) == [
            ("23:59:59", metrics)
        ]
        assert parser.flush() == [("00:00:00", {"cpu.%user": 7})]


def test_parser_has_no_idle_timeout_after_seeing_last_metric():
    parser = SarParser()
    parser.parse_lines(["00:00:00 CPU %usr", "00:00:01 all 7.00", ""])
    assert parser.idle_timeout_seconds
    assert parser.parse_lines(["00:00:00 %smem %fmem", "00:00:01 0.00 0.00", ""])
    parser.parse_lines(["00:00:01 CPU %usr", "00:00:02 all 7.00"])
    assert parser.idle_timeout_seconds is None


@pytest.mark.parametrize("seconds", [-1, 0, 1])
@pytest.mark.parametrize("delay_seconds", [-2, 0, 2, 3600])
def test_resolve_time_of_day_picks_date_around_midnight(seconds, delay_seconds):
    end = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    assert resolve_time_of_day(f"{end:%H:%M:%S}", end + timedelta(seconds=delay_seconds)) == end
