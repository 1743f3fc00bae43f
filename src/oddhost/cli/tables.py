"""Tables on a terminal. Nothing is truncated: a column that does not fit moves to the next line.

This module imports Rich, so commands import it lazily.
"""

import math
from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from oddhost.core.incident import Incident, Suggestion, Verdict
from oddhost.core.text import escape_unprintable, format_count, format_duration, format_local_time, format_time_range
from oddhost.knowledge import Knowledge
from oddhost.report import wording

if TYPE_CHECKING:
    from oddhost.evaluate.summary import BacktestSummary
    from oddhost.scan import ScanResult

_COLUMN_GAP = 2
_DETAIL_INDENT = 4
_MIN_DETAIL_WIDTH = 20
_MAX_METRICS_PER_INCIDENT = 2
_MAX_INCIDENTS_PER_SCREEN = 10  # With more, the headline scrolls out of view and is repeated at the end.
_SEVERITY_STYLES = {"critical": "bold red", "warning": "yellow"}
_PER_HOST_FIGURES = ("caught", "false_per_host_day", "normal_in_alarm", "delay_seconds", "average_precision")


class Cell(NamedTuple):
    """The text of a table cell, and its Rich style."""

    text: str
    style: str = ""


def print_scan_table(result: "ScanResult") -> None:
    """Print the headline of a scan and its incidents, each with its main contributing metrics."""
    console, incidents, hosts = Console(soft_wrap=True), result.incidents, result.hosts
    headline = _make_text(wording.format_headline(incidents, hosts), "bold")
    lines = [headline]
    if hosts:
        record_count = sum(host.records for host in hosts)
        start, end = min(host.first for host in hosts), max(host.last for host in hosts)
        time_range = format_time_range(start, end, result.timezone)
        lines.append(_make_text(f"{format_count(record_count, 'record')}, {time_range}"))
    if warm_up := wording.format_warm_up(hosts):
        lines.append(_make_text(warm_up))
    lines += map(_make_text, result.settings)
    if incidents:
        rows = [_build_header("START", "DURATION", "SEVERITY", "FAULT", "HOST", "ID")]
        rows += [_build_incident_row(incident, result.timezone) for incident in incidents]
        header_line, *incident_lines = _align_columns(rows, console.width)
        lines += [Text(), header_line]
        for incident, line in zip(incidents, incident_lines, strict=True):
            lines += [line, *_build_incident_details(incident, result.knowledge, console)]
    if len(incidents) > _MAX_INCIDENTS_PER_SCREEN:
        lines += [Text(), headline]
    console.print(Text("\n").join(lines))


def print_verdict_table(verdicts: Sequence[Verdict], timezone: tzinfo) -> None:
    """Print one row for each verdict."""
    console = Console(soft_wrap=True)
    rows = [_build_header("ID", "HOST", f"START ({timezone})", "DURATION", "VERDICT", "AUTHOR")]
    for verdict in verdicts:
        times = _format_start_and_duration(verdict.start, verdict.end, timezone)
        values = (verdict.id, verdict.host, *times, format_label(verdict), verdict.author)
        rows.append([Cell(value or "-") for value in values])
    console.print(Text("\n").join(_align_columns(rows, console.width)) if verdicts else "No verdicts.")


def print_suggestion_table(suggestions: Sequence[Suggestion], commands: Sequence[str], timezone: tzinfo) -> None:
    """Print one row for each suggestion, followed by the command that labels it."""
    console = Console(soft_wrap=True)
    rows = [_build_header(f"START ({timezone})", "DURATION", "CLOSENESS", "HOST", "METRICS")]
    for suggestion in suggestions:
        times = _format_start_and_duration(suggestion.start, suggestion.end, timezone)
        values = (*times, f"{suggestion.closeness:.0%}", suggestion.host, ", ".join(suggestion.metrics))
        rows.append(list(map(Cell, values)))
    header_line, *suggestion_lines = _align_columns(rows, console.width)
    lines = [Text(), header_line]
    for line, command in zip(suggestion_lines, commands, strict=True):
        lines += [line, _make_text(" " * _DETAIL_INDENT + command, "dim")]
    console.print(Text("\n").join(lines))


def print_evaluation_table(summaries: Sequence["BacktestSummary"], notes: Sequence[str]) -> None:
    """Print the overall figures with a column for each backtest and, for several hosts, the figures of each host."""
    from oddhost.evaluate.summary import FIGURE_FORMATS, get_figure_formats

    console, baseline = Console(soft_wrap=True), summaries[0]
    lines = [_make_text(baseline.format_headline(), "bold"), *map(_make_text, notes)]
    rows = [_build_header("FIGURE", *(summary.title.upper() for summary in summaries))]
    for figure in FIGURE_FORMATS:
        rows.append(
            [Cell(figure.name), *(Cell(figure.format_figure(summary.overall), "bold") for summary in summaries)]
        )
    lines += [Text(), *_align_columns(rows, console.width)]
    if len(baseline.hosts) > 1:
        figures = get_figure_formats(*_PER_HOST_FIGURES)
        rows = [_build_header("HOST", "ANOMALIES", *(figure.heading.upper() for figure in figures))]
        for host, host_figures in baseline.hosts.items():
            for summary in summaries:
                values = ["  operator", ""] if summary.operator else [host, str(host_figures.anomalies)]
                values += [figure.format_figure(summary.hosts[host]) for figure in figures]
                rows.append(list(map(Cell, values)))
        lines += [Text(), *_align_columns(rows, console.width)]
    console.print(Text("\n").join(lines))


def format_label(verdict: Verdict) -> str:
    """Return "normal" or "real", as in the options of `verdict`, with the fault name if there is one."""
    if not verdict.anomalous:
        return "normal"
    return f"real ({verdict.fault})" if verdict.fault else "real"


def _format_start_and_duration(start: datetime, end: datetime, timezone: tzinfo) -> tuple[str, str]:
    return format_local_time(start, timezone), format_duration((end - start).total_seconds())


def _build_incident_row(incident: Incident, timezone: tzinfo) -> list[Cell]:
    return [
        Cell(format_local_time(incident.start, timezone)),
        Cell(wording.format_incident_duration(incident)),
        Cell(incident.severity, _SEVERITY_STYLES[incident.severity]),
        Cell(incident.fault or "-", "bold"),
        Cell(incident.host, "bold"),
        Cell(incident.id, "dim"),
    ]


def _build_incident_details(incident: Incident, knowledge: Knowledge, console: Console) -> list[Text]:
    details = []
    for attribution in wording.order_metrics(incident, knowledge)[:_MAX_METRICS_PER_INCIDENT]:
        metric = wording.MetricDescription.from_attribution(attribution, knowledge)
        details.append(f"{metric.full_name}: {metric.actual}, {metric.baseline}")
    if incident.kind == "forecast" and incident.end is None and incident.metrics:
        details.insert(0, f"Forecast: {wording.format_forecast(incident, knowledge)}")
    if incident.ending == "accepted":
        details.append("Lasted long enough to become the new baseline")
    if label := wording.format_verdict_label(incident):
        details.append(f"Verdict: {label}")
    width = max(console.width - _DETAIL_INDENT, _MIN_DETAIL_WIDTH)
    return [Text(" " * _DETAIL_INDENT) + line for detail in details for line in _make_text(detail).wrap(console, width)]


def _build_header(*titles: str) -> list[Cell]:
    return [Cell(title, "dim") for title in titles]


def _make_text(text: str, style: str = "") -> Text:
    return Text(escape_unprintable(text), style)


def _align_columns(rows: list[list[Cell]], max_width: float = math.inf) -> list[Text]:
    """Pad cells into columns and return a text for each row. A column past `max_width` starts an indented line."""
    text_rows = [[_make_text(*cell) for cell in row] for row in rows]
    widths = [max(cell_len(text.plain) for text in column) for column in zip(*text_rows, strict=True)]
    lines = [row[0].copy() for row in text_rows]
    used_width = widths[0]
    for index in range(1, len(widths)):
        fits = used_width + _COLUMN_GAP + widths[index] <= max_width
        used_width = (used_width if fits else 0) + _COLUMN_GAP + widths[index]
        for line, row in zip(lines, text_rows, strict=True):
            padding = " " * (widths[index - 1] - row[index - 1].cell_len) if fits else "\n"
            line.append(padding + " " * _COLUMN_GAP).append(row[index])
    return lines
