"""The bodies of the API's responses. Times are ISO 8601 strings in UTC; docs/api.md describes each field.

The names of these classes and their fields are published in the OpenAPI document, so they must not change.
The shapes that the command line shares (incident, verdict and suggestion) are in `oddhost.report.schemas`.
"""

from pydantic import BaseModel, Field

from oddhost.placement.plan import PlanKind
from oddhost.report import schemas
from oddhost.server.store.plans import PlanStatus


class Problem(BaseModel):
    detail: str


class Receipt(BaseModel):
    accepted: int
    future: int
    judged: bool
    late_count: int = 0


class NotedVerdict(schemas.Verdict):
    note: str | None


class Drop(BaseModel):
    reason: str
    count: int
    last: str
    harmless: bool
    explanation: str


class UnknownHostDrop(Drop):
    host: str | None


class Drops(BaseModel):
    drops: list[UnknownHostDrop]


class Host(BaseModel):
    name: str
    first: str
    last: str
    interval: float | None
    records_needed: int
    score: float | None
    trouble: str | None
    drops: list[Drop]


class _PaginatedResponse(BaseModel):
    next: str | None


class Incidents(_PaginatedResponse):
    incidents: list[schemas.Incident]


class Verdicts(_PaginatedResponse):
    verdicts: list[NotedVerdict]


class Hosts(_PaginatedResponse):
    hosts: list[Host]


class Suggestions(BaseModel):
    suggestions: list[schemas.Suggestion]


class Placed(BaseModel):
    vm: str
    host: str


class Candidate(BaseModel):
    host: str
    fits: bool
    load: float
    health: float
    reasons: list[str]


class Placement(BaseModel):
    placed: list[Placed]
    unplaced: list[str]
    why_unplaced: dict[str, str]
    ranking: list[Candidate]
    started: bool


class Guest(BaseModel):
    name: str
    cpus: float
    memory_gb: float
    group: str | None
    pinned: bool


class Member(BaseModel):
    name: str
    cpus: float
    memory_gb: float
    allocated_cpus: float
    allocated_memory_gb: float
    health: float
    unwell: bool
    reason: str
    advice_only: bool
    vms: list[Guest]


class Cluster(BaseModel):
    hosts: list[Member]


class Move(BaseModel):
    vm: str
    source: str = Field(alias="from")
    to: str
    reason: str


class Step(BaseModel):
    time: str
    author: str
    text: str


class Plan(BaseModel):
    id: int
    status: PlanStatus
    host: str
    kind: PlanKind
    reason: str
    moves: list[Move]
    unplaced: list[str]
    why_unplaced: dict[str, str]
    proven_best: bool
    fingerprint: str
    incident: str | None
    made: str
    approved_by: str | None
    held: str | None
    outcome: str | None
    steps: list[Step]


class Plans(_PaginatedResponse):
    plans: list[Plan]
