"""The figures of a backtest as text and as JSON."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

from oddhost.core.text import format_count, format_duration, format_iso_time
from oddhost.evaluate.figures import REFERENCE_SPECIFICITY, Figures
from oddhost.evaluate.operator import Operator
from oddhost.evaluate.results import Backtest, Round

_MIN_ROUNDS, _MAX_ROUNDS = 2, 6


@dataclass(frozen=True)
class FigureFormat:
    """How to display one field of `Figures`.

    Attributes
    ----------
    field : str
        The field's name.
    name : str
        Its display name.
    heading : str
        An abbreviation that fits a table column.
    format_value : callable, default=percentage with one decimal
        Formats a value of the field.
    """

    field: str
    name: str
    heading: str
    format_value: Callable[[float], str] = "{:.1%}".format

    def get_value(self, figures: Figures) -> float | None:
        """Return this field of `figures`."""
        value: float | None = getattr(figures, self.field)
        return value

    def format_figure(self, figures: Figures) -> str:
        """Format this field of `figures`, or return `-` if it is undefined."""
        return "-" if (value := self.get_value(figures)) is None else self.format_value(value)


FIGURE_FORMATS = (
    FigureFormat("caught", "Anomalies caught", "Caught"),
    FigureFormat("false_per_host_day", "False incidents per host-day", "False/day", "{:.2f}".format),
    FigureFormat("normal_in_alarm", "Normal time in alarm", "In alarm", "{:.2%}".format),
    FigureFormat("delay_seconds", "Median delay to the first alarm", "Delay", format_duration),
    FigureFormat("delay_records", "Median delay in records", "Delay records", "{:g}".format),
    FigureFormat("sensitivity", "Sensitivity of the alarms", "Sens."),
    FigureFormat("specificity", "Specificity of the alarms", "Spec.", "{:.2%}".format),
    FigureFormat("score_sensitivity", f"Score's sensitivity at {REFERENCE_SPECIFICITY:.1%} specificity", "Score sens."),
    FigureFormat("average_precision", "Average precision", "AP", "{:.3f}".format),
    FigureFormat("top_metrics_right", "Top three metrics right", "Metrics"),
    FigureFormat("fault_names_right", "Fault names right", "Names"),
)


def get_figure_formats(*fields: str) -> list[FigureFormat]:
    """Return the formats of the named `fields` of `Figures`, in the order given."""
    formats_by_field = {figure_format.field: figure_format for figure_format in FIGURE_FORMATS}
    return [formats_by_field[field] for field in fields]


@dataclass(frozen=True)
class BacktestSummary:
    """The figures of one backtest, computed once for tables, JSON and the HTML report.

    Attributes
    ----------
    title : str
        Says whether an operator gave verdicts.
    overall : Figures
        The figures of all hosts together.
    hosts : dict of str to Figures
        The figures of each host.
    rounds : list of Round
        As many rounds as there are anomalies, but from two to six.
    backtest : Backtest
        The result that is summarized.
    operator : Operator or None
        The simulated operator of the backtest, if any.
    """

    title: str
    overall: Figures
    hosts: dict[str, Figures]
    rounds: list[Round]
    backtest: Backtest
    operator: Operator | None

    @classmethod
    def from_backtest(cls, backtest: Backtest, operator: Operator | None = None) -> Self:
        """Compute the figures of `backtest`, which was run with `operator`."""
        overall = backtest.figures()
        rounds = backtest.rounds(min(max(overall.anomalies, _MIN_ROUNDS), _MAX_ROUNDS))
        title = "With operator" if operator else "No verdicts"
        return cls(title, overall, backtest.by_host(), rounds, backtest, operator)

    def format_headline(self) -> str:
        """Return a line such as `4 labelled anomalies on 2 hosts`."""
        anomaly_count = self.overall.anomalies
        hosts = next(iter(self.hosts)) if len(self.hosts) == 1 else format_count(len(self.hosts), "host")
        return f"{anomaly_count:,} labelled {'anomaly' if anomaly_count == 1 else 'anomalies'} on {hosts}"

    def format_operator_notes(self) -> list[str]:
        """Return a line about the operator's visits and verdicts, or no line without an operator."""
        if not self.operator:
            return []
        interval = format_duration(self.operator.visit.total_seconds())
        verdicts = format_count(len(self.backtest.verdict_times_us), "verdict")
        error_rate = f", each wrong with a probability of {100 * self.operator.wrong:g}%" if self.operator.wrong else ""
        return [f"The operator visited every {interval} and gave {verdicts}{error_rate}"]

    def to_json(self) -> dict[str, Any]:
        """Return the `no_verdicts` or `operator` object of `oddhost evaluate --json`."""
        figures = {
            "overall": asdict(self.overall),
            "hosts": {host: asdict(host_figures) for host, host_figures in self.hosts.items()},
            "rounds": [
                asdict(round_) | {"start": format_iso_time(round_.start), "end": format_iso_time(round_.end)}
                for round_ in self.rounds
            ],
        }
        if not self.operator:
            return figures
        return {
            "visit_seconds": self.operator.visit.total_seconds(),
            "wrong": self.operator.wrong,
            "verdicts": len(self.backtest.verdict_times_us),
            "refused": len(self.backtest.verdict_errors),
            **figures,
        }
