"""What each release stored still opens. scripts/create_release_fixtures.py adds a release's directory."""

import json
import lzma
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import polars as pl
import pytest

from oddhost import Monitor
from oddhost.core.time import to_us
from oddhost.server.detection.local_service import LocalDetectionService
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.store import plans, schema, silences
from oddhost.server.store.backup import restore_backup
from oddhost.server.store.database import Database
from tests.server.detection import harness


class Release:
    def __init__(self, directory):
        self.directory, self.expected = directory, json.loads((directory / "expected.json").read_text())
        self.further = pl.read_parquet(directory / "further.parquet")

    def extract(self, name, path):
        path.write_bytes(lzma.decompress((self.directory / f"{name}.xz").read_bytes()))
        return path


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda directory: directory.name)
def release(request):
    return Release(request.param)


def assert_same(items, recorded):
    """A later release may add fields."""
    plain = json.loads(json.dumps([asdict(item) for item in items], default=str))
    assert select_recorded_keys(plain, recorded) == recorded


def select_recorded_keys(value, recorded):
    if isinstance(recorded, dict):
        return {key: select_recorded_keys(value[key], item) for key, item in recorded.items()}
    if isinstance(recorded, list):
        return [select_recorded_keys(*pair) for pair in zip(value, recorded, strict=True)]
    return value


def assert_continued(incidents, recorded, further_fault):
    """The open incident has ended, and the further fault has the name that a verdict of the release gave."""
    *old, new = incidents
    assert [incident.id for incident in old] == [incident["id"] for incident in recorded]
    assert recorded[-1]["end"] is None
    assert old[-1].end is not None
    assert {"host": new.host, "start": str(new.start), "fault": new.fault} == further_fault


def test_saved_state_opens_whole_and_continues(release, tmp_path):
    monitor, expected = Monitor.load(release.extract("state", tmp_path / "state")), release.expected["state"]
    assert_same(monitor.hosts(), expected["hosts"])
    assert_same(monitor.incidents(), expected["incidents"])
    assert_same(monitor.verdicts(), expected["verdicts"])
    assert all(monitor.traces(incident) for incident in monitor.incidents())
    monitor.observe(release.further)
    assert_continued(monitor.incidents(), expected["incidents"], release.expected["further_fault"])


def test_database_migrates_and_serves(release, tmp_path, serve):
    expected = release.expected["database"]
    _, client = serve(database=f"sqlite:///{release.extract('database', tmp_path / 'old.db')}")
    client.headers["Authorization"] = f"Bearer {expected['token']}"

    def list_values(kind, key):
        return {item[key] for item in client.get(f"/api/v1/{kind}").raise_for_status().json()[kind]}

    assert list_values("hosts", "name") == set(expected["hosts"])
    assert list_values("verdicts", "id") == {verdict["id"] for verdict in expected["verdicts"]}
    for incident in expected["incidents"]:
        assert client.get(f"/api/v1/incidents/{incident['id']}").raise_for_status().json()["fault"] == incident["fault"]


def test_backup_restores_whole_and_continues(release, database_url, tmp_path, caplog):
    expected = release.expected["database"]
    with closing(Database(database_url)) as database:
        database.migrate()
        restore_backup(database, release.extract("backup", tmp_path / "backup"), tmp_path)
        with database.open_connection() as connection:
            for name, count in expected["rows"].items():
                assert len(connection.execute(schema.metadata.tables[name].select()).all()) == count, name
            assert plans.get_plan(connection, 1).plan.to_json().items() >= expected["plan"].items()
            assert len(silences.list_silences(connection, 0)) == expected["rows"]["silences"]
        service = LocalDetectionService(database, ServiceOptions(), clock=lambda: to_us(release.further["time"].max()))
        service.start()
        try:
            assert_same(harness.list_incidents(service), expected["incidents"])
            harness.send_records(service, release.further, backfill=True)
            assert_continued(harness.list_incidents(service), expected["incidents"], release.expected["further_fault"])
        finally:
            service.stop()
    assert expected["rows"]["checkpoints"] == len(expected["hosts"])
    assert "damaged" not in caplog.text  # or the hosts would have been retrained from their records
