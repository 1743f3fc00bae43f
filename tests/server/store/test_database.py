"""The server lock, the migrations, and the stored keys of incidents."""

from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from oddhost import OddhostError
from oddhost.core.errors import UnavailableError
from oddhost.core.incident import Incident, MetricAttribution
from oddhost.server.store import incidents, schema
from oddhost.server.store.database import Database
from tests.engine.synthetic import to_datetime


def test_server_lock_admits_one_server_even_after_outage(postgres):
    url = postgres.create_database()
    with closing(Database(url)) as first, closing(Database(url)) as second, first.hold_server_lock():
        with pytest.raises(OddhostError, match="another oddhost"), second.hold_server_lock():
            pass
        postgres.stop()
        postgres.start()
        with second.hold_server_lock(), pytest.raises(UnavailableError, match="another oddhost"):
            first.migrate()
        with pytest.raises(UnavailableError, match="another oddhost"):
            first.migrate()


def test_migrations_match_schema(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        with database.open_connection() as connection:
            assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_incident_metrics_are_stored_under_released_keys(database_url):
    metrics = (MetricAttribution("cpu", 9.0, 1.0, rate=True),)
    incident = Incident("id", "web", to_datetime(1), to_datetime(2), "warning", None, metrics, 3.0, "recovered")
    with closing(Database(database_url)) as database:
        database.migrate()
        with database.begin_transaction() as connection:
            incidents.save_incidents(connection, [incidents.incident_to_row(incident, None, backfilled=False)])
            stored_metrics = connection.scalar(select(schema.incidents.c.metrics))
            assert stored_metrics == [{"name": "cpu", "actual": 9.0, "expected": 1.0, "rate": True, "gradual": False}]
            assert incidents.get_incident(connection, "id") == incident
