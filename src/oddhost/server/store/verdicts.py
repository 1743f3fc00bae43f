"""The `verdicts` table: a log in which a withdrawn verdict is marked, and never deleted.

`number` is a row's position in the log. `id` identifies the verdict, and recurs if it is given again.
"""

import logging
from collections.abc import Collection

from sqlalchemy import Connection, func, insert, select, update

from oddhost.core.errors import OddhostError
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.serialization import dump_feedback, load_feedback
from oddhost.server.store.schema import verdicts

IS_ACTIVE = verdicts.c.withdrawn_wall_us.is_(None)
SELECT_VERDICTS = select(*(column for column in verdicts.c if column is not verdicts.c.lesson)).order_by(
    verdicts.c.number.desc()
)
"""All verdicts, newest first, without their large feedback records."""

logger = logging.getLogger(__name__)


def insert_verdict(connection: Connection, record: FeedbackRecord, note: str | None, now_us: int) -> None:
    """Append a verdict, and mark any active one with the same id as withdrawn."""
    mark_withdrawn(connection, record.id, now_us)
    values = {
        "id": record.id,
        "host": record.host,
        "start_us": record.start_us,
        "end_us": record.end_us,
        "anomalous": record.anomalous,
        "fault": record.fault,
        "author": record.author,
        "note": note,
        "given_wall_us": now_us,
        "lesson": dump_feedback(record),
    }
    connection.execute(insert(verdicts).values(values))


def mark_withdrawn(connection: Connection, verdict_id: str, now_us: int) -> None:
    """Withdraw a verdict at `now_us`. Its row stays."""
    connection.execute(update(verdicts).where(verdicts.c.id == verdict_id, IS_ACTIVE).values(withdrawn_wall_us=now_us))


def load_active_feedback(connection: Connection) -> list[FeedbackRecord]:
    """Return the feedback records of the active verdicts, oldest first, except any that are damaged."""
    query = select(verdicts.c.id, verdicts.c.lesson).where(IS_ACTIVE).order_by(verdicts.c.number)
    return [record for row in connection.execute(query) if (record := _decode_feedback(row.id, row.lesson))]


def get_feedback(connection: Connection, number: int) -> FeedbackRecord | None:
    """Return the feedback record at a position in the log, or None if it is damaged."""
    row = connection.execute(select(verdicts.c.id, verdicts.c.lesson).where(verdicts.c.number == number)).one()
    return _decode_feedback(row.id, row.lesson)


def _decode_feedback(verdict_id: str, data: bytes) -> FeedbackRecord | None:
    try:
        return load_feedback(data, f"the stored verdict {verdict_id}")
    except OddhostError as error:  # one damaged verdict must not stop the monitoring of every host
        logger.error("Skipping a verdict: %s", error)
        return None


def list_active_ids(connection: Connection) -> list[tuple[int, str]]:
    """Return the number and the id of each active verdict, oldest first."""
    query = select(verdicts.c.number, verdicts.c.id).where(IS_ACTIVE).order_by(verdicts.c.number)
    return [(number, verdict_id) for number, verdict_id in connection.execute(query)]


def get_log_version(connection: Connection) -> tuple[int, ...]:
    """Return a value that changes whenever a verdict is given or withdrawn."""
    return tuple(connection.execute(select(func.count(), func.count(verdicts.c.withdrawn_wall_us))).one())


def get_verdict_host(connection: Connection, verdict_id: str) -> str | None:
    """Return a verdict's host, or None if there is no such verdict."""
    host: str | None = connection.scalar(select(verdicts.c.host).where(verdicts.c.id == verdict_id))
    return host


def find_previously_used_faults(connection: Connection, faults: Collection[str]) -> set[str]:
    """Return those of the fault names that a verdict before the newest one has used, even a withdrawn verdict."""
    is_earlier = verdicts.c.number < select(func.max(verdicts.c.number)).scalar_subquery()
    return set(connection.scalars(select(verdicts.c.fault).where(verdicts.c.fault.in_(faults), is_earlier)))
