"""Conversion of incidents, verdicts and suggestions to and from the JSON shapes in `oddhost.report.schemas`."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar, cast

from oddhost.core.incident import Incident, MetricAttribution, Suggestion, Verdict
from oddhost.core.text import format_iso_time
from oddhost.knowledge import Knowledge
from oddhost.report import schemas
from oddhost.report.wording import format_summary

_T = TypeVar("_T")


def serialize_incident(incident: Incident, knowledge: Knowledge) -> schemas.Incident:
    """Convert `incident` to JSON. `knowledge` supplies the metrics' units, and their labels for the summary."""
    fields: schemas.Incident = {
        "id": incident.id,
        "host": incident.host,
        "start": format_iso_time(incident.start),
        "end": format_iso_time(incident.end) if incident.end else None,
        "severity": incident.severity,
        "fault": incident.fault,
        "score": _serialize_number(incident.score),
        "ending": incident.ending,
        "anomalous": incident.anomalous,
        "summary": format_summary(incident, knowledge),
        "metrics": [_serialize_attribution(attribution, knowledge) for attribution in incident.metrics],
    }
    fields["kind"] = incident.kind
    fields["exhaustion_time"] = format_iso_time(incident.exhaustion_time) if incident.exhaustion_time else None
    if incident.cause is not None:
        fields["cause"] = incident.cause
    return fields


def serialize_verdict(verdict: Verdict) -> schemas.Verdict:
    """Convert `verdict` to JSON."""
    return {
        "id": verdict.id,
        "host": verdict.host,
        "start": format_iso_time(verdict.start),
        "end": format_iso_time(verdict.end),
        "anomalous": verdict.anomalous,
        "fault": verdict.fault,
        "author": verdict.author,
    }


def serialize_suggestion(suggestion: Suggestion) -> schemas.Suggestion:
    """Convert `suggestion` to JSON."""
    return {
        "host": suggestion.host,
        "start": format_iso_time(suggestion.start),
        "end": format_iso_time(suggestion.end),
        "closeness": suggestion.closeness,
        "metrics": list(suggestion.metrics),
    }


def parse_incident(value: object) -> Incident:
    """Convert decoded JSON to an incident, ignoring unknown fields. Raises ValueError for any other shape.

    A null score becomes infinity, and a metric with a null actual or expected value is omitted.
    """
    fields = _validate(schemas.Incident, value)
    score = math.inf if fields["score"] is None else fields["score"]
    metrics = [metric for metric in fields["metrics"] if None not in (metric["actual"], metric["expected"])]
    return _build_dataclass(Incident, {**fields, "score": score, "metrics": metrics})


def parse_verdict(value: object) -> Verdict:
    """Convert decoded JSON to a verdict, ignoring unknown fields. Raises ValueError for any other shape."""
    return _build_dataclass(Verdict, {**_validate(schemas.Verdict, value)})


def parse_suggestion(value: object) -> Suggestion:
    """Convert decoded JSON to a suggestion, ignoring unknown fields. Raises ValueError for any other shape."""
    return _build_dataclass(Suggestion, {**_validate(schemas.Suggestion, value)})


def _serialize_attribution(attribution: MetricAttribution, knowledge: Knowledge) -> schemas.Blame:
    fields: schemas.Blame = {
        "name": attribution.name,
        "actual": _serialize_number(attribution.actual),
        "expected": _serialize_number(attribution.expected),
        "unit": knowledge.about(attribution.name).unit or None,
        "rate": attribution.rate,
        "gradual": attribution.gradual,
    }
    if attribution.stuck:
        fields["stuck"] = True
    return fields


def _serialize_number(value: float) -> float | None:
    """Map NaN and infinity, which JSON cannot represent, to None."""
    return float(value) if math.isfinite(value) else None


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except OverflowError:
        raise ValueError(f"time {text!r} is out of range") from None


def _build_dataclass(dataclass_type: type[_T], fields: dict[str, Any]) -> _T:
    """Build `dataclass_type` from JSON fields that match their schema. This also checks values such as severity."""
    times = {
        name: _parse_time(fields[name]) for name in ("start", "end", "exhaustion_time") if fields.get(name) is not None
    }
    return _validate(dataclass_type, fields | times, strict=False)


def _validate(target_type: type[_T], value: object, *, strict: bool = True) -> _T:
    return cast("_T", _get_validator(cast("Any", target_type))(value, strict=strict))


@cache
def _get_validator(target_type: Any) -> Callable[..., Any]:
    # Imported here so that a scan, which only serializes, does not load Pydantic.
    from pydantic import TypeAdapter

    return TypeAdapter(target_type).validate_python
