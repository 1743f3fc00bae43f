"""Forecasts in the service: beside an anomaly, across a restart, and under a verdict."""

import numpy as np

from oddhost.core.incident import VerdictInput
from oddhost.knowledge import Knowledge
from oddhost.report.serialization import serialize_incident
from oddhost.server.store.verdict_queries import get_incident_verdict
from tests.engine.test_forecasts import DISK, RAMP_START, create_host, make_ramp
from tests.server.detection.harness import list_events, list_incidents, send_live, send_records


def test_service_sends_and_ends_forecast_like_a_scan(start_service, clock):
    ramp = make_ramp(15)
    host = create_host(4, disk=lambda hours: np.where(hours < RAMP_START + 10, ramp(hours), 40))
    clock.hours = RAMP_START
    send_records(service := start_service(), host.to_frame(0, RAMP_START), backfill=True)
    send_live(service, clock, [host], RAMP_START, RAMP_START + 6.25)
    anomaly, forecast = list_incidents(service)
    assert (anomaly.kind, anomaly.end, forecast.kind, forecast.end) == ("anomaly", None, "forecast", None)
    fields = serialize_incident(forecast, Knowledge())
    assert fields["summary"] == "On web, /data is full in about 9 h: space usage on /data is 64%."
    assert (fields["kind"], fields["metrics"][0]["name"]) == ("forecast", DISK)
    assert fields["exhaustion_time"][:15] in ("2026-03-05T14:5", "2026-03-05T15:0")
    send_live(service := start_service(), clock, [host], RAMP_START + 6.25, RAMP_START + 14)
    assert list_incidents(service) == host.scan(RAMP_START + 14).incidents()
    assert sorted(change for _, _, change in list_events(service)) == ["closed", "closed", "opened", "opened"]


def test_verdict_on_forecast_leaves_anomaly_alone(start_service, clock):
    clock.hours = RAMP_START + 6
    send_records(service := start_service(), create_host(4, disk=make_ramp(15)).to_frame(0, clock.hours))
    verdict = service.label_incident(list_incidents(service)[1].id, VerdictInput(False))
    states = [(incident.kind, incident.ending, incident.anomalous) for incident in list_incidents(service)]
    assert states == [("anomaly", None, None), ("forecast", "new normal", False)]
    anomaly, forecast = list_incidents(service)
    other_verdict = service.label_incident(anomaly.id, VerdictInput(True))
    with service.database.open_connection() as connection:
        shown = [get_incident_verdict(connection, incident, clock()) for incident in (anomaly, forecast)]
    assert [stored.id for stored in shown] == [other_verdict.id, verdict.id]
    service.withdraw_verdict(verdict.id)
    assert [incident.anomalous for incident in list_incidents(service)] == [True, None]
