"""The HTML report of a scan: one self-contained page without scripts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from oddhost.core import text
from oddhost.core.incident import HostStatus, Incident, Trace
from oddhost.knowledge import Knowledge
from oddhost.report import charts, timeline, wording
from oddhost.report.charts import Chart
from oddhost.report.timeline import ScoreSummary
from oddhost.report.wording import MetricDescription

_MAX_CHARTS_PER_INCIDENT = 3


@dataclass(frozen=True)
class IncidentCard:
    """An incident with its summary and its contributing metrics, the first few of which have a chart."""

    incident: Incident
    summary: str
    charted_metrics: list[tuple[MetricDescription, Chart]]
    other_metrics: list[MetricDescription]


def render_report(
    incidents: Sequence[Incident],
    hosts: Sequence[HostStatus],
    get_traces: Callable[[Incident], Sequence[Trace]],
    scores: ScoreSummary,
    knowledge: Knowledge,
    zone: tzinfo = UTC,
    notes: Sequence[str] = (),
) -> Iterator[str]:
    """Render the report incrementally, so that only one incident's charts are in memory at a time.

    Parameters
    ----------
    incidents : sequence of Incident
        The incidents, in the order in which to show them.
    hosts : sequence of HostStatus
        Every host that was scanned.
    get_traces : callable
        Returns the chart data of an incident, as `Monitor.traces` does.
    scores : ScoreSummary
        The scores for the timeline.
    knowledge : Knowledge
        Metric metadata, for labels and units.
    zone : tzinfo, default=UTC
        Time zone of the times shown.
    notes : sequence of str, default=()
        Lines to show under the title.

    Returns
    -------
    iterator of str
        Consecutive chunks of the HTML document.
    """
    template = get_template_environment().get_template("report.html")
    return template.generate(
        incidents=incidents,
        hosts=hosts,
        fleet=timeline.build_timeline(scores, hosts, incidents, zone),
        cards=(build_incident_card(incident, get_traces(incident), knowledge, zone) for incident in incidents),
        knowledge=knowledge,
        zone=zone,
        notes=notes,
    )


def build_incident_card(
    incident: Incident, traces: Sequence[Trace], knowledge: Knowledge, zone: tzinfo
) -> IncidentCard:
    """Describe each contributing metric of `incident`, and chart the first few that have data in `traces`."""
    traces_by_name = {trace.name: trace for trace in traces}
    duration_phrase = f"lasted {wording.format_incident_duration(incident)}"
    non_breaking_phrase = duration_phrase.replace(" ", "\N{NO-BREAK SPACE}")
    summary = wording.format_summary(incident, knowledge).replace(duration_phrase, non_breaking_phrase)
    card = IncidentCard(incident, summary, [], [])
    for attribution in wording.order_metrics(incident, knowledge):
        description = MetricDescription.from_attribution(attribution, knowledge)
        trace = traces_by_name.get(attribution.name)
        is_below_limit = len(card.charted_metrics) < _MAX_CHARTS_PER_INCIDENT
        if trace and is_below_limit and (chart := charts.build_incident_chart(trace, incident, knowledge, zone)):
            card.charted_metrics.append((description, chart))
        else:
            card.other_metrics.append(description)
    return card


@cache
def get_template_environment() -> Environment:
    """Return the report's Jinja environment, which the backtest report and the console extend with overlays."""
    environment = Environment(
        loader=PackageLoader("oddhost.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # The exact type check exempts Markup, the subclass of str that macros return.
        finalize=lambda value: text.escape_unprintable(value) if type(value) is str else value,
    )
    environment.globals.update(text=text, wording=wording, charts=charts, timeline=timeline)
    return environment
