import pytest

from oddhost.server.store.database import Database
from tests.server.notify.harness import MockWebhook, NotifierHarness, serve_webhook


@pytest.fixture(autouse=True)
def bypass_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def mock_webhook():
    with serve_webhook(MockWebhook()) as mock_webhook:
        yield mock_webhook


@pytest.fixture
def harness(database_url, mock_webhook):
    harness = NotifierHarness(Database(database_url))
    harness.database.migrate()
    harness.restart(webhook=mock_webhook.url)
    yield harness
    harness.notifier.stop()
    harness.database.close()
