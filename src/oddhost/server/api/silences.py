"""The routes for silences and maintenance windows."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StrictBool

from oddhost.core.errors import OddhostError
from oddhost.core.text import format_iso_time
from oddhost.core.time import from_us, to_us
from oddhost.server.api.parameters import API_PREFIX, NO_NUL_PATTERN
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.context import ServerDependency
from oddhost.server.ingest.reorder_buffer import MAX_NAME_LENGTH
from oddhost.server.store import silences
from oddhost.server.store.silences import Silence

router = APIRouter(prefix=API_PREFIX, tags=["silences"])

_VALID_TIMES_US = range(to_us(datetime(9999, 1, 1)))


class NewSilence(BaseModel):
    model_config = ConfigDict(extra="forbid")

    hosts: str = Field(
        min_length=1,
        max_length=2 * MAX_NAME_LENGTH,
        pattern=NO_NUL_PATTERN,
        description="A host name, or a pattern with the wildcards `*` and `?`",
    )
    start: AwareDatetime | None = Field(None, description="Default: now")
    end: AwareDatetime
    maintenance: StrictBool = Field(True, description="Also exclude the hosts' records from detection and learning")
    note: str | None = Field(None, max_length=2_000, pattern=NO_NUL_PATTERN)


@router.get("/silences")
def list_silences(server: ServerDependency, _: OperatorPrincipal) -> dict[str, list[dict[str, Any]]]:
    """List the active and scheduled silences, ordered by start."""
    with server.database.open_connection() as connection:
        current_silences = silences.list_silences(connection, server.service.clock())
    return {"silences": [_serialize_silence(silence) for silence in current_silences]}


@router.post("/silences", status_code=201)
def add_silence(body: NewSilence, server: ServerDependency, principal: OperatorPrincipal) -> dict[str, Any]:
    """Create a silence. Its author is the token's name."""
    now_us = server.service.clock()
    range_us = (_convert_time("start", body.start) if body.start else now_us, _convert_time("end", body.end))
    with server.database.begin_transaction() as connection:
        silence = silences.add_silence(
            connection, body.hosts, range_us, body.maintenance, principal.name, body.note, now_us
        )
    return _serialize_silence(silence)


@router.delete("/silences/{id}", status_code=204)
def end_silence(id: Annotated[int, Path(ge=0, lt=2**63)], server: ServerDependency, _: OperatorPrincipal) -> None:
    """End an active silence now, or delete a scheduled one."""
    with server.database.begin_transaction() as connection:
        silences.end_silence(connection, id, server.service.clock())


def _convert_time(field_name: str, time: datetime) -> int:
    if (time_us := to_us(time)) not in _VALID_TIMES_US:
        raise OddhostError(f"`{field_name}` must be between the years 1970 and 9998, got {time.isoformat()}")
    return time_us


def _serialize_silence(silence: Silence) -> dict[str, Any]:
    return {
        "id": silence.id,
        "hosts": silence.hosts,
        "start": format_iso_time(from_us(silence.start_us)),
        "end": format_iso_time(from_us(silence.end_us)),
        "maintenance": silence.maintenance,
        "author": silence.author,
        "note": silence.note,
    }
