"""How the console presents dropped values: as a warning while they recur, and otherwise as a note."""

from collections.abc import Iterable
from typing import NamedTuple

from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_HOUR
from oddhost.report.drop_reasons import get_drop_reason
from oddhost.server.store.drops import DropTotal

_WARNING_DURATION_US = SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND


class DropSummary(NamedTuple):
    """The drops with one reason, of the hosts in `host_names`. That is empty if they have no host name."""

    reason: str
    value_count: int
    last_wall_us: int
    host_names: list[str]
    is_warning: bool


def summarize_drops(totals: Iterable[DropTotal], now_us: int) -> list[DropSummary]:
    """Combine `totals` by reason. Warnings come first, and then the most recent."""
    totals_by_reason: dict[str, list[DropTotal]] = {}
    for total in totals:
        totals_by_reason.setdefault(total.reason, []).append(total)
    summaries = []
    for reason, group in totals_by_reason.items():
        last_wall_us = max(total.last_wall_us for total in group)
        is_warning = not get_drop_reason(reason).is_harmless and now_us - last_wall_us < _WARNING_DURATION_US
        host_names = [total.host for total in group if total.host]
        value_count = sum(total.value_count for total in group)
        summaries.append(DropSummary(reason, value_count, last_wall_us, host_names, is_warning))
    return sorted(summaries, key=lambda summary: (not summary.is_warning, -summary.last_wall_us))
