"""A damaged row of the `incidents` table is skipped, and its error names it."""

from dataclasses import replace

import pytest
from sqlalchemy import create_engine

from oddhost import OddhostError
from oddhost.engine.serialization import dump_feedback, dump_incident
from oddhost.server.store import incidents, schema
from tests.engine.synthetic import HOST_PROFILES, SyntheticHost, give_verdict


@pytest.fixture(scope="module")
def engine():
    host = SyntheticHost(HOST_PROFILES[2], 3)
    fault = host.inject_offset("m1", 50, 3, 30)
    give_verdict(monitor := host.scan(), fault, anomalous=True)
    return monitor.engine


@pytest.mark.parametrize("damage", ["wrong shape", "wrong kind", "truncated"])
def test_damaged_incident_is_skipped_and_its_error_names_its_id(engine, damage):
    record = engine.get_incident_records("web")[-1]
    blobs = {
        "wrong shape": dump_incident(replace(record, values=record.values[1:])),
        "wrong kind": dump_feedback(engine.feedback[0]),
        "truncated": dump_incident(record)[:-9],
    }
    (incident,) = engine.to_incidents("web", [record])
    row = incidents.incident_to_row(replace(incident, fault="leak"), record, backfilled=False)
    with create_engine("sqlite://").begin() as connection:
        schema.metadata.create_all(connection)
        connection.execute(schema.incidents.insert().values(row | {"episode": blobs[damage]}))
        assert incidents.get_incident_record(connection, incident.id) is None
        assert incidents.list_ended_records(connection, "web", 0, record.end_us) == []
        assert list(incidents.iter_records(connection)) == []
        incidents.reset_fault_names(connection, {"leak"})
        assert incidents.get_incident(connection, incident.id).fault is None
    with pytest.raises(OddhostError, match=f"the stored incident {incident.id} is damaged"):
        incidents.decode_record(incident.id, blobs[damage])
