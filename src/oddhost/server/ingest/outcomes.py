"""What became of the records of recent requests, for their receipts."""

from typing import NamedTuple

from oddhost.server.ingest.adapters import HostRecord

_MAX_REQUESTS = 1_000


class RequestOutcome(NamedTuple):
    """The numbers of a request's records that were stored too late for evaluation, and that were not stored."""

    late_count: int = 0
    rejected_count: int = 0


class OutcomeLog:
    """The outcomes of the latest requests whose records have a `request_key`. Only the worker thread may call it."""

    def __init__(self) -> None:
        self._outcomes: dict[str, RequestOutcome] = {}

    def count_record(self, record: HostRecord, *, is_stored: bool) -> None:
        """Count a record that was not evaluated: as late if it `is_stored`, and otherwise as rejected."""
        if record.request_key is None:
            return
        late_count, rejected_count = self._outcomes.get(record.request_key, RequestOutcome())
        self._outcomes[record.request_key] = RequestOutcome(late_count + is_stored, rejected_count + (not is_stored))
        if len(self._outcomes) > _MAX_REQUESTS:
            del self._outcomes[next(iter(self._outcomes))]

    def pop_outcome(self, request_key: str) -> RequestOutcome:
        """Remove and return the outcome of a request that has been processed."""
        return self._outcomes.pop(request_key, RequestOutcome())
