"""Backup and restore, within and between both kinds of database."""

import os
import stat
from contextlib import closing
from pathlib import Path

import pytest

from oddhost.server.store import cursors, hosts
from oddhost.server.store.backup import create_backup
from oddhost.server.store.database import Database
from tests.server.processes import create_faulty_host, fetch_incidents, post_records


@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_restored_server_continues_like_original(serve, database_url, target, request, oddhost, tmp_path):
    (server, client), host = serve(database=database_url), create_faulty_host()
    source_options = ("--data", server.config.data, "--database", database_url)
    target_url = request.getfixturevalue("postgres").create_database() if target == "postgresql" else "sqlite:///new.db"
    target_options = ("--data", tmp_path / "new", "--database", target_url)
    token = oddhost("token", "add", "ana", *source_options).out.strip()
    post_records(client, host.to_frame(0, 20.25))
    incident_id = fetch_incidents(client)[0]["id"]
    client.post("/api/v1/verdicts", json={"incident": incident_id, "anomalous": True, "fault": "x"})
    assert oddhost("backup", "saved", *source_options).status == 0
    assert stat.S_IMODE(Path("saved").stat().st_mode) == 0o600
    assert oddhost("restore", "saved", *target_options).status == 0
    assert "not empty" in oddhost("restore", "saved", *target_options).error
    _, restored_client = serve(data=tmp_path / "new", database=target_url)
    restored_client.headers["Authorization"] = f"Bearer {token}"
    post_records(client, host.to_frame(20.25)).raise_for_status()
    post_records(restored_client, host.to_frame(20.25)).raise_for_status()
    assert fetch_incidents(restored_client) == fetch_incidents(client)
    assert len(fetch_incidents(restored_client)) >= 4
    assert restored_client.get("/api/v1/verdicts").json() == client.get("/api/v1/verdicts").json()


def test_snapshot_excludes_later_writes(database_url, tmp_path):
    with closing(Database(database_url)) as database:
        database.migrate()
        with database.begin_snapshot() as snapshot:
            hosts.list_hosts(snapshot)
            with database.begin_transaction() as connection:
                cursors.save_cursors(connection, {"later": 1})
            assert cursors.load_cursors(snapshot) == {}
        assert create_backup(database, tmp_path / "saved") == 1


def test_backup_and_restore_reject_other_files(serve, oddhost):
    data_directory = serve()[0].config.data
    assert "will not be replaced" in oddhost("backup", data_directory / "token", "--data", data_directory).error
    assert "not an oddhost backup" in oddhost("restore", data_directory / "token", "--data", "new").error
    assert [oddhost("backup", "saved", "--data", data_directory).status for _ in range(2)] == [0, 0]
    assert "another oddhost" in oddhost("restore", "saved", "--data", data_directory).error
    os.truncate("saved", 9_000)
    assert "damaged" in oddhost("restore", "saved", "--data", "new").error
