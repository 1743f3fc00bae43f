import subprocess
from contextlib import ExitStack

from prometheus_client.parser import text_string_to_metric_families

from oddhost.server.store import tokens
from tests.engine.synthetic import HostProfile, SyntheticHost
from tests.server.credentials import issue_auth_headers
from tests.server.notify.harness import SPECIAL_HOST_NAMES, MockWebhook, NotifierHarness, add_hosts, serve_webhook
from tests.servers import wait_until


def scrape_metrics(client, **options):
    families = text_string_to_metric_families(client.get("/metrics", **options).raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name.removeprefix("oddhost_"), *sample.labels.values()): sample.value for sample in samples}


def test_metrics_report_hosts_and_health_and_pass_promtool(serve, database_url, program, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serve_webhook(MockWebhook()) as webhook:
        webhook.status = 503
        server, client = serve(database=database_url, notify={"webhook": webhook.url, "group_wait_seconds": 0})
        service = server.service
        add_hosts(service.database, SPECIAL_HOST_NAMES, service.clock(), score=1.5)
        for _ in range(2):
            service.accept_records(SyntheticHost(HostProfile(1, 300, 3, 1), 1, "new").to_frame(0, 1), backfill=True)
            service.flush()
        NotifierHarness(service.database).open_incidents(SPECIAL_HOST_NAMES[0])
        wait_until(lambda: scrape_metrics(client)["delivery_failures_total", "webhook-1"])
        samples = scrape_metrics(client)
    assert [samples["host_score", name] for name in SPECIAL_HOST_NAMES] == [1.5] * 5
    assert [samples["host_open_incidents", name] for name in SPECIAL_HOST_NAMES] == [1, 0, 0, 0, 0]
    assert ("host_score", "new") not in samples
    assert [samples[(name,)] for name in ("hosts", "hosts_warming_up", "working", "database_outage")] == [1, 1, 1, 0]
    assert samples["outbox_length", "webhook-1"] == 1
    assert sum(value for key, value in samples.items() if key[0] == "dropped_samples_total") == 12 * 3
    command = [program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=client.get("/metrics").content, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_metrics_require_token_and_respond_during_database_outage(serve, postgres):
    server, client = serve(database=postgres.create_database())
    scraper, revoked = issue_auth_headers(server, "scraper", "sender"), issue_auth_headers(server, "old", "sender")
    assert scrape_metrics(client, headers=scraper) == scrape_metrics(client, headers=revoked)
    with server.database.begin_transaction() as connection:
        tokens.revoke_token(connection, "old")
    invalid_headers = (revoked, {"Authorization": ""}, {"Authorization": "Bearer wrong"})
    assert [client.get("/metrics", headers=headers).status_code for headers in invalid_headers] == [401] * 3
    with ExitStack() as outage:
        postgres.stop()
        outage.callback(postgres.start)
        assert scrape_metrics(client, headers=scraper)[("database_outage",)] == 1
        wait_until(lambda: server.service.outage)
        assert scrape_metrics(client, headers=scraper)[("working",)] == 0
        assert [client.get("/metrics", headers=headers).status_code for headers in invalid_headers] == [503, 401, 503]
    wait_until(lambda: scrape_metrics(client, headers=scraper)[("database_outage",)] == 0)
