import pytest

from oddhost.server.detection.local_service import LocalDetectionService
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.ingest import json_adapter
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.store.database import Database
from tests.server.detection.harness import FakeClock


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def start_service(database_url, clock):
    """Start a service on the test's database. Each call stops the previous service and, like a crash, saves nothing."""
    running_services = []

    def stop_services():
        while running_services:
            service = running_services.pop()
            service.stop()
            service.database.close()

    def start(create_adapters=lambda database, dropped: {}, **options):
        stop_services()
        database = Database(database_url)
        database.migrate()
        dropped = DropCounter()
        service = LocalDetectionService(
            database,
            ServiceOptions(**options),
            {json_adapter.ADAPTER_NAME: json_adapter.JsonAdapter(), **create_adapters(database, dropped)},
            dropped,
            clock=clock.get_system_time_us,
            monotonic_clock=clock,
        )
        running_services.append(service)
        service.start()
        return service

    yield start
    stop_services()
