import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from oddhost.core.incident import compute_stable_id
from oddhost.core.time import from_us
from oddhost.knowledge import Knowledge
from oddhost.server.detection.service import get_wall_time_us
from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.notify.messages import MessageBuilder
from oddhost.server.notify.notifier import Notifier
from oddhost.server.notify.settings import NotifySettings
from oddhost.server.store import outbox, schema, silences
from oddhost.server.store.database import insert_missing
from oddhost.server.store.incidents import incident_to_row
from tests.report.examples import make_incident

CONSOLE_URL = "https://oddhost.example"
SECOND_US = 1_000_000
SPECIAL_HOST_NAMES = ['a "b"\\c\nd', "<b>{{ .x }}</b>", "сервер-日本 🙂", "db[1]:9100", "'; drop table hosts; --"]


class MockWebhook(ThreadingHTTPServer):
    """A webhook that waits for `may_respond`, then responds with `status`, or closes the connection if that is None."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.requests, self.accepted, self.may_respond = 200, [], [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.may_respond.set()
        self.response_prefix, self.has_disconnected = b"", threading.Event()

    def summarize_messages(self):
        return [(message["status"], *message["hosts"]) for message in self.accepted]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers))
        self.server.may_respond.wait()
        if self.server.response_prefix:
            self._send_endless_response()
            return
        if self.server.status == 200:
            self.server.accepted.append(body)
        if self.server.status:
            self.send_response(self.server.status)
            self.end_headers()

    def _send_endless_response(self):
        """Send `response_prefix`, and then a byte every 50 ms until the client disconnects."""
        with suppress(OSError):
            self.wfile.write(self.server.response_prefix)
            for _ in range(600):
                time.sleep(0.05)
                self.wfile.write(b"x")
        self.server.has_disconnected.set()

    def log_message(self, *_):
        pass


@contextmanager
def serve_webhook(webhook):
    with webhook:
        threading.Thread(target=webhook.serve_forever, args=[0.01]).start()
        try:
            yield webhook
        finally:
            webhook.may_respond.set()
            webhook.shutdown()


def add_hosts(database, names, now_us, **changes):
    times = {"first_us": now_us, "last_us": now_us, "arrived_wall_us": now_us}
    row = {**times, "layout": "", "records_needed": 0, "heat": b"", **changes}
    with database.begin_transaction() as connection:
        insert_missing(connection, schema.hosts, [{"name": name, **row} for name in names])


class NotifierHarness:
    """A notifier with a fake clock and no threads, and helpers that store incidents as the detection worker does."""

    def __init__(self, database):
        self.database, self.notifier, self.incident_starts = database, None, {}
        # Alertmanager uses the real clock, and resolves an alert only if its end is in the past.
        self.now_us = get_wall_time_us() - 400 * SECOND_US

    def restart(self, plan_webhooks=None, **settings):
        if self.notifier:
            self.notifier.stop()
        builder = MessageBuilder(CONSOLE_URL, Knowledge())
        self.notifier = Notifier(self.database, NotifySettings(**settings), builder, lambda: self.now_us, plan_webhooks)

    def add_fleet(self, size):
        names = [f"web-{number:04}" for number in range(size)]
        add_hosts(self.database, names, self.now_us)
        return names

    def open_incidents(self, *hosts, **fields):
        batch = WriteBatch()
        for host in hosts:
            start = self.incident_starts.setdefault(host, from_us(self.now_us))
            incident = make_incident(
                **{"id": compute_stable_id(host), "host": host, "start": start, "end": None, **fields}
            )
            batch.incidents[incident.id] = incident_to_row(incident, None, False) | {
                "episode": b"any" if incident.metrics else None
            }
            batch.live.add(incident.id)
        with self.database.begin_transaction() as connection:
            batch.write(connection, self.now_us)

    def close_incidents(self, *hosts, **fields):
        self.open_incidents(*hosts, end=from_us(self.now_us), **fields)

    def add_silence(self, hosts, seconds):
        with self.database.begin_transaction() as connection:
            span_us = (self.now_us, self.now_us + seconds * SECOND_US)
            silences.add_silence(connection, hosts, span_us, False, None, None, self.now_us)

    def advance_seconds(self, seconds):
        self.now_us += seconds * SECOND_US
        self.notifier.dispatch_events(self.now_us)
        self.deliver_messages()

    def deliver_messages(self):
        for worker in self.notifier.delivery_workers:
            while worker.deliver_next(self.now_us):
                pass

    def list_dropped_notifications(self, host):
        with self.database.open_connection() as connection:
            return [dropped[:3] for dropped in outbox.list_dropped_notifications(connection, compute_stable_id(host))]

    def count_queued_messages(self):
        with self.database.open_connection() as connection:
            return self.notifier.outbox.count_queued_messages(connection)
