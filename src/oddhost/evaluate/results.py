"""The result of a backtest, with its figures overall, by host and by round."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from oddhost.core.time import from_us
from oddhost.evaluate.figures import Figures, figures_of
from oddhost.evaluate.history import HostHistory
from oddhost.evaluate.labels import Label


@dataclass(frozen=True)
class Round:
    """One of several equal parts of the evaluated time.

    Attributes
    ----------
    start, end : datetime
        The round's time range.
    verdicts : int
        The number of verdicts given by `start`.
    figures : Figures
        The figures of the round's records, and of the anomalies and alarms that start in it.
    """

    start: datetime
    end: datetime
    verdicts: int
    figures: Figures


@dataclass(frozen=True)
class Backtest:
    """The result of `backtest`.

    Attributes
    ----------
    histories : sequence of HostHistory
        The scores, alarms and labels of each host, ordered by name.
    unmatched : sequence of (Label, str)
        The labels that count in no figure, each with the reason.
    metrics : frozenset of str
        The names of all metrics in the records.
    verdict_times_us : sequence of int
        When each verdict of the operator was given, in microseconds since the Unix epoch.
    verdict_errors : sequence of str
        The error message of each verdict that the detector rejected.
    """

    histories: Sequence[HostHistory]
    unmatched: Sequence[tuple[Label, str]]
    metrics: frozenset[str]
    verdict_times_us: Sequence[int] = ()
    verdict_errors: Sequence[str] = ()

    def figures(self) -> Figures:
        """Return the figures of all hosts together."""
        return figures_of(self.histories)

    def by_host(self) -> dict[str, Figures]:
        """Return the figures of each host, by name."""
        return {history.host: figures_of([history]) for history in self.histories}

    def rounds(self, count: int) -> list[Round]:
        """Split the evaluated time into equal rounds.

        Parameters
        ----------
        count : int
            The number of rounds.

        Returns
        -------
        list of Round
            The rounds in time order, each with its figures.
        """
        first_us, last_us = self._get_time_range_us()
        starts_us = [first_us + (last_us - first_us) * index // count for index in range(count)]
        return [
            Round(
                from_us(start_us),
                from_us(min(end_us, last_us)),
                bisect_right(self.verdict_times_us, start_us),
                figures_of(self.histories, (start_us, end_us)),
            )
            for start_us, end_us in pairwise([*starts_us, last_us + 1])
        ]

    def get_time_range(self) -> tuple[datetime, datetime]:
        """Return the times of the first and the last evaluated record."""
        first_us, last_us = self._get_time_range_us()
        return from_us(first_us), from_us(last_us)

    def iter_unknown_metrics(self) -> Iterator[tuple[Label, str]]:
        """Yield each metric name that a label lists but the records lack, and that no incident can therefore name."""
        for history in self.histories:
            yield from ((label, name) for label in history.labels for name in label.metrics if name not in self.metrics)

    def _get_time_range_us(self) -> tuple[int, int]:
        bounds_us = [int(history.times_us[row]) for history in self.histories for row in (0, -1)]
        return min(bounds_us), max(bounds_us)
