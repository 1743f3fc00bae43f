"""The JSON shapes of incidents, verdicts and suggestions, shared by `--json`, the HTTP API and its client.

Times are ISO 8601 strings in UTC, and a number that is not finite is null. The shapes are TypedDicts so that Pydantic
can validate them while a scan does not pay for importing it.

The class names are public as OpenAPI component names. The classes have no docstrings, because Pydantic would publish
them in the OpenAPI schema.
"""

from typing import NotRequired

# Before Python 3.12, Pydantic rejects typing.TypedDict.
from typing_extensions import TypedDict


class Blame(TypedDict):
    name: str
    actual: float | None
    expected: float | None
    unit: str | None
    rate: bool
    gradual: bool
    stuck: NotRequired[bool]


class DroppedNotification(TypedDict):
    receiver: str
    status: str
    reason: str
    time: str


class Incident(TypedDict):
    id: str
    host: str
    start: str
    end: str | None
    severity: str
    fault: str | None
    score: float | None
    ending: str | None
    anomalous: bool | None
    summary: str
    metrics: list[Blame]
    kind: NotRequired[str]
    exhaustion_time: NotRequired[str | None]
    cause: NotRequired[str]
    dropped_notifications: NotRequired[list[DroppedNotification]]


class Verdict(TypedDict):
    id: str
    host: str
    start: str
    end: str
    anomalous: bool
    fault: str | None
    author: str | None


class Suggestion(TypedDict):
    host: str
    start: str
    end: str
    closeness: float
    metrics: list[str]
