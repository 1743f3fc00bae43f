"""Delivery to a real Alertmanager."""

from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta

import httpx
import pytest

from oddhost.core.errors import UnavailableError
from oddhost.core.time import from_us
from oddhost.server.notify.receivers import DeliveryOutcome
from tests.server.notify.harness import CONSOLE_URL, SECOND_US, SPECIAL_HOST_NAMES
from tests.servers import EMPTY_SSL_CONTEXT, find_free_port, run_process, wait_until

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class AlertmanagerReplica:
    def __init__(self, executable, directory):
        self.executable, self.directory, self.port = executable, directory, find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    @contextmanager
    def run_server(self):
        config = self.directory / "alertmanager.yml"
        config.write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
        flags = [f"--config.file={config}", f"--storage.path={self.directory / str(self.port)}"]
        flags += [f"--web.listen-address=127.0.0.1:{self.port}", "--cluster.listen-address="]
        with run_process([self.executable, *flags]):
            wait_until(
                lambda: httpx.get(f"{self.url}/-/ready", verify=EMPTY_SSL_CONTEXT).is_success,
                ignored_exceptions=httpx.TransportError,
            )
            yield self

    def get_alerts(self):
        return httpx.get(f"{self.url}/api/v2/alerts", verify=EMPTY_SSL_CONTEXT).raise_for_status().json()

    def get_label_values(self, name):
        return sorted(alert["labels"].get(name, "") for alert in self.get_alerts())


@pytest.fixture
def create_replica(program, tmp_path):
    return lambda: AlertmanagerReplica(program("prometheus-alertmanager"), tmp_path)


@pytest.fixture
def alertmanager(create_replica, harness):
    with create_replica().run_server() as alertmanager:
        harness.restart(alertmanager=alertmanager.url)
        yield alertmanager


def get_end_time(alert):
    return datetime.fromisoformat(alert["endsAt"])


def test_alert_fires_is_renewed_escalates_and_resolves(harness, alertmanager):
    harness.open_incidents("web", severity="warning")
    harness.advance_seconds(10)
    (alert,) = alertmanager.get_alerts()
    notification_id = alert["labels"].pop("notification")
    assert alert["labels"] == {"alertname": "OddhostIncident", "host": "web", "scope": "host", "severity": "warning"}
    assert alert["generatorURL"] == alert["annotations"]["url"] == f"{CONSOLE_URL}/incidents/{notification_id}"
    assert alert["annotations"]["description"].startswith("On web, cpu_load rose")
    assert abs(datetime.fromisoformat(alert["startsAt"]) - harness.incident_starts["web"]) < timedelta(milliseconds=1)
    harness.restart(alertmanager=f"{alertmanager.url}/api/v2/alerts")
    harness.advance_seconds(1)
    harness.advance_seconds(60)
    assert [get_end_time(renewed) - get_end_time(alert) for renewed in alertmanager.get_alerts()] == [
        timedelta(seconds=61)
    ]
    harness.open_incidents("web", severity="critical", fault="disk")
    harness.advance_seconds(1)
    assert alertmanager.get_label_values("severity") == ["critical"]
    harness.close_incidents("web", severity="warning", fault="memory")
    harness.advance_seconds(1)
    harness.advance_seconds(60)
    assert alertmanager.get_alerts() == []


def test_alerts_accept_special_host_names_clock_skew_and_no_feed(harness, alertmanager):
    harness.add_fleet(100)
    harness.open_incidents(*SPECIAL_HOST_NAMES, start=from_us(harness.now_us) + timedelta(hours=1))
    harness.open_incidents("*", fault="no data", metrics=())
    harness.advance_seconds(10)
    assert alertmanager.get_label_values("host") == sorted(["", *SPECIAL_HOST_NAMES])
    harness.close_incidents(*SPECIAL_HOST_NAMES)
    harness.advance_seconds(1)
    assert alertmanager.get_label_values("alertname") == ["OddhostNoFeed"]


def test_fleet_wide_event_is_one_alert(harness, alertmanager):
    hosts = harness.add_fleet(5)
    for subset in (hosts[:4], hosts[4:]):
        harness.open_incidents(*subset)
        harness.advance_seconds(10)
    (alert,) = alertmanager.get_alerts()
    assert (alert["labels"]["scope"], alert["annotations"]["hosts"]) == ("fleet", ", ".join(hosts))
    harness.close_incidents(*hosts)
    harness.advance_seconds(1)
    assert alertmanager.get_alerts() == []


def test_replica_receives_firing_alerts_after_downtime_or_restart(harness, alertmanager, create_replica):
    late_replica = create_replica()
    harness.restart(alertmanager=f"{alertmanager.url} {late_replica.url}")
    harness.open_incidents("web", "db")
    harness.advance_seconds(10)
    harness.close_incidents("db")
    harness.advance_seconds(10)
    assert alertmanager.get_label_values("host") == ["web"]
    assert harness.notifier.delivery_workers[1].outcome_counts[DeliveryOutcome.FAILED] == 2
    for _ in range(2):
        with late_replica.run_server():
            harness.advance_seconds(60)
            assert late_replica.get_label_values("host") == ["web"]


def test_alerts_are_renewed_during_database_outage(database_url, harness, alertmanager, postgres):
    harness.database = type(harness.database)(postgres.create_database())
    harness.database.migrate()
    harness.restart(alertmanager=alertmanager.url)
    harness.open_incidents("web")
    harness.advance_seconds(10)
    (before,) = alertmanager.get_alerts()
    with ExitStack() as outage:
        postgres.stop()
        outage.callback(postgres.start)
        harness.now_us += 60 * SECOND_US
        with pytest.raises(UnavailableError):
            harness.deliver_messages()
        assert get_end_time(alertmanager.get_alerts()[0]) > get_end_time(before)
    harness.close_incidents("web")
    harness.advance_seconds(1)
    assert alertmanager.get_alerts() == []
