"""The receiver types: the request that each one gets, and the meaning of its response."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

import httpx

from oddhost.core.incident import WHOLE_FEED
from oddhost.core.text import format_iso_time
from oddhost.core.time import MICROSECONDS_PER_SECOND, from_us
from oddhost.server.notify.deadline import run_with_deadline
from oddhost.server.notify.settings import Endpoint, NotifySettings
from oddhost.server.store.outbox import Message
from oddhost.sources.tls import create_ssl_context

_REQUEST_TIMEOUT_SECONDS = 10
_RETRYABLE_CLIENT_ERRORS = (401, 408, 425, 429)  # These statuses are not caused by the message's content.
_ALERT_TTL_US = 600 * MICROSECONDS_PER_SECOND  # This is longer than a restart of the service.
_ALERT_NAMES = {
    "anomaly": "OddhostIncident",
    "no data": "OddhostNoData",
    "no feed": "OddhostNoFeed",
    "not evaluated": "OddhostNotEvaluated",
}
_MAX_HOSTS_IN_ANNOTATION = 200


class DeliveryOutcome(StrEnum):
    """The outcome of one request. FAILED is retried; REFUSED is permanent, and the message is dropped."""

    DELIVERED = "delivered"
    FAILED = "failed"
    REFUSED = "refused"


class DeliveryResult(NamedTuple):
    """The outcome of a request. `cause` is logged, so it contains neither the URL nor the response body."""

    outcome: DeliveryOutcome
    cause: str = ""


class Receiver(ABC):
    """An HTTP endpoint that messages are delivered to.

    Parameters
    ----------
    number : int
        The position among the configured endpoints of this type, from 1.
    endpoint : Endpoint
        The URL and the credentials.

    Attributes
    ----------
    type_name : str
        The prefix of `name`. It is stored in the outbox, so changing it would drop queued messages.
    receives_plans : bool
        Whether the receiver gets messages about migration plans instead of incidents.
    name : str
        The key of the receiver in the outbox, the logs and `/metrics`. It depends on `number` and not on the URL,
        so that messages that are queued for a wrong URL are delivered after the URL is corrected.
    """

    type_name: ClassVar[str]
    receives_plans: ClassVar[bool] = False

    def __init__(self, number: int, endpoint: Endpoint) -> None:
        self.name = f"{self.type_name}-{number}"
        self._url = httpx.URL(endpoint.url.get_secret_value())
        self._client = httpx.Client(
            headers={key: value.get_secret_value() for key, value in endpoint.headers.items()},
            auth=(endpoint.username, endpoint.password.get_secret_value()) if endpoint.username else None,
            verify=create_ssl_context(endpoint.ca_file),
            timeout=_REQUEST_TIMEOUT_SECONDS,
            limits=httpx.Limits(max_keepalive_connections=0),  # `run_with_deadline` sees only new connections.
        )

    @abstractmethod
    def send_message(self, message: Message, now_us: int) -> DeliveryResult:
        """Make one attempt to deliver `message`."""

    def close(self) -> None:
        """Close the HTTP connections."""
        self._client.close()

    def _post_json(self, body: Any, headers: dict[str, str] | None = None) -> DeliveryResult:
        def send_request(extensions: dict[str, Any]) -> httpx.Response:
            with self._client.stream("POST", self._url, json=body, headers=headers, extensions=extensions) as response:
                return response  # The status is the result, so the body is never read.

        try:
            response = run_with_deadline(send_request, _REQUEST_TIMEOUT_SECONDS)
        except httpx.HTTPError as error:
            cause = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
            return DeliveryResult(DeliveryOutcome.FAILED, cause)
        if response.is_success:
            return DeliveryResult(DeliveryOutcome.DELIVERED)
        status = response.status_code
        is_permanent = response.is_client_error and status not in _RETRYABLE_CLIENT_ERRORS
        outcome = DeliveryOutcome.REFUSED if is_permanent else DeliveryOutcome.FAILED
        return DeliveryResult(outcome, f"HTTP status {status}")


class ExpiringReceiver(Receiver):
    """A receiver whose alerts expire unless they are sent again periodically."""

    @abstractmethod
    def resend_messages(self, messages: Sequence[Message], now_us: int) -> DeliveryResult:
        """Make one attempt to renew the firing `messages`."""


class WebhookReceiver(Receiver):
    """A webhook that gets each incident message unchanged."""

    type_name = "webhook"

    def send_message(self, message: Message, now_us: int) -> DeliveryResult:
        return self._post_json(message, {"Idempotency-Key": message["id"]})


class PlanWebhookReceiver(WebhookReceiver):
    """A webhook of the `[placement]` table."""

    type_name = "placement"
    receives_plans = True


class AlertmanagerReceiver(ExpiringReceiver):
    """One Alertmanager replica."""

    type_name = "alertmanager"

    def __init__(self, number: int, endpoint: Endpoint) -> None:
        super().__init__(number, endpoint)
        prefix = self._url.path.rstrip("/").removesuffix("/api/v2/alerts")
        self._url = self._url.copy_with(path=f"{prefix}/api/v2/alerts")

    def send_message(self, message: Message, now_us: int) -> DeliveryResult:
        alerts = [_build_alert(message, now_us)]
        if message["escalated"] and message["status"] == "firing":
            # Severity is a label, so the warning is a separate alert that must be resolved.
            alerts.append(_build_alert(message | {"severity": "warning", "status": "resolved"}, now_us))
        return self._post_json(alerts)

    def resend_messages(self, messages: Sequence[Message], now_us: int) -> DeliveryResult:
        return self._post_json([_build_alert(message, now_us) for message in messages])


INCIDENT_RECEIVER_TYPES: tuple[type[Receiver], ...] = (AlertmanagerReceiver, WebhookReceiver)
"""The endpoints of each type are in the field of `NotifySettings` that its `type_name` names."""


def create_receivers(settings: NotifySettings, plan_webhooks: Sequence[Endpoint] | None) -> list[Receiver]:
    """Create a receiver for each configured endpoint."""
    configured: list[tuple[type[Receiver], Sequence[Endpoint] | None]] = [
        (receiver_type, getattr(settings, receiver_type.type_name)) for receiver_type in INCIDENT_RECEIVER_TYPES
    ]
    configured.append((PlanWebhookReceiver, plan_webhooks))
    return [
        receiver_type(number, endpoint)
        for receiver_type, endpoints in configured
        for number, endpoint in enumerate(endpoints or (), 1)
    ]


def _build_alert(message: Message, now_us: int) -> dict[str, Any]:
    """Convert `message` to an alert. Labels identify an alert, so every value that can change is an annotation."""
    hosts, incident = message["hosts"], message["incident"]
    labels = {
        "alertname": _ALERT_NAMES[message["kind"]],
        "notification": message["notification"],
        "severity": message["severity"],
        "scope": "fleet" if message["fleet_wide"] or hosts == [WHOLE_FEED] else "host",
    }
    annotations = {
        "summary": message["title"],
        "description": message["summary"],
        "url": message["url"],
        "fault": incident["fault"] or "",
        "metrics": ", ".join(metric["name"] for metric in incident["metrics"]),
        "hosts": ", ".join(hosts[:_MAX_HOSTS_IN_ANNOTATION]) + (", ..." if hosts[_MAX_HOSTS_IN_ANNOTATION:] else ""),
    }
    return {
        "labels": labels | ({"host": hosts[0]} if labels["scope"] == "host" else {}),
        "annotations": {name: text for name, text in annotations.items() if text},
        "startsAt": message["start"],
        "endsAt": format_iso_time(from_us(now_us + (_ALERT_TTL_US if message["status"] == "firing" else 0))),
        "generatorURL": str(httpx.URL(message["url"])),
    }
