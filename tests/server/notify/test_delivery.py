"""Delivery to webhooks: retries, overflow, secrets and configuration."""

import json
import logging
import ssl
import subprocess
import time
from pathlib import Path

import pytest
from sqlalchemy import delete, insert, select, update

from oddhost.core.errors import OddhostError
from oddhost.server.config import load_config
from oddhost.server.notify.receivers import DeliveryOutcome
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store import schema
from tests.engine.synthetic import HostProfile, SyntheticHost
from tests.server.notify.harness import SECOND_US, MockWebhook, serve_webhook
from tests.servers import wait_until

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@sqlite_only
@pytest.mark.parametrize("status", [None, 302, 401, 429, 503])
def test_delivery_retries_with_backoff_and_keeps_order(harness, mock_webhook, status):
    mock_webhook.status = status
    harness.open_incidents("web")
    harness.advance_seconds(10)
    harness.close_incidents("web")
    for _ in range(30):
        harness.advance_seconds(1)
    assert len(mock_webhook.requests) == 5  # after 0, 1, 3, 7 and 15 s
    mock_webhook.status = 200
    harness.advance_seconds(1)
    assert mock_webhook.summarize_messages() == [("firing", "web"), ("resolved", "web")]
    assert harness.count_queued_messages() == {"webhook-1": 0}


def test_delivery_counts_and_drops_refused_message(harness, mock_webhook):
    mock_webhook.status = 400
    harness.open_incidents("web")
    harness.advance_seconds(10)
    mock_webhook.status = 200
    harness.close_incidents("web")
    harness.advance_seconds(0)
    assert mock_webhook.summarize_messages() == [("resolved", "web")]
    assert harness.list_dropped_notifications("web") == [("webhook-1", "firing", "refused with HTTP status 400")]
    assert harness.notifier.delivery_workers[0].outcome_counts == {
        DeliveryOutcome.DELIVERED: 1,
        DeliveryOutcome.FAILED: 0,
        DeliveryOutcome.REFUSED: 1,
    }


def test_full_outbox_keeps_newest_messages_across_restart(harness, mock_webhook):
    with serve_webhook(MockWebhook()) as other:
        harness.restart(webhook=[mock_webhook.url, other.url], max_queued=3)
        mock_webhook.status = 503
        for host in "abcde":
            harness.open_incidents(host, **({"fault": "no data", "metrics": ()} if host in "bd" else {}))
            harness.advance_seconds(400)
        assert harness.count_queued_messages() == {"webhook-1": 3, "webhook-2": 0}
        assert harness.notifier.outbox.overflow_counts == {"webhook-1": 2, "webhook-2": 0}
        assert len(other.accepted) == 5
    overflow = [("webhook-1", "firing", "the outbox was full")]
    assert [harness.list_dropped_notifications(host) for host in "abc"] == [overflow, overflow, []]
    mock_webhook.status = 200
    harness.restart(webhook=mock_webhook.url)
    harness.advance_seconds(0)
    assert mock_webhook.summarize_messages() == [("firing", host) for host in "cde"]


def test_start_deletes_messages_of_removed_receiver(harness, mock_webhook):
    mock_webhook.status = 503
    harness.open_incidents("web")
    harness.advance_seconds(10)
    harness.restart()
    assert harness.count_queued_messages() == {"webhook-1": 1}
    harness.notifier.start()
    assert harness.count_queued_messages() == {}
    assert harness.list_dropped_notifications("web") == [("webhook-1", "firing", "the receiver was removed")]
    with harness.database.begin_transaction() as connection:
        connection.execute(delete(schema.incidents))
    harness.restart()
    harness.notifier.start()
    wait_until(lambda: not harness.list_dropped_notifications("web"))


@sqlite_only
@pytest.mark.parametrize("receiver_type", ["webhook", "alertmanager"])
@pytest.mark.parametrize(
    ("response_prefix", "queued_count"),
    [(b"HTTP/1.1 200 OK\r\nX-Slow: ", 1), (b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n", 0)],
    ids=["headers", "body"],
)
def test_slow_response_delays_shutdown_by_at_most_total_timeout(
    harness, mock_webhook, monkeypatch, receiver_type, response_prefix, queued_count
):
    monkeypatch.setattr("oddhost.server.notify.receivers._REQUEST_TIMEOUT_SECONDS", 1)
    mock_webhook.response_prefix = response_prefix
    harness.restart(**{receiver_type: mock_webhook.url})
    harness.open_incidents("web")
    harness.notifier.dispatch_events(harness.now_us + 10 * SECOND_US)
    harness.notifier.start()
    wait_until(lambda: mock_webhook.requests and sum(harness.count_queued_messages().values()) == queued_count)
    start_time = time.monotonic()
    harness.notifier.stop()
    assert time.monotonic() - start_time < 5
    assert mock_webhook.has_disconnected.wait(5)
    assert sum(harness.count_queued_messages().values()) == queued_count


@sqlite_only
def test_not_evaluated_incident_has_its_own_alert_name(harness, mock_webhook):
    harness.restart(alertmanager=mock_webhook.url)
    harness.open_incidents("web", fault="not evaluated", metrics=())
    with harness.database.begin_transaction() as connection:
        connection.execute(update(schema.incidents).values(cause="too many metrics"))
    harness.advance_seconds(10)
    assert {alerts[0]["labels"]["alertname"] for alerts in mock_webhook.accepted} == {"OddhostNotEvaluated"}


@sqlite_only
def test_blocked_receiver_does_not_delay_others(harness, mock_webhook):
    mock_webhook.may_respond.clear()
    with serve_webhook(MockWebhook()) as other:
        harness.restart(webhook=[mock_webhook.url, other.url])
        harness.close_incidents("web")
        harness.notifier.dispatch_events(harness.now_us + 10 * SECOND_US)
        harness.notifier.start()
        wait_until(lambda: mock_webhook.requests and len(other.accepted) == 2, timeout_seconds=8)
        assert not mock_webhook.accepted
        mock_webhook.may_respond.set()
        wait_until(lambda: len(mock_webhook.accepted) == 2)


@sqlite_only
def test_secrets_are_sent_but_not_logged_or_stored(harness, mock_webhook, caplog):
    caplog.set_level(logging.DEBUG)
    endpoint = {
        "url": f"{mock_webhook.url}/s3cret?k=s3cret",
        "headers": {"X-Key": "s3cret"},
        "username": "u",
        "password": "s3cret",
    }
    harness.restart(webhook=endpoint)
    harness.open_incidents("web")
    for mock_webhook.status in (None, 500):
        harness.advance_seconds(10)
    with harness.database.open_connection() as connection:
        (stored,) = connection.execute(select(schema.outbox)).all()
    mock_webhook.status = 403
    harness.advance_seconds(10)
    path, headers = mock_webhook.requests[-1]
    assert (path, headers["X-Key"], headers["Authorization"]) == (
        "/hook/s3cret?k=s3cret",
        "s3cret",
        "Basic dTpzM2NyZXQ=",
    )
    assert "webhook-1 refused a message" in caplog.text
    assert "s3cret" not in f"{caplog.text} {dict(stored._mapping)}"


@sqlite_only
def test_private_certificate_authority_requires_ca_file(harness, program, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    arguments = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=webhook"]
    arguments += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [program("openssl"), *arguments, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    mock_webhook, context = MockWebhook(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    mock_webhook.socket, url = (
        context.wrap_socket(mock_webhook.socket, server_side=True),
        mock_webhook.url.replace("http", "https"),
    )
    with serve_webhook(mock_webhook):
        harness.restart(webhook=[url, {"url": url, "ca_file": certificate}])
        harness.open_incidents("web")
        harness.advance_seconds(10)
    assert harness.count_queued_messages() == {"webhook-1": 1, "webhook-2": 0}
    with pytest.raises(OddhostError, match=r"key\.pem: .*PEM"):
        harness.restart(webhook={"url": url, "ca_file": key})


def test_settings_merge_environment_and_file(tmp_path, monkeypatch):
    file = tmp_path / "oddhost.toml"
    file.write_text('[notify.webhook]\nurl = "https://c.example/a,b"\nusername = "u"\n')
    monkeypatch.setenv("ODDHOST_NOTIFY__ALERTMANAGER", "http://a.example:9093,http://b.example:9093")
    monkeypatch.setenv("ODDHOST_NOTIFY__WEBHOOK__PASSWORD", "s3cret")
    notify = load_config(file).notify
    urls = [endpoint.url.get_secret_value() for endpoint in notify.alertmanager + notify.webhook]
    assert urls == ["http://a.example:9093", "http://b.example:9093", "https://c.example/a,b"]
    assert notify.webhook[0].password.get_secret_value() == "s3cret"
    assert "s3cret" not in repr(notify)


@pytest.mark.parametrize(
    "endpoint",
    ["s3cret:9093", "ftp://s3cret", "http://a:s3cret", {"url": "http://a", "headers": {"X-Key": "s3cret\nX-Other: 1"}}],
)
def test_invalid_endpoint_error_omits_secret(endpoint):
    with pytest.raises(OddhostError, match=r"setting notify\.webhook\.0\.(url|headers): ") as raised:
        load_config(None, notify={"webhook": endpoint})
    assert "s3cret" not in str(raised.value)


def test_server_notifies_for_live_incident_but_not_backfill(serve, mock_webhook):
    server, _ = serve(notify={"webhook": mock_webhook.url, "group_wait_seconds": 0}, grace_seconds=0)
    service = server.service
    for host, backfill in (("old", True), ("live", False)):
        synthetic_host = SyntheticHost(HostProfile(1, 300, 3, 1), 3, host)
        synthetic_host.inject_offset("m0", 71, 1, 30)
        frame = synthetic_host.to_frame()
        times = frame["time"].dt.epoch("us")
        frame = frame.with_columns((times + service.clock() - times.max()).cast(frame["time"].dtype))
        service.accept_records(frame, backfill=backfill)
        service.flush()
    wait_until(lambda: mock_webhook.accepted)
    assert mock_webhook.summarize_messages() == [("firing", "live")]
    with service.database.open_connection() as connection:
        assert sorted(connection.scalars(select(schema.incidents.c.host))) == ["live", "old"]
        assert len(connection.execute(select(schema.events)).all()) == 1
    assert mock_webhook.accepted[0]["url"].startswith(f"{server.config.url}/incidents/")


def test_messages_queued_by_release_0_1_0_are_delivered(harness, mock_webhook):
    """Release 0.1.0 wrote these rows for one open incident and one plan, with one receiver of each type."""
    rows = json.loads(Path(__file__).with_name("queued_by_0.1.0.json").read_text())
    queued = {row["receiver"]: row["message"] for row in rows["outbox"]}
    with harness.database.begin_transaction() as connection:
        # The database assigns the ids, because explicit ones would not advance a PostgreSQL sequence.
        outbox_rows = [{key: value for key, value in row.items() if key != "id"} for row in rows["outbox"]]
        connection.execute(insert(schema.outbox), outbox_rows)
        connection.execute(insert(schema.notifications), rows["notifications"])
    with serve_webhook(MockWebhook()) as alertmanager, serve_webhook(MockWebhook()) as plan_webhook:
        plan_webhooks = PlacementSettings(webhook=plan_webhook.url).webhook
        harness.restart(plan_webhooks, webhook=mock_webhook.url, alertmanager=alertmanager.url)
        harness.notifier.start()
        wait_until(lambda: len(mock_webhook.accepted) == 2 and not any(harness.count_queued_messages().values()))
    firing, resolved = mock_webhook.accepted
    assert firing == queued["webhook-1"]
    assert plan_webhook.accepted == [queued["placement-1"]]
    # The incident is not in this database, so its stored notification is resolved.
    assert (resolved["id"], resolved["status"]) == (f"{firing['notification']}-2", "resolved")
    assert {alert["labels"]["notification"] for alerts in alertmanager.accepted for alert in alerts} == {
        queued["alertmanager-1"]["notification"]
    }
    assert harness.notifier.delivery_workers[0].outcome_counts[DeliveryOutcome.DELIVERED] >= 2
