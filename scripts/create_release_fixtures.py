"""Write a saved state and a database of this release in tests/releases/, for every later release to open.

Run it once for each release, as `python -m scripts.create_release_fixtures`. It replaces nothing.
"""

import json
import lzma
import sqlite3
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from oddhost import Monitor
from oddhost.core.incident import VerdictInput
from oddhost.placement.plan import MigrationPlan, PlannedMove
from oddhost.server.detection.local_service import LocalDetectionService
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.store import plans, silences, tokens
from oddhost.server.store.backup import create_backup
from oddhost.server.store.database import Database
from oddhost.server.store.schema import metadata
from tests.engine.synthetic import HostProfile, SyntheticHost, to_datetime
from tests.server.detection import harness

RELEASES = Path(__file__).parent.parent / "tests" / "releases"
VERDICT_HOUR, SAVED_HOUR, FURTHER_FAULT_HOUR = 50, 60, 70
VERDICTS = [
    ("web", to_datetime(30), to_datetime(31), VerdictInput(True, "cache stampede", "operator")),
    ("web", to_datetime(40), to_datetime(41), VerdictInput(False)),
    ("db", to_datetime(45), to_datetime(46), VerdictInput(True)),
]


def generate_records(start: float, end: float) -> pl.DataFrame:
    web, db = SyntheticHost(HostProfile(1, 300, 3, 1), 3, "web"), SyntheticHost(HostProfile(2, 300, 2, 1), 3, "db")
    web.inject_offset("m0 m1", 30, 1, 30)
    web.inject_offset("m2", 40, 1, 30)
    db.inject_offset("m0", 45, 1, 30)
    db.inject_offset("m1", SAVED_HOUR - 1, 2, 30)
    web.inject_offset("m0 m1", FURTHER_FAULT_HOUR, 1, 30)
    return pl.concat([web.to_frame(start, end), db.to_frame(start, end)], how="diagonal")


def write_state(path: Path) -> dict[str, object]:
    monitor = Monitor(timezone="Europe/Berlin", mute="unused*")
    monitor.observe(generate_records(0, VERDICT_HOUR))
    for host, start, end, verdict in VERDICTS:
        monitor.verdict(host, start, end, verdict.anomalous, verdict.fault, author=verdict.author)
    monitor.observe(generate_records(VERDICT_HOUR, SAVED_HOUR))
    monitor.save(path)
    return {part: [asdict(item) for item in getattr(monitor, part)()] for part in ("hosts", "incidents", "verdicts")}


def write_database(path: Path, backup: Path) -> dict[str, object]:
    clock = harness.FakeClock()
    with closing(Database.from_file(path)) as database:
        database.migrate()
        service = LocalDetectionService(database, ServiceOptions(), clock=clock, monotonic_clock=clock)
        service.start()
        try:
            clock.hours = VERDICT_HOUR
            harness.send_records(service, generate_records(0, VERDICT_HOUR), backfill=True)
            verdicts = [service.label_range(*verdict) for verdict in VERDICTS]
            clock.hours = SAVED_HOUR
            harness.send_records(service, generate_records(VERDICT_HOUR, SAVED_HOUR), backfill=True)
        finally:
            service.stop()
        incidents, now_us = harness.list_incidents(service), clock()
        plan = MigrationPlan(
            "db", "evacuate", "It is failing.", (PlannedMove("vm-1", "db", "web", "It has room."),), {}, "0" * 12
        )
        with database.begin_transaction() as connection:
            silences.add_silence(connection, "lab-*", (now_us, 2 * now_us), True, "operator", "Being rebuilt", now_us)
            token = tokens.create_token(connection, tokens.Principal("fixture", "operator"), now_us)
            plans.insert_log_entry(
                connection, plans.insert_plan(connection, plan, incidents[-1].id, now_us), "oddhost", "Made", now_us
            )
        create_backup(database, backup)
        rows = {name: len(harness.fetch_rows(service, table.select())) for name, table in metadata.tables.items()}
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")
    return {
        "hosts": ["db", "web"],
        "incidents": [asdict(incident) for incident in incidents],
        "verdicts": [asdict(verdict) for verdict in verdicts],
        "token": token,
        "plan": plan.to_json(),
        "rows": {name: count for name, count in rows.items() if count},
    }


def main() -> None:
    directory = RELEASES / version("oddhost")
    if directory.exists():
        raise SystemExit(f"{directory} exists, and a release's fixtures never change")
    with TemporaryDirectory() as temporary_directory:
        state, database, backup = files = [Path(temporary_directory, name) for name in ("state", "database", "backup")]
        expected = {
            "state": write_state(state),
            "database": write_database(database, backup),
            "further_fault": {"host": "web", "start": to_datetime(FURTHER_FAULT_HOUR), "fault": VERDICTS[0][3].fault},
        }
        directory.mkdir()
        for path in files:
            (directory / f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))
    generate_records(SAVED_HOUR, FURTHER_FAULT_HOUR + 2).write_parquet(directory / "further.parquet")
    (directory / "expected.json").write_text(json.dumps(expected, indent=1, default=str) + "\n")


if __name__ == "__main__":
    main()
