"""Conversion of a detector's state to the public types."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from oddhost.core.incident import HostStatus, Incident
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US, from_us
from oddhost.engine import parameters as params

if TYPE_CHECKING:
    from oddhost.engine.detector import HostDetector
    from oddhost.engine.feedback.store import FeedbackRecord
    from oddhost.engine.incidents.record import IncidentRecord


def to_incidents(
    host: str, records: Sequence[IncidentRecord], feedback: list[FeedbackRecord], fault_names: set[str]
) -> list[Incident]:
    """Combine each of a host's incident records with the latest verdict that overlaps it.

    A learned fault name applies only while it is among `fault_names`.
    """
    anomalies = sorted((record for record in records if record.exhaustion_us is None), key=lambda item: item.start_us)
    # A reopened incident may contain later ones.
    ends_us, verdicts = list(accumulate((record.end_us for record in anomalies), max)), {}
    for verdict in feedback:
        if verdict.forecast_id:
            verdicts[verdict.forecast_id] = verdict
            continue
        index = bisect_left(ends_us, verdict.start_us)
        while index < len(anomalies) and anomalies[index].start_us <= verdict.end_us:
            if verdict.applies_to(anomalies[index]):
                verdicts[anomalies[index].id] = verdict
            index += 1
    return [_to_incident(host, record, verdicts.get(record.id), fault_names) for record in records]


def _to_incident(host: str, record: IncidentRecord, verdict: FeedbackRecord | None, fault_names: set[str]) -> Incident:
    inferred_fault = record.learned_fault if record.learned_fault in fault_names else record.subsystem
    return Incident(
        id=record.id,
        host=host,
        start=from_us(record.start_us),
        end=from_us(record.end_us) if record.ending else None,
        severity="critical" if record.is_critical else "warning",
        fault=(verdict and verdict.fault) or inferred_fault,
        metrics=record.attributions,
        score=record.score,
        ending=record.ending,
        anomalous=verdict.anomalous if verdict else None,
        exhaustion_time=None if record.exhaustion_us is None else from_us(record.exhaustion_us),
        seconds_left=None
        if record.exhaustion_us is None
        else max(record.exhaustion_us - record.end_us, 0) / MICROSECONDS_PER_SECOND,
    )


def to_host_status(detector: HostDetector) -> HostStatus:
    """Describe a detector that has evaluated at least one record."""
    host = detector.host
    clock = host.clock
    record_count, first_us, last_us, warm_from_us = (
        clock.record_count,
        clock.first_us,
        clock.last_us,
        clock.warm_from_us,
    )
    interval, records_needed = clock.interval if record_count > 1 else None, 0
    if warm_from_us == NEVER_US:
        seconds_left = params.WARM_UP_SECONDS - (last_us - first_us) / MICROSECONDS_PER_SECOND
        records_needed = max(
            params.WARM_UP_RECORDS + 1 - record_count, math.ceil(seconds_left / interval) if interval else 0
        )
    return HostStatus(
        host=detector.name,
        first=from_us(first_us),
        last=from_us(last_us),
        records=record_count,
        metrics=len(detector.registry.names),
        interval=interval,
        warm_from=None if warm_from_us == NEVER_US else from_us(warm_from_us),
        records_needed=records_needed,
        stale_records=clock.stale_count,
        bad_values=host.validity.invalid_value_count,
        untracked_values=host.validity.untracked_value_count,
        misdated_records=clock.misdated_count,
    )
