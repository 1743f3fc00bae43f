import json
import math

import pytest

from oddhost.core.incident import MetricAttribution, Suggestion, Verdict
from oddhost.knowledge import Knowledge
from oddhost.report.serialization import (
    parse_incident,
    parse_suggestion,
    parse_verdict,
    serialize_incident,
    serialize_suggestion,
    serialize_verdict,
)
from tests.report.examples import get_time_at_minute, make_incident

START, END = get_time_at_minute(1), get_time_at_minute(2)


def copy_through_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


def test_non_finite_numbers_become_null():
    incident = make_incident(end=None, score=math.inf, metrics=(MetricAttribution("load", 1.0, math.nan),))
    value = copy_through_json(serialize_incident(incident, Knowledge()))
    assert (value["start"], value["end"]) == ("2026-03-02T02:30:00Z", None)
    assert (value["metrics"][0]["actual"], value["metrics"][0]["expected"]) == (1.0, None)
    assert parse_incident(value) == make_incident(end=None, score=math.inf, metrics=())


@pytest.mark.parametrize(
    ("original", "serialize", "parse"),
    [
        (make_incident(), lambda incident: serialize_incident(incident, Knowledge()), parse_incident),
        (Verdict("id", "web-1", START, END, True, "leak", None), serialize_verdict, parse_verdict),
        (Suggestion("web-1", START, END, 0.5, ("load",)), serialize_suggestion, parse_suggestion),
    ],
)
def test_parse_inverts_serialize_and_ignores_unknown_fields(original, serialize, parse):
    assert parse(copy_through_json(serialize(original)) | {"added_later": 1}) == original


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"severity": "fatal"}, "severity"),
        ({"score": "4"}, "score"),
        ({"anomalous": 1}, "anomalous"),
        ({"metrics": [{"name": "load"}]}, "actual"),
        ({"start": 0}, "start"),
        ({"start": "noon"}, "noon"),
        ({"start": "0001-01-01T00:00:00+01:00"}, "out of range"),
    ],
)
def test_parse_incident_rejects_invalid_field(changes, cause):
    with pytest.raises(ValueError, match=cause):
        parse_incident(serialize_incident(make_incident(), Knowledge()) | changes)
