"""`/healthz` while the database refuses writes."""

from sqlalchemy import event

from tests.servers import wait_until

_UNLIMITED_PAGE_COUNT = 1_000_000_000


def post_large_request(client):
    return client.post("/api/v1/records", json=[{"time": index, "host": "web", "cpu": 1} for index in range(5_000)])


def check_health_follows_writes(client, refuse_writes, accept_writes):
    assert client.get("/healthz").status_code == 200
    refuse_writes()
    try:
        assert post_large_request(client).status_code == 503
        assert client.get("/healthz").status_code == 503
        assert "oddhost_working 0.0" in client.get("/metrics").text
        assert client.get("/pulse").json()["outage"]
    finally:
        accept_writes()
    wait_until(lambda: client.get("/healthz").status_code == 200)  # without any further write request
    assert post_large_request(client).status_code == 200


def test_health_fails_while_sqlite_is_full(serve):
    server, client = serve()
    server.service.flush()
    limit = {"page_count": _UNLIMITED_PAGE_COUNT}

    @event.listens_for(server.database.engine, "checkout")
    def apply_limit(connection, *_):
        connection.execute(f"PRAGMA max_page_count = {limit['page_count']}")  # never below the current size

    check_health_follows_writes(
        client, lambda: limit.update(page_count=1), lambda: limit.update(page_count=_UNLIMITED_PAGE_COUNT)
    )


def test_health_fails_while_postgresql_is_read_only(serve, postgres):
    server, client = serve(database=postgres.create_database())
    server.service.flush()
    setting = {"value": "off"}

    @event.listens_for(server.database.engine, "checkout")
    def apply_setting(connection, *_):
        connection.execute(f"SET default_transaction_read_only = {setting['value']}")
        connection.commit()

    check_health_follows_writes(client, lambda: setting.update(value="on"), lambda: setting.update(value="off"))
