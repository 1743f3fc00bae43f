"""Titles and summaries of incidents, warm-ups and scans, for the terminal, reports, the console and notifications."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Self

from oddhost.core.incident import WHOLE_FEED, HostStatus, Incident, MetricAttribution, is_no_data
from oddhost.core.text import format_count, format_duration, format_local_time
from oddhost.core.time import SECONDS_PER_HOUR
from oddhost.knowledge import Knowledge, format_value
from oddhost.report.drop_reasons import get_drop_reason

_SUBSYSTEM_TITLES = {"cpu": "CPU", "memory": "Memory", "disk": "Disk", "network": "Network"}
_ENDING_SENTENCES = {
    "recovered": "Then the host went back to normal.",
    "superseded": "It has not recovered. A further fault began, and the next incident covers both.",
    "absorbed": "The change has stayed, and is small enough to be taken as normal.",
    "accepted": "The change lasted so long that it is now taken as normal.",
    "new normal": "A verdict made this the new normal.",
    "gone": "Then the host stopped sending data, and is now taken to be gone.",
}
_FORECAST_ENDING_SENTENCES = {"new normal": "A verdict dismissed the forecast.", "gone": _ENDING_SENTENCES["gone"]}
_MIN_TIME_LEFT_SECONDS = 600
_MAX_SUMMARY_METRICS = 2
_MAX_LISTED_HOSTS = 3


@dataclass(frozen=True)
class MetricDescription:
    """A metric that contributed to an incident, with its values formatted in their unit.

    Attributes
    ----------
    name : str
        The metric's name in the records.
    label : str
        Its display name from the metric metadata, or else `name`.
    actual, expected : str
        Its values when it deviated most.
    increased : bool
        Whether the actual value was at least the expected one.
    gradual : bool
        Whether it drifted over days, in which case `expected` is its value at the start.
    is_expected_capacity : bool
        Whether `expected` is the capacity that a forecast expects it to reach.
    stuck : bool
        Whether it repeats the value `actual`, although it usually varies.
    """

    name: str
    label: str
    actual: str
    expected: str
    increased: bool
    gradual: bool
    is_expected_capacity: bool = False
    stuck: bool = False

    @classmethod
    def from_attribution(cls, attribution: MetricAttribution, knowledge: Knowledge) -> Self:
        """Format `attribution` with the label and unit that `knowledge` has for its metric."""
        metadata, rate = knowledge.about(attribution.name), attribution.rate
        actual = format_value(attribution.actual, metadata, rate=rate)
        expected = format_value(attribution.expected, metadata, rate=rate)
        increased = attribution.actual >= attribution.expected
        difference = abs(attribution.actual - attribution.expected)
        if actual == expected and difference > 0 and not attribution.stuck:  # Rounding has hidden the difference.
            actual += f" ({'+' if increased else '-'}{format_value(difference, metadata, rate=rate)})"
        label = metadata.label or attribution.name
        flags = attribution.gradual, attribution.is_expected_capacity, attribution.stuck
        return cls(attribution.name, label, actual, expected, increased, *flags)

    @property
    def full_name(self) -> str:
        """The label, followed by the name if the two differ."""
        return self.name if self.label == self.name else f"{self.label} ({self.name})"

    @property
    def change(self) -> str:
        """A phrase with both values, such as `rose to 97 where 20 was expected`."""
        if self.is_expected_capacity:
            return f"is {self.actual}, and runs out at {self.expected}"
        if self.stuck:
            return f"is stuck at {self.actual}, although it usually varies"
        if self.gradual:
            return f"drifted {'up' if self.increased else 'down'} to {self.actual} from {self.expected}"
        return f"{'rose' if self.increased else 'fell'} to {self.actual} where {self.expected} was expected"

    @property
    def baseline(self) -> str:
        """A phrase with the value that `actual` is compared with, such as `expected 20`."""
        if self.is_expected_capacity:
            return f"runs out at {self.expected}"
        if self.stuck:
            return "stuck"
        if self.gradual:
            return f"drifted {'up' if self.increased else 'down'} from {self.expected}"
        return f"expected {self.expected}"


def order_metrics(incident: Incident, knowledge: Knowledge) -> list[MetricAttribution]:
    """Return the metrics of `incident` in the order in which to quote them.

    A verdict can name an incident after any subsystem. The first metric of that subsystem then leads.
    """
    metrics = list(incident.metrics)
    subsystems = [knowledge.about(metric.name).subsystem for metric in metrics]
    if incident.fault and incident.fault in subsystems:
        metrics.insert(0, metrics.pop(subsystems.index(incident.fault)))
    return metrics


def format_title(incident: Incident, knowledge: Knowledge) -> str:
    """Return a short title, such as `CPU anomaly`. An anomaly is called a fault only once a verdict confirms it."""
    if is_no_data(incident):
        return "No data from any host" if incident.host == WHOLE_FEED else "No data"
    if incident.cause is not None:
        return "Not evaluated"
    if incident.fault not in (None, *_SUBSYSTEM_TITLES):
        return str(incident.fault)
    subsystem, suffix = incident.fault, ""
    if subsystem and incident.metrics:
        quoted_subsystem = knowledge.about(order_metrics(incident, knowledge)[0].name).subsystem
        if quoted_subsystem in _SUBSYSTEM_TITLES and quoted_subsystem != subsystem:  # no metric supports the name
            subsystem, suffix = quoted_subsystem, f', named "{subsystem}"'
    if incident.kind == "forecast":
        return f"{_SUBSYSTEM_TITLES.get(subsystem or '', 'Capacity')} running out{suffix}"
    if subsystem is None:
        return "Anomaly"
    return f"{_SUBSYSTEM_TITLES[subsystem]} {'fault' if incident.anomalous else 'anomaly'}{suffix}"


def format_incident_duration(incident: Incident) -> str:
    """Return the time from the first anomalous record to the last, or `firing` if `incident` is open."""
    return "firing" if incident.end is None else format_duration((incident.end - incident.start).total_seconds())


def format_verdict_label(incident: Incident) -> str | None:
    """Return a label for the latest verdict on `incident`, or None if it has none."""
    if incident.anomalous is None:
        return None
    if incident.anomalous:
        return "confirmed"
    return "new normal" if incident.ending == "new normal" else "false alarm"


def format_summary(incident: Incident, knowledge: Knowledge) -> str:
    """Describe which metrics deviated and by how much, how long `incident` lasted and how it ended."""
    if is_no_data(incident):
        return _format_no_data_summary(incident)
    if incident.cause is not None:
        return _format_not_evaluated_summary(incident, incident.cause)
    if incident.kind == "forecast" and incident.metrics:
        return _format_forecast_summary(incident, knowledge)
    metrics = [
        MetricDescription.from_attribution(attribution, knowledge)
        for attribution in order_metrics(incident, knowledge)[:_MAX_SUMMARY_METRICS]
    ]
    changes = ", and ".join(f"{metric.label} {metric.change}" for metric in metrics)
    opening = f"On {incident.host}, {changes or 'the metrics were unusual in combination'}."
    if incident.end is None:
        return f"{opening} It is still firing."
    duration = format_incident_duration(incident)
    if incident.ending == "absorbed" and metrics and metrics[0].gradual:
        return f"{opening} The incident closed after {duration}, but the drift may continue."
    duration_sentence = f"It lasted {duration}." if incident.end > incident.start else "It covers a single sample."
    return f"{opening} {duration_sentence} {_ENDING_SENTENCES.get(incident.ending or 'recovered', '')}".rstrip()


def format_forecast(incident: Incident, knowledge: Knowledge) -> str:
    """Say what an open forecast expects, as of its latest update: `/data is full in about 9 h`."""
    name, seconds_left = incident.metrics[0].name, incident.seconds_left or 0
    resource, _, device = knowledge.about(name).resource.partition(" on ")
    if resource == "inodes":
        predicate = f"{device or 'the filesystem'} is out of inodes"
    else:
        predicate = f"{device or resource} is full" if resource else f"{name} is at its capacity"
    if seconds_left < _MIN_TIME_LEFT_SECONDS:
        return f"{predicate}, or very nearly"
    precision = SECONDS_PER_HOUR if seconds_left > 2 * SECONDS_PER_HOUR else _MIN_TIME_LEFT_SECONDS
    return f"{predicate} in about {format_duration(round(seconds_left / precision) * precision)}"


def _format_forecast_summary(incident: Incident, knowledge: Knowledge) -> str:
    metric = MetricDescription.from_attribution(incident.metrics[0], knowledge)
    if incident.end is None:
        return f"On {incident.host}, {format_forecast(incident, knowledge)}: {metric.label} is {metric.actual}."
    ending = _FORECAST_ENDING_SENTENCES.get(incident.ending or "", "Then the forecast ended.")
    return f"On {incident.host}, {metric.label} reached {metric.actual}. {ending}"


def _format_no_data_summary(incident: Incident) -> str:
    start = f"{format_local_time(incident.start, UTC)} UTC"
    affects_all_hosts = incident.host == WHOLE_FEED
    if incident.end is None and affects_all_hosts:
        return f"No host has sent data since {start}. Check whatever collects and sends the metrics."
    if incident.end is None:
        return f"{incident.host} has sent no data since {start}. The host or its exporter may be down."
    opening = "No host sent data" if affects_all_hosts else f"{incident.host} sent no data"
    if incident.ending == "gone":
        return f"{opening} after {start}, and is now taken to be gone."
    return f"{opening} for {format_incident_duration(incident)} from {start}. Then data came in again."


def _format_not_evaluated_summary(incident: Incident, cause: str) -> str:
    start, explanation = f"{format_local_time(incident.start, UTC)} UTC", get_drop_reason(cause).explanation
    if incident.end is None:
        return f"{incident.host} is reporting, but has not been evaluated since {start}. {explanation}"
    ending = "stopped sending data" if incident.ending == "gone" else "was evaluated again"
    duration = format_incident_duration(incident)
    return f"{incident.host} was not evaluated for {duration} from {start}, and then {ending}. {explanation}"


def format_headline(incidents: Sequence[Incident], hosts: Sequence[HostStatus]) -> str:
    """Summarize a scan in one line, such as `3 incidents on 2 of 10 hosts`."""
    if not any(status.warm_from for status in hosts):
        return "Too little data to evaluate"
    if not incidents:
        return "No incidents"
    affected_count = len({incident.host for incident in incidents})
    scope = hosts[0].host if len(hosts) == 1 else f"{affected_count:,} of {format_count(len(hosts), 'host')}"
    return f"{format_count(len(incidents), 'incident')} on {scope}"


def format_warm_up(hosts: Sequence[HostStatus]) -> str | None:
    """State how long the warm-up took on the hosts that completed it. Returns None if none did."""
    warm_up_seconds = [(status.warm_from - status.first).total_seconds() for status in hosts if status.warm_from]
    if not warm_up_seconds:
        return None
    shortest, longest = format_duration(min(warm_up_seconds)), format_duration(max(warm_up_seconds))
    duration = shortest if shortest == longest else f"{shortest} to {longest}"
    return f"Warm-up, not scored: the first {duration}{' of each host' if len(hosts) > 1 else ''}"


def format_warming_hosts(hosts: Sequence[HostStatus]) -> list[str]:
    """Return lines that state how many more records the hosts in warm-up need."""
    warming_hosts = [status for status in hosts if status.warm_from is None]
    lines = [_format_warming_host(status) for status in warming_hosts[:_MAX_LISTED_HOSTS]]
    if unlisted := warming_hosts[_MAX_LISTED_HOSTS:]:
        max_needed = format_count(max(status.records_needed for status in unlisted), "more record")
        lines.append(f"Also warming up: {format_count(len(unlisted), 'other host')}, needing at most {max_needed}.")
    return lines


def _format_warming_host(status: HostStatus) -> str:
    needed = format_count(status.records_needed, "more record")
    if status.interval:
        remaining_time = format_duration(status.records_needed * status.interval)
        needed += f" (about {remaining_time} at one every {format_duration(status.interval)})"
    return f"{status.host} is still warming up: it has {format_count(status.records, 'record')} and needs {needed}."
