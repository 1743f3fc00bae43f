"""The reasons for which the service drops values or does not evaluate them, each with its cause and remedy."""

from typing import NamedTuple


class DropReason(NamedTuple):
    """The description of a drop reason.

    Attributes
    ----------
    explanation : str
        The cause and the remedy, for users.
    is_harmless : bool, default=False
        Whether the drop is expected in normal operation, so that it is not shown or logged as a warning.
    is_host_activity : bool, default=True
        Whether such values show that their host's metrics are still being sent.
    """

    explanation: str
    is_harmless: bool = False
    is_host_activity: bool = True


DROP_REASONS = {
    "ambiguous_host": DropReason(
        "A result of prometheus.queries fits several machines with this host label, and was not stored. "
        "Keep the labels that tell them apart in the query's result."
    ),
    "bad_name": DropReason(
        "A host or metric name is empty, too long or not valid text, so its values were not stored. "
        "Rename it at the sender."
    ),
    "bad_time": DropReason("The values are dated before 1970, and were not stored. Check the sender's timestamps."),
    "conflict": DropReason(
        "A different value was already stored for the same metric and time, and was kept. "
        "Check whether two machines send under one host name."
    ),
    "conflicting_senders": DropReason(
        "Several processes or machines send the same counter with identical resource attributes. "
        "Give each its own host.name or service.instance.id."
    ),
    "duplicate": DropReason(
        "These values had already been received, as after a retry or from a second replica. "
        "Nothing is lost. If a host sends nothing else, check that its timestamps advance.",
        is_harmless=True,
    ),
    "engine_error": DropReason(
        "The detector failed on these values. They are stored, but were not evaluated. "
        "The server's log has the error; please report it."
    ),
    "future": DropReason(
        "The values are dated more than five minutes ahead of the server's clock, and were not stored. "
        "Check the clocks and the time zones of the sender and the server."
    ),
    "histogram": DropReason(
        "Histograms and summaries are not supported, and were not stored. To use one, send a gauge derived from it.",
        is_harmless=True,
        is_host_activity=False,
    ),
    "impossible_value": DropReason(
        "The values are outside their metric's valid range, and were treated as missing. "
        "Check the sender's units, or correct the range in metrics_file."
    ),
    "incomplete_scrape": DropReason(
        "Samples arrived after the rest of their scrape was evaluated, and their metric cannot be computed from "
        "them alone. Raise grace_seconds, or reduce the sender's delay."
    ),
    "labels_too_large": DropReason(
        "The labels of a series exceed the size limit, so it was not stored. Remove labels at the sender."
    ),
    "late": DropReason(
        "The values arrived after later records had been evaluated. They are stored and charted, but were not "
        "evaluated. If this recurs, check the sender's clock or raise grace_seconds."
    ),
    "no_host": DropReason(
        "The data has no host name, and was not stored. For the OpenTelemetry Collector, add the resourcedetection "
        "processor with the system detector; for an SDK, set host.name; for remote write, send the host label."
    ),
    "no_rate": DropReason(
        "A scrape gave no value, as the first one of a counter and one after its reset do. If this lasts, check that "
        "only one machine sends these series.",
        is_harmless=True,
    ),
    "no_time": DropReason("A sample has no valid timestamp, and was not stored. Set the time at the sender."),
    "no_values": DropReason(
        "Every value of a record is null or NaN, so there was nothing to evaluate. Check the host's exporter."
    ),
    "not_stored": DropReason("The database rejected these values. The server's log has the error; please report it."),
    "too_many_hosts": DropReason(
        "The service has reached max_hosts, so the values of a further host were not stored. A JSON request with "
        "such a host is refused as a whole. Raise max_hosts, or send fewer hosts."
    ),
    "too_many_metrics": DropReason(
        "The host has reached max_metrics, so its further metrics are not evaluated. "
        "Raise max_metrics, or send fewer metrics."
    ),
    "too_many_series": DropReason(
        "The limit on series was reached, so further series were not stored. "
        "Send fewer series, or raise push.max_series."
    ),
    "too_old": DropReason(
        "The values are older than the host's retention period, and were not stored. "
        "Check the sender's clock, or raise keep_records_days."
    ),
    "unmapped": DropReason(
        "Remote write sent samples of an instance of which no series is from node_exporter or matches push.keep, "
        "so they were not stored. To monitor it, scrape node_exporter or add its metrics to push.keep.",
        is_harmless=True,  # every application target of an ordinary Prometheus is such an instance
        is_host_activity=False,
    ),
}
"""By the name that the API and `/metrics` use, which is also stored."""

_UNKNOWN_REASON = DropReason("The values were dropped or not evaluated. See the server's log.")


def get_drop_reason(name: str) -> DropReason:
    """Return the description of the reason `name`, or a generic one if this release does not know it."""
    return DROP_REASONS.get(name, _UNKNOWN_REASON)
