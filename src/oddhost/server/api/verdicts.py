"""The routes that create, list and withdraw verdicts, and that suggest time ranges to label."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, StrictBool

from oddhost.core.errors import OddhostError
from oddhost.core.incident import Verdict, VerdictInput
from oddhost.report import schemas
from oddhost.report.serialization import serialize_suggestion, serialize_verdict
from oddhost.server.api import responses
from oddhost.server.api.parameters import API_PREFIX, DEFAULT_PAGE_SIZE, Name, Note, PageSize, Timestamp, split_page
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.context import ServerDependency
from oddhost.server.store.verdict_queries import list_active_verdicts

router = APIRouter(prefix=API_PREFIX, tags=["verdicts"])


class NewVerdict(BaseModel):
    """A verdict on an `incident`, or on the range from `start` to `end` of a `host`."""

    model_config = ConfigDict(extra="forbid")

    incident: Name | None = None
    host: Name | None = None
    start: Timestamp | None = None
    end: Timestamp | None = None
    anomalous: StrictBool
    fault: Note | None = None
    note: Note | None = None


@router.post("/verdicts")
def give_verdict(principal: OperatorPrincipal, server: ServerDependency, body: NewVerdict) -> responses.NotedVerdict:
    """Label an incident or a time range. The verdict's author is the token's name."""
    verdict_input = VerdictInput(body.anomalous, (body.fault or "").strip() or None, principal.name)
    note = body.note or None
    if body.incident and not (body.host or body.start or body.end):
        verdict = server.service.label_incident(body.incident, verdict_input, note)
    elif body.host and body.start and body.end and not body.incident:
        verdict = server.service.label_range(body.host, body.start, body.end, verdict_input, note)
    else:
        raise OddhostError("give either `incident`, or all of `host`, `start` and `end`")
    return _serialize_with_note(verdict, note)


@router.get("/verdicts")
def list_verdicts(
    _: OperatorPrincipal,
    server: ServerDependency,
    host: Name | None = None,
    cursor: Annotated[int | None, Query(ge=0, le=2**53)] = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> responses.Verdicts:
    """List the verdicts that are not withdrawn, newest first."""
    with server.database.open_connection() as connection:
        verdicts = list_active_verdicts(connection, host=host, before_number=cursor, limit=limit + 1)
    page, next_cursor = split_page(verdicts, limit, lambda verdict: verdict.number)
    return responses.Verdicts(
        verdicts=[_serialize_with_note(verdict.to_verdict(), verdict.note) for verdict in page], next=next_cursor
    )


@router.delete("/verdicts/{verdict_id}")
def withdraw_verdict(_: OperatorPrincipal, server: ServerDependency, verdict_id: Name) -> schemas.Verdict:
    """Withdraw a verdict and return it."""
    return serialize_verdict(server.service.withdraw_verdict(verdict_id))


@router.get("/suggestions")
def list_suggestions(
    _: OperatorPrincipal, server: ServerDependency, limit: Annotated[int, Query(ge=1, le=100)] = 10
) -> responses.Suggestions:
    """List recent time ranges that opened no incident, the most informative to label first."""
    suggestions = server.service.get_suggestions(limit)
    return responses.Suggestions(suggestions=[serialize_suggestion(suggestion) for suggestion in suggestions])


def _serialize_with_note(verdict: Verdict, note: str | None) -> responses.NotedVerdict:
    return {**serialize_verdict(verdict), "note": note}
