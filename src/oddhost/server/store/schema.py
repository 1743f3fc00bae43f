"""The tables. Times are microseconds since 1970: in event time, or in wall time where a name contains `wall`.

Table and column names are part of the stored format. The comments explain those whose names differ from the code's.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

metadata = MetaData()
_SERIAL = BigInteger().with_variant(Integer, "sqlite")


class _LenientJson(TypeDecorator[Any]):
    """JSON that reads as None if its text is damaged, which SQLite permits. An error would fail the whole query."""

    impl = JSON
    cache_ok = True

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], Any] | None:
        if (parse_json := super().result_processor(dialect, coltype)) is None:
            return None

        def try_parse_json(value: Any) -> Any:
            try:
                return parse_json(value)
            except (TypeError, ValueError):
                return None

        return try_parse_json


def _not_null_column(name: str, column_type: Any) -> Column[Any]:
    return Column(name, column_type, nullable=False)


inbox = Table(
    "inbox",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    _not_null_column("feed", Text),
    _not_null_column("arrived_wall_us", BigInteger),
    _not_null_column("body", LargeBinary),
    sqlite_autoincrement=True,
)
"""Acknowledged requests, kept until their data is in `records`. `feed` is the name of the ingest adapter."""

hosts = Table(
    "hosts",
    metadata,
    Column("name", Text, primary_key=True),
    _not_null_column("first_us", BigInteger),
    _not_null_column("last_us", BigInteger),
    _not_null_column("arrived_wall_us", BigInteger),
    _not_null_column("layout", Text),
    Column("interval", Double),
    _not_null_column("records_needed", Integer),
    Column("score", Double),
    _not_null_column("heat", LargeBinary),
    Column("trouble", Text),
    Column("evaluated_wall_us", BigInteger, nullable=False, server_default="0"),
)
"""The latest status of each host. `heat` holds its score buckets, and `trouble` its last evaluation error."""

layouts = Table(
    "layouts",
    metadata,
    Column("id", Text, primary_key=True),
    _not_null_column("names", JSON),
    Column("late_wall_us", BigInteger),
)
"""Lists of metric names. `id` is the hash of `names`. `late_wall_us` is when a late record last used the layout."""

records = Table(
    "records",
    metadata,
    Column("host", Text, primary_key=True),
    Column("time_us", BigInteger, primary_key=True),
    _not_null_column("layout", Text),
    _not_null_column("readings", LargeBinary),
    _not_null_column("judged", Boolean),
    Column("score", Double),
    Column("evaluated_count", Integer),
    sqlite_with_rowid=False,
)
"""`readings` are little-endian doubles in the layout's order. `judged` marks the records that were evaluated.
If late values were appended to such a record, `evaluated_count` is the number of values that the detector saw."""

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("host", Text, primary_key=True),
    _not_null_column("through_us", BigInteger),
    _not_null_column("state", LargeBinary),
)
"""The compressed state of each host's detector after its records up to `through_us`."""

incidents = Table(
    "incidents",
    metadata,
    Column("id", Text, primary_key=True),
    _not_null_column("host", Text),
    _not_null_column("start_us", BigInteger),
    Column("end_us", BigInteger),
    _not_null_column("severity", Text),
    Column("fault", Text),
    _not_null_column("score", Double),
    Column("ending", Text),
    Column("anomalous", Boolean),
    _not_null_column("metrics", _LenientJson),
    _not_null_column("backfilled", Boolean),
    Column("episode", LargeBinary),
    Column("cause", Text),
    Column("exhaustion_us", BigInteger),
    Column("seconds_left", Double),
    Index("incidents_by_start", "start_us", "id"),
    Index("incidents_by_host", "host", "start_us"),
    Index("incidents_by_end", "end_us"),
)
"""`episode` is the serialized incident record. It is null only for a `no data` or a `not evaluated` incident.
`cause` is the drop reason of a `not evaluated` incident."""

verdicts = Table(
    "verdicts",
    metadata,
    Column("number", _SERIAL, primary_key=True),
    _not_null_column("id", Text),
    _not_null_column("host", Text),
    _not_null_column("start_us", BigInteger),
    _not_null_column("end_us", BigInteger),
    _not_null_column("anomalous", Boolean),
    Column("fault", Text),
    Column("author", Text),
    Column("note", Text),
    _not_null_column("given_wall_us", BigInteger),
    Column("withdrawn_wall_us", BigInteger),
    _not_null_column("lesson", LargeBinary),
    Index("verdicts_by_id", "id"),
    sqlite_autoincrement=True,
)
"""Every verdict that was given, including the withdrawn ones. `lesson` is the serialized feedback record."""

events = Table(
    "events",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    _not_null_column("incident", Text),
    _not_null_column("change", Text),
    _not_null_column("made_wall_us", BigInteger),
    _not_null_column("handled", Boolean),
    UniqueConstraint("incident", "change", name="one_event_per_change"),
    Index("events_to_handle", "handled", "id"),
    sqlite_autoincrement=True,
)
"""The `opened`, `closed` and `reopened` events of live incidents, committed with them. The notifier handles them."""

silences = Table(
    "silences",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    _not_null_column("hosts", Text),
    _not_null_column("start_us", BigInteger),
    _not_null_column("end_us", BigInteger),
    _not_null_column("maintenance", Boolean),
    Column("author", Text),
    Column("note", Text),
    sqlite_autoincrement=True,
)
"""Silences and maintenance windows. `hosts` is a name, or a glob pattern with `*` and `?`."""

notifications = Table(
    "notifications",
    metadata,
    Column("id", Text, primary_key=True),
    _not_null_column("made_wall_us", BigInteger),
    _not_null_column("message", JSON),
)
"""The notifications that are firing, each with its last message."""

outbox = Table(
    "outbox",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    _not_null_column("receiver", Text),
    _not_null_column("message", JSON),
    _not_null_column("made_wall_us", BigInteger),
    Index("outbox_by_receiver", "receiver", "id"),
    sqlite_autoincrement=True,
)
"""The messages that have not been delivered yet."""

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    _not_null_column("role", Text),
    Column("digest", Text, nullable=False, unique=True),
    _not_null_column("made_wall_us", BigInteger),
)

cursors = Table("cursors", metadata, Column("name", Text, primary_key=True), _not_null_column("time_us", BigInteger))
"""The position of each poller."""

plans = Table(
    "plans",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    _not_null_column("host", Text),
    _not_null_column("plan", JSON),
    _not_null_column("status", Text),
    Column("incident", Text),
    _not_null_column("made_wall_us", BigInteger),
    Column("approved_by", Text),
    Column("held", Text),
    Column("outcome", Text),
    Index("plans_by_status", "status"),
    Index("plans_by_incident", "incident"),
    sqlite_autoincrement=True,
)
"""Placement plans. `held` is the reason why a plan is on hold."""

plan_steps = Table(
    "plan_steps",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("plan", BigInteger),
    _not_null_column("made_wall_us", BigInteger),
    _not_null_column("author", Text),
    _not_null_column("text", Text),
    Index("steps_by_plan", "plan", "id"),
    sqlite_autoincrement=True,
)
"""The log of the placement controller. An entry without a plan records the start of a VM."""

migrations = Table(
    "migrations",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    _not_null_column("plan", BigInteger),
    _not_null_column("position", Integer),
    _not_null_column("vm", Text),
    _not_null_column("roles", JSON),
    _not_null_column("silences", JSON),
    _not_null_column("start_wall_us", BigInteger),
    Column("end_wall_us", BigInteger),
    _not_null_column("arrived", Boolean),
    Column("sizes", JSON),
    sqlite_autoincrement=True,
)
"""Started VM migrations. `roles` and `silences` are keyed by the monitored names of source, destination and VM.
`sizes` has the CPUs and the memory of each role, and is null in rows of release 0.1.0."""

shards = Table(
    "shards",
    metadata,
    Column("owner", Text, primary_key=True),
    _not_null_column("number", Integer),
    _not_null_column("done_id", BigInteger),
    _not_null_column("done_wall_us", BigInteger),
    _not_null_column("reported_wall_us", BigInteger),
    _not_null_column("status", JSON),
)
"""The shards of a cluster: the one actor that may write for each, and that actor's progress through the inbox."""

drops = Table(
    "drops",
    metadata,
    Column("host", Text, primary_key=True),
    Column("reason", Text, primary_key=True),
    _not_null_column("value_count", BigInteger),
    _not_null_column("last_wall_us", BigInteger),
)
"""The totals of the values that were dropped or not evaluated. `host` may be empty, or absent from `hosts`."""

drop_watermarks = Table(
    "drop_watermarks",
    metadata,
    Column("shard_index", Integer, primary_key=True),
    Column("shard_count", Integer, primary_key=True),
    _not_null_column("processed_id", BigInteger),
    _not_null_column("processed_wall_us", BigInteger),
)
"""The inbox position up to which each worker's drops are included in `drops`."""

dropped_notifications = Table(
    "dropped_notifications",
    metadata,
    Column("incident", Text, primary_key=True),
    Column("receiver", Text, primary_key=True),
    Column("status", Text, primary_key=True),
    _not_null_column("reason", Text),
    _not_null_column("dropped_wall_us", BigInteger),
)
"""The messages about an incident that will never be delivered. `status` is the message's: firing or resolved."""

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    _not_null_column("token_name", Text),
    _not_null_column("token_proof", Text),
    _not_null_column("expires_wall_us", BigInteger),
)
"""Console sessions. `digest` is the hash of the cookie, and `token_proof` that of the cookie with the token's hash."""

write_probes = Table(
    "write_probes", metadata, Column("id", Text, primary_key=True), _not_null_column("data", LargeBinary)
)
"""Temporary rows that test whether the database accepts writes again."""

senders = Table(
    "senders",
    metadata,
    Column("instance", Text, primary_key=True),
    _not_null_column("version", BigInteger),
    _not_null_column("state", Text),
    _not_null_column("updated_wall_us", BigInteger),
)
"""The Prometheus senders of each value of the host label, with their host names, as JSON."""
