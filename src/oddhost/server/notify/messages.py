"""The content of notification messages. A webhook receives a message unchanged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from oddhost.core.incident import WHOLE_FEED, Incident
from oddhost.core.text import format_count, format_iso_time, join_truncated
from oddhost.core.time import from_us
from oddhost.knowledge import Knowledge
from oddhost.report.serialization import serialize_incident
from oddhost.report.wording import format_summary, format_title
from oddhost.server.store.outbox import Message

_MAX_HOSTS_IN_SUMMARY = 10


@dataclass(frozen=True)
class MessageBuilder:
    """Builds the successive messages of a notification.

    Attributes
    ----------
    console_url : str
        The prefix of links to incidents.
    knowledge : Knowledge
        The metric metadata for summaries.
    """

    console_url: str
    knowledge: Knowledge

    def build_firing(self, notification_id: str, kind: str, incidents: Sequence[Incident], now_us: int) -> Message:
        """Build the first message of a notification, for one incident or for one event on many hosts."""
        return {
            "id": f"{notification_id}-1",
            "notification": notification_id,
            "revision": 1,
            "status": "firing",
            "kind": kind,
            "fleet_wide": len(incidents) > 1,
            "severity": _get_max_severity(incidents),
            "escalated": False,
            # A host's clock may be ahead, and Alertmanager rejects an alert that ends before it starts.
            "start": format_iso_time(min(from_us(now_us), *(incident.start for incident in incidents))),
            "time": format_iso_time(from_us(now_us)),
            **self._describe_incidents(incidents),
        }

    def build_update(self, previous: Message, incidents: Sequence[Incident], now_us: int) -> Message:
        """Build the message that follows `previous` when hosts join, or when a warning becomes critical."""
        message = self._build_revision(previous, incidents, now_us)
        if previous["severity"] != "critical" and _get_max_severity(incidents) == "critical":
            message |= {"severity": "critical", "escalated": True}
        return message

    def build_resolved(self, previous: Message, incidents: Sequence[Incident], now_us: int) -> Message:
        """Build the message that follows `previous` when all its incidents have ended."""
        return self._build_revision(previous, incidents, now_us) | {"status": "resolved"}

    def _build_revision(self, previous: Message, incidents: Sequence[Incident], now_us: int) -> Message:
        revision = previous["revision"] + 1
        message = previous | {
            "id": f"{previous['notification']}-{revision}",
            "revision": revision,
            "time": format_iso_time(from_us(now_us)),
        }
        # Retention may have deleted the incidents.
        return message | self._describe_incidents(incidents) if incidents else message

    def _describe_incidents(self, incidents: Sequence[Incident]) -> Message:
        hosts = sorted({incident.host for incident in incidents})
        titles = {incident.id: format_title(incident, self.knowledge) for incident in incidents}
        title = Counter(titles.values()).most_common(1)[0][0]
        example = max(
            (incident for incident in incidents if titles[incident.id] == title), key=lambda incident: incident.score
        )
        summary = format_summary(example, self.knowledge)
        if len(hosts) > 1:
            title = f"{title} on {format_count(len(hosts), 'host')}"
            host_list = join_truncated(hosts, _MAX_HOSTS_IN_SUMMARY)
            summary = f"Most hosts had an incident at once: {host_list}. For example: {summary}"
        elif example.host != WHOLE_FEED:
            title = f"{title} on {example.host}"
        return {
            "title": title,
            "summary": summary,
            "url": self._build_url(example),
            "hosts": hosts,
            "incident": serialize_incident(example, self.knowledge),
            "incidents": [
                {"id": incident.id, "host": incident.host, "url": self._build_url(incident)} for incident in incidents
            ],
        }

    def _build_url(self, incident: Incident) -> str:
        return f"{self.console_url}/incidents/{incident.id}"


def _get_max_severity(incidents: Sequence[Incident]) -> str:
    return "critical" if any(incident.severity == "critical" for incident in incidents) else "warning"
