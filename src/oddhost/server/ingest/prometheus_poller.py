"""A thread that backfills the service from Prometheus, and then polls for new samples.

Times are whole seconds since 1970, unless a name ends in `_us`.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

import polars as pl

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.core.periodic import PeriodicTask
from oddhost.core.records import KEY_COLUMNS
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.ingest.reorder_buffer import is_valid_name
from oddhost.server.store import cursors, drops, hosts
from oddhost.server.store.database import Database
from oddhost.sources.prometheus.puller import PrometheusPuller, PullOptions, RecentScrapes
from oddhost.sources.prometheus.senders import RELOAD_INTERVAL_SECONDS, SenderRegistry

# Stored in the `cursors` table.
_POSITION_CURSOR_NAME = "prometheus"
_BACKFILL_END_CURSOR_NAME = "prometheus backfill"
_MAX_WAIT_SECONDS = 5
_MAX_BACKLOG_SECONDS = 6 * 3_600
# Hosts differ in their devices, so a frame of all hosts would be mostly null.
_HOSTS_PER_FRAME = 200

logger = logging.getLogger(__name__)


class RecordSink(Protocol):
    """The part of the detection service that the poller uses."""

    database: Database

    @property
    def is_healthy(self) -> bool: ...

    def has_host(self, host: str) -> bool: ...

    def accept_records(self, records: pl.DataFrame, *, backfill: bool = False) -> None: ...

    def flush(self, timeout: float) -> None: ...


@dataclass
class _Cursor:
    position: int
    """The last step that has been pulled."""
    backfill_end: int
    """The latest step at the first start. Incidents up to it cause no notifications."""


class PrometheusPoller:
    """Pulls the samples of the last `backfill` from Prometheus, and from then on each new step.

    Attributes
    ----------
    url : str
        The address of Prometheus, without any password.
    error : str or None
        Why no samples are arriving, for as long as that lasts.
    progress : float
        The completed fraction of the backfill.
    """

    def __init__(
        self, service: RecordSink, url: str, options: PullOptions, backfill: timedelta, registry: SenderRegistry
    ) -> None:
        self._service = service
        self._backfill_seconds = int(backfill.total_seconds())
        self._puller = PrometheusPuller(
            url, options, lambda warning: logger.warning("%s: %s", self.url, warning), registry
        )
        self._registry = registry
        self._last_reload_time = time.monotonic()
        self.url: str = self._puller.name
        self.error: str | None = None
        self.progress = 1.0
        self._has_received_values = False
        self._cursor: _Cursor | None = None
        self._pulled_scrapes: RecentScrapes | None = None
        """The recent steps whose scrapes were already in Prometheus when the step was pulled."""
        interval_seconds = min(self._puller.step, _MAX_WAIT_SECONDS)
        self._task = PeriodicTask("poller", self._poll, interval_seconds, on_exit=self._puller.close)

    def start(self) -> None:
        self.progress = 0.0
        self._task.start()

    def stop(self) -> None:
        """Stop without waiting for a slow query. Its page is pulled again after the next start."""
        self._task.stop(_MAX_WAIT_SECONDS)

    def _poll(self) -> None:
        try:
            self._pull_new_steps()
        except (OddhostError, UnavailableError) as error:
            self._set_error(str(error))
        except Exception as error:  # such as a response in a format that Prometheus never uses
            self._set_error(f"{self.url}: {error!r}", log_traceback=True)

    def _set_error(self, error: str | None, *, log_traceback: bool = False) -> None:
        if error and error != self.error:
            logger.error("No samples are arriving from Prometheus: %s", error, exc_info=log_traceback)
        elif self.error and not error:
            logger.warning("Polling Prometheus has recovered")
        self.error = error

    def _pull_new_steps(self) -> None:
        if time.monotonic() - self._last_reload_time > RELOAD_INTERVAL_SECONDS:
            self._registry.reload()
            self._last_reload_time = time.monotonic()
        latest_step = self._puller.fetch_latest_step()
        cursor = self._cursor = self._cursor or self._load_cursor(latest_step)
        self._update_progress(cursor)
        has_new_steps = cursor.position < latest_step
        if has_new_steps:
            self._pull_late_scrapes(cursor, latest_step)
        backfill_range = (cursor.position + 1, cursor.backfill_end)
        live_range = (max(cursor.position, cursor.backfill_end) + 1, latest_step)
        for is_backfill, (start, end) in ((True, backfill_range), (False, live_range)):
            for page in self._puller.fetch_pages(start, end):
                if self._task.stop_event.is_set():
                    return
                self._submit_values(page.values, is_backfill)
                self._save_drops(+page.skipped_counts)
                cursor.position = page.last_step
                # Only values move the stored cursor, so that a corrected URL or selector still gets its history.
                if page.values.height:
                    self._save_cursor(cursor)  # a crash just before this repeats the page, which is harmless
                    self._has_received_values = True
                    self._set_error(None)
                self._update_progress(cursor)
                if page.last_step < latest_step:
                    self._wait_for_worker()
        if self._has_received_values:
            self._set_error(None)
        elif has_new_steps:
            advice = "have it scrape node_exporter, or set prometheus.queries"
            self._set_error(f"{self.url}: {self._puller.describe_empty_result()}; {advice}")

    def _pull_late_scrapes(self, cursor: _Cursor, latest_step: int) -> None:
        """Pull again the steps whose scrapes reached Prometheus after they were pulled, before any later step."""
        start = cursor.backfill_end - self._backfill_seconds + 1
        # This query comes first, so that a scrape that arrives meanwhile is read twice rather than never.
        present_scrapes = self._puller.fetch_recent_scrapes(start, latest_step)
        past_scrapes = self._puller.fetch_recent_scrapes(start, cursor.position)
        late_steps = self._find_late_steps(past_scrapes, start)
        if late_steps.height:
            steps = late_steps["time"].dt.epoch("s").to_list()
            for page in self._puller.fetch_pages(min(steps), max(steps)):
                if self._task.stop_event.is_set():
                    return
                values = page.values.join(late_steps, KEY_COLUMNS, "semi", maintain_order="left")
                self._submit_values(values, cursor.position <= cursor.backfill_end)
                self._has_received_values |= values.height > 0
        self._pulled_scrapes = present_scrapes

    def _find_late_steps(self, scrapes: RecentScrapes, start: int) -> pl.DataFrame:
        """Return the `time` and `host` of the steps from `start` on that may have values that were not pulled."""
        steps = self._puller.get_host_steps(scrapes)
        pulled_scrapes = self._pulled_scrapes
        if pulled_scrapes:
            steps = steps.join(self._puller.get_host_steps(pulled_scrapes), KEY_COLUMNS, "anti")
        if not steps.height:
            return steps
        with self._service.database.open_connection() as connection:
            last_us_by_host = hosts.get_last_record_times(connection)
        last_us = pl.col("host").replace_strict(last_us_by_host, default=0, return_dtype=pl.Int64)
        is_after_last_record = pl.col("time").dt.epoch("us") > last_us
        if not pulled_scrapes or pulled_scrapes.last_step != scrapes.last_step:
            # After a start or an error, only the stored records show what was pulled.
            steps = steps.filter(is_after_last_record)
        # Scrapes that are this late are the end of a sender's backlog, which began after the host's last record.
        is_very_late = pl.col("time").dt.epoch("s") < (scrapes.first_step + scrapes.last_step) // 2
        backlog_hosts = steps.filter(is_very_late, last_us < scrapes.first_step * MICROSECONDS_PER_SECOND)
        earliest = max(start, scrapes.first_step - _MAX_BACKLOG_SECONDS)
        times = pl.int_range(scrapes.first_step - self._puller.step, earliest - 1, -self._puller.step, eager=True)
        earlier_steps = pl.DataFrame({"time": (times * MICROSECONDS_PER_SECOND).cast(steps["time"].dtype)})
        backlog_steps = earlier_steps.join(backlog_hosts.select("host").unique(), how="cross")
        return pl.concat([steps, backlog_steps.filter(is_after_last_record)])

    def _wait_for_worker(self) -> None:
        """Apply backpressure: queued pages would otherwise fill the backlog, and other senders would be refused."""
        while not self._task.stop_event.is_set():
            try:
                return self._service.flush(_MAX_WAIT_SECONDS)
            except UnavailableError:
                if not self._service.is_healthy:
                    raise

    def _submit_values(self, values: pl.DataFrame, is_backfill: bool) -> None:
        groups = values.with_columns(group=pl.col("host").rank("dense") // _HOSTS_PER_FRAME)
        for group in groups.partition_by("group", include_key=False):
            records = group.pivot("metric", index=KEY_COLUMNS, values="value", aggregate_function="first")
            self._service.accept_records(records.sort(KEY_COLUMNS), backfill=is_backfill)

    def _save_drops(self, counts: Counter[tuple[str | None, str]]) -> None:
        """Store the counts directly, since only the worker's thread may use its DropCounter."""
        if counts:
            stored_counts = Counter[tuple[str, str]]()
            for (host, reason), value_count in counts.items():
                stored_counts[host if host and is_valid_name(host) else drops.NO_HOST, reason] += value_count
            with self._service.database.begin_transaction() as connection:
                drops.add_drops(connection, stored_counts, time.time_ns() // 1_000, self._service.has_host)

    def _load_cursor(self, latest_step: int) -> _Cursor:
        with self._service.database.open_connection() as connection:
            stored = {name: us // MICROSECONDS_PER_SECOND for name, us in cursors.load_cursors(connection).items()}
        return _Cursor(
            position=stored.get(_POSITION_CURSOR_NAME, max(latest_step - self._backfill_seconds, 0)),
            backfill_end=stored.get(_BACKFILL_END_CURSOR_NAME, latest_step),
        )

    def _save_cursor(self, cursor: _Cursor) -> None:
        times_us = {
            _POSITION_CURSOR_NAME: cursor.position * MICROSECONDS_PER_SECOND,
            _BACKFILL_END_CURSOR_NAME: cursor.backfill_end * MICROSECONDS_PER_SECOND,
        }
        with self._service.database.begin_transaction() as connection:
            cursors.save_cursors(connection, times_us)

    def _update_progress(self, cursor: _Cursor) -> None:
        remaining_fraction = (cursor.backfill_end - cursor.position) / max(self._backfill_seconds, 1)
        self.progress = min(max(1 - remaining_fraction, 0), 1)
