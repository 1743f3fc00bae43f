"""The replay of an HA pair's remote write requests after a restart. Times are seconds since START."""

import pytest

from oddhost.server.detection.options import ServiceOptions
from oddhost.server.ingest.sender_router import SenderRouter
from oddhost.server.ingest.series_adapter import SeriesAdapter
from oddhost.server.store import schema
from oddhost.server.store.senders import DatabaseSenderStore
from oddhost.sources.prometheus.remote_write import RemoteWriteDecoder
from oddhost.sources.prometheus.senders import SenderRegistry
from tests.server.detection.harness import count_rows
from tests.server.ingest.test_sender_router import make_node_scrape
from tests.server.ingest.test_series_adapter import START
from tests.sources.prometheus.write_requests import encode_request_body


def create_adapters(database, dropped):
    router = SenderRouter(SenderRegistry(DatabaseSenderStore(database, lambda: 0)), ServiceOptions.grace, dropped)
    decoder = RemoteWriteDecoder("instance", (), 10**7)
    return {"remote_write": SeriesAdapter(decoder.decode, ServiceOptions(), 1000, dropped, router=router)}


def set_time(clock, time):
    clock.hours += (START + time - clock() / 1e6) / 3600


def send_scrape(service, time, replica_id):
    service.accept_request("remote_write", encode_request_body(make_node_scrape(time, -1000, replica_id=replica_id)))
    service.flush()


@pytest.mark.parametrize("restart_time", [606, 613])  # the trimmed inbox starts with either replica
def test_replay_stores_no_standby_records(start_service, clock, restart_time):
    set_time(clock, 0)
    service = start_service(create_adapters)
    for time in range(restart_time):
        if replica_id := {0: "a", 7: "b"}.get(time % 15):
            set_time(clock, time)
            send_scrape(service, time, replica_id)
    set_time(clock, restart_time)
    service.flush()
    service.flush()  # waits for the maintenance that follows the round
    assert count_rows(service, schema.records) == 41
    service = start_service(create_adapters)
    service.flush()
    assert (count_rows(service, schema.records), service.dropped) == (41, {})


def test_standby_backlog_fills_only_the_gap_after_restart(start_service, clock):
    set_time(clock, 0)
    service = start_service(create_adapters)
    for time in [*range(0, 150, 15), *range(300, 1200, 15)]:
        set_time(clock, time)
        send_scrape(service, time, "a")
    expected_count = count_rows(service, schema.records) + len(range(157, 280, 15))
    service = start_service(create_adapters)
    for time in range(7, 600, 15):
        set_time(clock, 1200 + time / 15)
        send_scrape(service, time, "b")
    assert count_rows(service, schema.records) == expected_count
