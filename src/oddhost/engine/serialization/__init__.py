"""Detectors, incidents and verdicts as versioned blobs.

Storing maps an object to plain state (mapper.py) and encodes that (blob.py). Loading decodes, migrates an old format
(migration.py), checks the plain state's types, maps it back, and checks the result (validation.py). Each `load_`
function raises OddhostError, naming its `description`, on anything that was not stored by this or an earlier release.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from oddhost.core.errors import OddhostError
from oddhost.engine.detector import HostDetector
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.serialization import mapper
from oddhost.engine.serialization.blob import decode_blob, encode_blob
from oddhost.engine.serialization.mapper import FORMAT_VERSION
from oddhost.engine.serialization.migration import FORMAT_1_DTYPES, migrate_format_1
from oddhost.engine.serialization.validation import validate_feedback, validate_host, validate_incident

DECODE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_Loaded = TypeVar("_Loaded")


def dump_host(detector: HostDetector) -> bytes:
    """Serialize a detector."""
    return encode_blob(FORMAT_VERSION, "host", mapper.store_host(detector))


def load_host(data: bytes, description: str) -> HostDetector:
    """Deserialize a detector."""
    return _load(data, description, "host", mapper.StoredHost, mapper.restore_host, validate_host)


def dump_incident(record: IncidentRecord) -> bytes:
    """Serialize an incident."""
    return encode_blob(FORMAT_VERSION, "incident", mapper.store_incident(record))


def load_incident(data: bytes, description: str) -> IncidentRecord:
    """Deserialize an incident."""
    return _load(data, description, "incident", mapper.StoredIncident, mapper.restore_incident, validate_incident)


def dump_feedback(record: FeedbackRecord) -> bytes:
    """Serialize a verdict."""
    return encode_blob(FORMAT_VERSION, "feedback", mapper.store_feedback(record))


def load_feedback(data: bytes, description: str) -> FeedbackRecord:
    """Deserialize a verdict."""
    return _load(data, description, "feedback", mapper.StoredFeedback, mapper.restore_feedback, validate_feedback)


def dump_feedback_log(records: Iterable[FeedbackRecord]) -> bytes:
    """Serialize a list of verdicts."""
    return encode_blob(FORMAT_VERSION, "feedback log", [mapper.store_feedback(record) for record in records])


def load_feedback_log(data: bytes, description: str) -> list[FeedbackRecord]:
    """Deserialize a list of verdicts."""

    def restore_all(stored: list[mapper.StoredFeedback]) -> list[FeedbackRecord]:
        return [mapper.restore_feedback(record) for record in stored]

    def validate_all(records: list[FeedbackRecord]) -> None:
        for record in records:
            validate_feedback(record)

    return _load(data, description, "feedback log", list[mapper.StoredFeedback], restore_all, validate_all)


def describe_later_format(version: int) -> str:
    """Return the predicate of an error about data that a later release stored."""
    return f"is in state format {version}; this oddhost reads formats up to {FORMAT_VERSION}, so upgrade it"


def _load(
    data: bytes,
    description: str,
    kind: str,
    stored_type: Any,
    restore: Callable[[Any], _Loaded],
    validate: Callable[[_Loaded], None],
) -> _Loaded:
    try:
        blob = decode_blob(data, FORMAT_1_DTYPES)
        if blob.version is None:
            blob = migrate_format_1(blob.value)
        if isinstance(blob.version, int) and blob.version > FORMAT_VERSION:
            raise OddhostError(f"{description} {describe_later_format(blob.version)}")
        if (blob.version, blob.kind) != (FORMAT_VERSION, kind):
            raise ValueError(f"expected a {kind} of format {FORMAT_VERSION}, got {blob.kind} of format {blob.version}")
        loaded = restore(msgspec.convert(blob.value, stored_type))
        validate(loaded)
    except OddhostError:
        raise
    except DECODE_ERRORS as error:
        raise OddhostError(f"{description} is damaged ({error})") from error
    return loaded
