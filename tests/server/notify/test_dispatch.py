"""Silencing, grouping, escalation and resolution of notifications."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import select

from oddhost.core.errors import UnavailableError
from oddhost.core.incident import compute_stable_id
from oddhost.server.notify.stages import DispatchReason, PendingIncident, apply_grouping
from oddhost.server.store import schema
from oddhost.server.store.retention import delete_host
from tests.server.notify.harness import CONSOLE_URL, SECOND_US, SPECIAL_HOST_NAMES

NO_DATA_FIELDS = {"fault": "no data", "metrics": ()}


def test_dispatch_fires_single_incident_after_group_wait_and_resolves_once(harness, mock_webhook):
    harness.add_fleet(4)
    harness.open_incidents("web")
    harness.advance_seconds(9)
    assert harness.notifier.reasons == {compute_stable_id("web"): DispatchReason.GROUP_WAIT}
    assert not mock_webhook.accepted
    harness.advance_seconds(1)
    harness.advance_seconds(100)
    (first,) = mock_webhook.accepted
    assert (first["title"], first["url"]) == (
        "CPU anomaly on web",
        f"{CONSOLE_URL}/incidents/{compute_stable_id('web')}",
    )
    assert first["summary"].startswith("On web, cpu_load rose to 97")
    harness.close_incidents("web")
    harness.advance_seconds(1)
    harness.advance_seconds(1)
    assert mock_webhook.summarize_messages() == [("firing", "web"), ("resolved", "web")]
    assert [headers["Idempotency-Key"] for _, headers in mock_webhook.requests] == [
        f"{compute_stable_id('web')}-{n}" for n in (1, 2)
    ]
    with harness.database.open_connection() as connection:
        assert connection.scalars(select(schema.events.c.handled)).all() == [True, True]


def test_dispatch_sends_incident_that_ended_while_waiting(harness, mock_webhook):
    harness.close_incidents(*SPECIAL_HOST_NAMES[:1])
    harness.advance_seconds(1)
    harness.advance_seconds(9)
    assert mock_webhook.summarize_messages() == [("firing", SPECIAL_HOST_NAMES[0]), ("resolved", SPECIAL_HOST_NAMES[0])]


def test_dispatch_sends_only_incidents_that_outlast_their_silence(harness, mock_webhook):
    harness.add_silence("db[1]-*", 100)
    harness.open_incidents("db[1]-brief", "db[1]-long", "db[1]-unseen", "db1-other")
    harness.advance_seconds(10)
    assert harness.notifier.reasons[compute_stable_id("db[1]-long")] is DispatchReason.SILENCED
    harness.close_incidents("db[1]-brief")
    harness.advance_seconds(10)
    assert harness.notifier.reasons[compute_stable_id("db[1]-brief")] is DispatchReason.ENDED_IN_SILENCE
    assert mock_webhook.summarize_messages() == [("firing", "db1-other")]
    harness.close_incidents("db[1]-unseen")
    harness.advance_seconds(81)
    assert mock_webhook.summarize_messages()[1:] == [("firing", "db[1]-long")]


def test_silence_suppresses_escalation_but_not_resolution(harness, mock_webhook):
    harness.open_incidents("web", severity="warning")
    harness.advance_seconds(10)
    harness.add_silence("web", 100)
    harness.open_incidents("web", severity="critical")
    harness.advance_seconds(10)
    harness.close_incidents("web")
    harness.advance_seconds(10)
    assert mock_webhook.summarize_messages() == [("firing", "web"), ("resolved", "web")]


def test_dispatch_resolves_incident_of_deleted_host(harness, mock_webhook):
    harness.open_incidents("web")
    harness.advance_seconds(10)
    with harness.database.begin_transaction() as connection:
        delete_host(connection, "web")
    harness.advance_seconds(1)
    assert mock_webhook.summarize_messages() == [("firing", "web"), ("resolved", "web")]


def test_grouping_merges_staggered_incidents_on_most_hosts(harness, mock_webhook):
    hosts = harness.add_fleet(30)
    for host in hosts[:28]:
        harness.open_incidents(host)
        harness.advance_seconds(2)
    harness.advance_seconds(10)
    assert mock_webhook.summarize_messages() == [("firing", *hosts[:28])]
    assert mock_webhook.accepted[0]["title"] == "CPU anomaly on 28 hosts"
    harness.restart(webhook=mock_webhook.url)
    harness.open_incidents(hosts[28])
    harness.open_incidents(hosts[29], **NO_DATA_FIELDS)
    harness.advance_seconds(10)
    assert sorted(mock_webhook.summarize_messages()[1:]) == [("firing", *hosts[:29]), ("firing", hosts[29])]
    harness.close_incidents(*hosts[:28])
    harness.advance_seconds(10)
    assert len(mock_webhook.accepted) == 3
    harness.close_incidents(hosts[28])
    harness.advance_seconds(1)
    assert mock_webhook.summarize_messages()[3:] == [("resolved", *hosts[:29])]
    assert len({message["notification"] for message in mock_webhook.accepted if message["fleet_wide"]}) == 1


def test_grouping_includes_host_that_was_already_sent(harness, mock_webhook):
    hosts = harness.add_fleet(4)
    for host in hosts:
        harness.open_incidents(host)
        harness.advance_seconds(5)
        harness.advance_seconds(5 if host == hosts[0] else 0)
    harness.advance_seconds(10)
    assert mock_webhook.summarize_messages() == [("firing", hosts[0]), ("firing", *hosts)]


def test_grouping_does_not_delay_minority_of_hosts(harness, mock_webhook):
    hosts = harness.add_fleet(100)
    harness.open_incidents(*hosts[:3])
    harness.advance_seconds(10)
    assert mock_webhook.summarize_messages() == [("firing", host) for host in hosts[:3]]


def test_dispatch_sends_exactly_once_after_failed_transaction(harness, mock_webhook, monkeypatch):
    def raise_unavailable(*_):
        raise UnavailableError("the disk is full")

    harness.open_incidents("web")
    with monkeypatch.context() as patch:
        patch.setattr(harness.notifier.outbox, "enqueue_messages", raise_unavailable)
        with pytest.raises(UnavailableError):
            harness.advance_seconds(10)
    harness.advance_seconds(1)
    harness.advance_seconds(1)
    assert mock_webhook.summarize_messages() == [("firing", "web")]


@given(st.lists(st.integers(0, 100), min_size=1, max_size=20), st.integers(0, 20), st.integers(0, 60))
def test_grouping_waits_at_most_seven_group_waits(ages, sent_count, fleet_size):
    group = [PendingIncident(str(n), str(n), "anomaly", -age * SECOND_US, False) for n, age in enumerate(ages)]
    reasons = apply_grouping(group, {f"other-{n}" for n in range(sent_count)}, fleet_size, 10 * SECOND_US, 0)
    assert all(age < 70 for age, reason in zip(ages, reasons, strict=True) if reason is DispatchReason.GROUP_WAIT)


@pytest.mark.parametrize("was_resolved", [False, True])
def test_dispatch_fires_reopened_incident_with_new_message_ids(harness, mock_webhook, was_resolved):
    harness.open_incidents("web")
    harness.advance_seconds(10)
    for _ in range(2):
        harness.close_incidents("web")
        if was_resolved:
            harness.advance_seconds(1)
        harness.open_incidents("web")
        harness.advance_seconds(10)
    harness.close_incidents("web")
    harness.advance_seconds(10)
    assert mock_webhook.summarize_messages() == [("firing", "web"), ("resolved", "web")] * (3 if was_resolved else 1)
    assert len({message["id"] for message in mock_webhook.accepted}) == len(mock_webhook.accepted)
    with harness.database.open_connection() as connection:
        assert all(connection.scalars(select(schema.events.c.handled)))
