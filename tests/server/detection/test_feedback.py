"""Verdicts in the service: old time ranges, fault names and restarts."""

import pytest

from oddhost import OddhostError
from oddhost.core.incident import VerdictInput
from oddhost.core.time import to_us
from oddhost.server.store import records
from tests.engine.synthetic import HOST_PROFILES, SyntheticHost, get_start_hours, to_datetime
from tests.server.detection.harness import label_hours, list_events, list_incidents, send_live, send_records


def list_faults(service):
    return [incident.fault for incident in list_incidents(service)]


def test_verdict_on_old_range_uses_stored_records_and_can_be_withdrawn_after_restart(start_service):
    host = SyntheticHost(HOST_PROFILES[0], 12)
    spans = [host.inject_offset("m0 m1 m2", hour, 1, 2) for hour in (70, 101, 132, 270)]
    service = start_service()
    send_records(service, host.to_frame(0, 260))
    verdicts = [label_hours(service, span, True, "bad cache") for span in spans[:3]]
    service = start_service()
    send_records(service, host.to_frame(260))
    assert list_faults(service) == ["bad cache"]
    for verdict in verdicts:
        service.withdraw_verdict(verdict.id)
    assert list_faults(service) == [None]
    with pytest.raises(OddhostError, match="no verdict"):
        service.withdraw_verdict(verdicts[0].id)


def test_verdict_on_old_range_replays_six_hour_lead_in(start_service, monkeypatch):
    service, start_times_us, read_frame = start_service(), [], records.read_frame
    send_records(service, SyntheticHost(HOST_PROFILES[0], 12).to_frame())

    def record_start_time(connection, host, start_us, end_us):
        start_times_us.append(start_us)
        return read_frame(connection, host, start_us, end_us)

    monkeypatch.setattr(records, "read_frame", record_start_time)
    label_hours(service, (30, 31), anomalous=False)
    assert start_times_us == [to_us(to_datetime(24))]


def test_fault_name_is_removed_and_restored_with_its_only_verdict(start_service):
    host, service = SyntheticHost(HOST_PROFILES[1], 8), start_service()
    first_span, _ = (host.inject_offset("m0 m1", hour, 1, 30) for hour in (100, 150))
    send_records(service, host.to_frame(0, 120))
    earlier_verdict = label_hours(service, first_span, True, "cache")
    send_records(service, host.to_frame(120))
    assert list_faults(service) == ["cache", "cache"]
    later_verdict = label_hours(service, first_span, True, "restore")
    assert list_faults(service) == ["restore", None]
    service.withdraw_verdict(later_verdict.id)
    assert list_faults(service) == ["cache", "cache"]
    service.withdraw_verdict(earlier_verdict.id)
    assert list_faults(service) == [None, None]
    label_hours(service, first_span, True, "cache")
    assert list_faults(service) == ["cache", "cache"]


def test_suppression_rule_from_new_normal_survives_restart(start_service):
    host, service = SyntheticHost(HOST_PROFILES[1], 25), start_service()
    host.inject_offset("m0", 200, 2, 30)
    host.inject_offset("m0", 550, 2, 30)
    send_records(service, host.to_frame(0, 201))
    label_hours(service, (200, 201), anomalous=False)
    send_records(service, host.to_frame(201, 500))
    service = start_service()
    send_records(service, host.to_frame(500))
    assert get_start_hours(list_incidents(service)) == [200]


@pytest.mark.parametrize("correction", ["withdrawal", "confirmation"])
@pytest.mark.parametrize(("undo_hour", "incident_count"), [(81, 1), (84, 1), (87, 2)])
def test_undone_dismissal_reopens_stored_incident(start_service, clock, correction, undo_hour, incident_count):
    host, service = SyntheticHost(HOST_PROFILES[1], 4), start_service()
    host.inject_offset("m0", 80, 10, 30)
    host.inject_offset("m0", 86, 4, 90)
    send_live(service, clock, [host], 0, 79, step=79)
    send_live(service, clock, [host], 79, 81, step=1)
    (incident,) = list_incidents(service)
    verdict = service.label_incident(incident.id, VerdictInput(False))
    send_live(service, clock, [host], 81, undo_hour, step=1)
    assert len(list_incidents(service)) == incident_count
    service = start_service()
    if correction == "withdrawal":
        service.withdraw_verdict(verdict.id)
    else:
        service.label_incident(incident.id, VerdictInput(True))
    assert [(item.id, item.start, item.end) for item in list_incidents(service)] == [
        (incident.id, incident.start, None)
    ]
    service = start_service()
    send_live(service, clock, [host], undo_hour, 93, step=1)
    assert [(item.id, item.ending) for item in list_incidents(service)] == [(incident.id, "recovered")]
    assert [change for _, _, change in list_events(service)] == ["opened", "reopened", "closed"]
