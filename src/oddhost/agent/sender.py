"""In-order, at-least-once delivery of the spool to the server.

A record leaves the spool only after the server has acknowledged it. It may therefore be sent twice, and the server
deduplicates it.
"""

import threading

from oddhost.agent.client import RecordsClient, RecordsRejectedError, ServerUnavailableError
from oddhost.agent.log import DeduplicatingLogger, LogFunction
from oddhost.agent.record import AgentRecord
from oddhost.agent.spool import Spool, SpoolEntry
from oddhost.core.backoff import ExponentialBackoff
from oddhost.core.text import format_count

_MAX_BATCH_RECORDS = 256
_MAX_BATCH_BYTES = 500_000
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1, 60
_BACKOFF_JITTER = 0.5  # Keeps the agents of a fleet from retrying all at once.
_MAX_RETRY_AFTER_SECONDS = 600


class BatchUploader:
    """Sends the spool in batches, which halve after a rejection and grow again after each success."""

    def __init__(self, spool: Spool, client: RecordsClient, log: LogFunction) -> None:
        self._spool = spool
        self._client = client
        self._log = log
        self._clock_skew_logger = DeduplicatingLogger(log, "The clocks agree again.")
        self._batch_size = _MAX_BATCH_RECORDS
        self._last_rejected_number = 0

    def drain_spool(self) -> None:
        """Send until the spool is empty. Raises ServerUnavailableError or RecordsRejectedError if records remain."""
        while entries := self._spool.read_oldest(self._batch_size, _MAX_BATCH_BYTES):
            try:
                self._send_batch(entries)
                self._batch_size = min(self._batch_size + 1 + self._batch_size // 4, _MAX_BATCH_RECORDS)
            except RecordsRejectedError as error:
                self._batch_size = max(len(entries) // 2, 1)
                if len(entries) == 1:
                    self._skip_rejected(entries[0], error)

    def _skip_rejected(self, rejected: SpoolEntry, error: RecordsRejectedError) -> None:
        """Drop the `rejected` entry if the server accepts a later one, and otherwise raise `error`.

        While the server rejects every record, as it does above `max_hosts`, the records are not the cause and are kept.
        """
        self._last_rejected_number = max(self._last_rejected_number, rejected.sequence_number)
        while entries := self._spool.read_oldest(1, _MAX_BATCH_BYTES, after=self._last_rejected_number):
            try:
                self._send_batch(entries)
            except RecordsRejectedError:
                self._last_rejected_number = entries[0].sequence_number
            else:
                dropped = format_count(entries[0].sequence_number - rejected.sequence_number, "record")
                self._log(f"warning: dropped {dropped} that the server rejects: {error}")
                return
        raise error

    def _send_batch(self, entries: list[SpoolEntry]) -> None:
        future_count = self._client.send_records([entry.body for entry in entries])
        self._spool.remove_through(entries[-1].sequence_number)
        self._last_rejected_number = 0
        if future_count:
            self._clock_skew_logger.report_failure(
                "the server drops records, since this host's clock is over five minutes ahead of its own"
            )
        else:
            self._clock_skew_logger.report_success()


class BackgroundSender:
    """Spools records and uploads them in a thread, so that a slow server never delays collection."""

    def __init__(self, spool: Spool, client: RecordsClient, log: LogFunction) -> None:
        self._spool = spool
        self._url = client.url
        self._uploader = BatchUploader(spool, client, log)
        self._failure_logger = DeduplicatingLogger(log, f"Sending to {client.url} works again.")
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._thread_error: Exception | None = None
        # A daemon, so that a request that hangs does not keep the process alive.
        self._thread = threading.Thread(target=self._run_thread, daemon=True)
        self._thread.start()

    def add_record(self, record: AgentRecord) -> None:
        """Spool `record` for upload. Raises the exception that ended the upload thread, if any."""
        self._spool.append(record.to_json().encode())
        self._wake_event.set()
        if self._thread_error:
            raise self._thread_error

    def stop(self, timeout_seconds: float) -> bool:
        """Request one last upload attempt, and return whether the thread ended within `timeout_seconds`."""
        self._stop_event.set()
        self._wake_event.set()
        self._thread.join(timeout_seconds)
        return not self._thread.is_alive()

    def _run_thread(self) -> None:
        try:
            self._upload_until_stopped()
        except Exception as error:
            self._thread_error = error

    def _upload_until_stopped(self) -> None:
        backoff = ExponentialBackoff(_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, jitter=_BACKOFF_JITTER)
        while True:
            self._wake_event.clear()
            is_last_attempt = self._stop_event.is_set()
            try:
                self._uploader.drain_spool()
            except (ServerUnavailableError, RecordsRejectedError) as error:
                self._failure_logger.report_failure(
                    f"cannot send to {self._url}: {error}; records are queued in {self._spool.path}"
                )
                retry_after_seconds = error.retry_after_seconds if isinstance(error, ServerUnavailableError) else 0
                self._stop_event.wait(min(retry_after_seconds, _MAX_RETRY_AFTER_SECONDS) + backoff.record_failure())
            else:
                self._failure_logger.report_success()
                backoff.reset()
                if not self._stop_event.is_set():
                    self._wake_event.wait()
            if is_last_attempt:
                return
