"""The accounting of values that are dropped or not evaluated."""

from collections import Counter
from collections.abc import Mapping


class DropCounter(Counter[str]):
    """The number of values that this process has dropped or not evaluated, by reason. Only one thread writes to it.

    Count with `record` only. Each reason needs an entry in `oddhost.report.drop_reasons`.

    Attributes
    ----------
    unsaved : Counter of (str or None, str)
        The counts that are not in the database yet, by host and reason.
    is_muted : bool
        While True, nothing is counted.
    """

    def __init__(self, totals: Mapping[str, int] | None = None) -> None:
        super().__init__(totals)
        self.unsaved = Counter[tuple[str | None, str]]()
        self.is_muted = False

    def record(self, host: str | None, reason: str, value_count: int) -> None:
        """Count values of `host`, which is None if they belong to no known host."""
        if value_count and not self.is_muted:
            self[reason] += int(value_count)
            self.unsaved[host, reason] += int(value_count)
