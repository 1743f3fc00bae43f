"""The HTML report of an evaluation: its figures overall, by round and by host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo

from jinja2 import ChoiceLoader, PackageLoader

from oddhost.evaluate.summary import FIGURE_FORMATS, BacktestSummary, FigureFormat, get_figure_formats
from oddhost.knowledge import Knowledge
from oddhost.report.axes import LinearScale, Tick, compute_value_ticks
from oddhost.report.html_report import get_template_environment

_PLOTTED_FIGURES = get_figure_formats(
    "caught", "average_precision", "score_sensitivity", "false_per_host_day", "sensitivity", "specificity"
)


@dataclass(frozen=True)
class _PlotPoint:
    """A figure's value in one round, positioned in percent, with its tooltip."""

    left: float
    bottom: float
    title: str


@dataclass(frozen=True)
class _FigurePlot:
    """One figure by round. Each backtest has a line, which omits the rounds in which the figure is undefined."""

    figure_format: FigureFormat
    value_ticks: list[Tick]
    lines: list[list[_PlotPoint]]


def render_evaluation(
    summaries: Sequence[BacktestSummary], zone: tzinfo, notes: Sequence[str], warnings: Sequence[str]
) -> Iterator[str]:
    """Render the report in consecutive chunks. `notes` go under the title, and `warnings` above the figures."""
    round_count = len(summaries[0].rounds)
    ticks = [Tick(round((index + 0.5) * 100 / round_count, 2), str(index + 1)) for index in range(round_count)]
    loader = ChoiceLoader([PackageLoader("oddhost.evaluate"), PackageLoader("oddhost.report")])
    template = get_template_environment().overlay(loader=loader).get_template("evaluation.html")
    return template.generate(
        summaries=summaries,
        figure_formats=FIGURE_FORMATS,
        plots=[_build_plot(figure_format, summaries, ticks) for figure_format in _PLOTTED_FIGURES],
        ticks=ticks,
        zone=zone,
        notes=notes,
        warnings=warnings,
    )


def _build_plot(
    figure_format: FigureFormat, summaries: Sequence[BacktestSummary], round_ticks: Sequence[Tick]
) -> _FigurePlot:
    unit = "%" if figure_format.format_value(0).endswith("%") else ""
    factor = 100 if unit else 1
    series = [
        [
            (tick, value)
            for tick, round_ in zip(round_ticks, summary.rounds, strict=True)
            if (value := figure_format.get_value(round_.figures)) is not None
        ]
        for summary in summaries
    ]
    values = [value for points in series for _, value in points]
    # Specificity varies only in its last few percent, which a scale from zero would not show.
    low = max(min([0.995, *values]) - 0.005, 0) if figure_format.field == "specificity" else 0
    high = max([0.5, *values]) * 1.1 if figure_format.field == "false_per_host_day" else 1
    scale = LinearScale(low * factor, high * factor)
    unitless_ticks = compute_value_ticks(scale, Knowledge().about(""), rate=False)
    lines = [
        [
            _PlotPoint(
                tick.position,
                round(scale.to_percent(value * factor), 2),
                f"Round {tick.label}: {figure_format.format_value(value)}",
            )
            for tick, value in points
        ]
        for points in series
    ]
    return _FigurePlot(figure_format, [Tick(tick.position, tick.label + unit) for tick in unitless_ticks], lines)
