"""HTTP client for a server's API. It needs neither the `server` extra nor Numba."""

import json
import ssl
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, PlainValidator

from oddhost.core.credentials import load_token
from oddhost.core.errors import OddhostError
from oddhost.core.incident import Incident, Suggestion, Verdict, VerdictInput
from oddhost.core.text import format_iso_time
from oddhost.report.serialization import parse_incident, parse_suggestion, parse_verdict

_TIMEOUT_SECONDS = 60
_PAGE_SIZE = 1_000


# These models ignore unknown fields, which a later version of the server may add.
class _Page(BaseModel):
    next: str | int | None


class _VerdictPage(_Page):
    verdicts: list[Annotated[Verdict, PlainValidator(parse_verdict)]]


class _IncidentPage(_Page):
    incidents: list[Annotated[Incident, PlainValidator(parse_incident)]]


class _HostSummary(BaseModel):
    name: str


class _HostPage(_Page):
    hosts: list[_HostSummary]


class _SuggestionList(BaseModel):
    suggestions: list[Annotated[Suggestion, PlainValidator(parse_suggestion)]]


class _ErrorBody(BaseModel):
    detail: object


T = TypeVar("T")
PageT = TypeVar("PageT", bound=_Page)


@dataclass(frozen=True)
class ApiClient:
    """Client for the server at `url`, authenticated with the operator token in ODDHOST_TOKEN.

    Every method raises OddhostError if the request fails, is rejected, or gets a response of the wrong shape.
    """

    url: str

    def list_host_names(self) -> set[str]:
        """Return the names of all hosts that the server monitors."""
        return {host.name for page in self._iter_pages("hosts", _HostPage) for host in page.hosts}

    def list_incidents(self, since: datetime) -> list[Incident]:
        """Return the incidents that the API selects for its `since` parameter."""
        pages = self._iter_pages("incidents", _IncidentPage, since=since.isoformat())
        return [incident for page in pages for incident in page.incidents]

    def list_verdicts(self) -> list[Verdict]:
        """Return the active verdicts, oldest first."""
        return [verdict for page in self._iter_pages("verdicts", _VerdictPage) for verdict in page.verdicts][::-1]

    def list_suggestions(self) -> list[Suggestion]:
        """Return the ranges that the server suggests for labelling, most informative first."""
        return self._call("GET", "suggestions", _SuggestionList.model_validate).suggestions

    def label_incident(self, incident_id: str, label: VerdictInput) -> Verdict:
        """Save a verdict on an incident. Its author is the token's name, not `label.author`."""
        return self._post_verdict(label, incident=incident_id)

    def label_range(self, host: str, start: datetime, end: datetime, label: VerdictInput) -> Verdict:
        """Save a verdict on an inclusive time range. Its author is the token's name, not `label.author`."""
        return self._post_verdict(label, host=host, start=format_iso_time(start), end=format_iso_time(end))

    def withdraw_verdict(self, verdict_id: str) -> Verdict:
        """Withdraw a verdict and return it."""
        try:
            path = f"verdicts/{quote(verdict_id, safe='')}"
        except UnicodeEncodeError:
            raise OddhostError(f"the verdict id {verdict_id!r} is not valid UTF-8") from None
        return self._call("DELETE", path, parse_verdict)

    def _post_verdict(self, label: VerdictInput, **subject: str) -> Verdict:
        body = json.dumps({**subject, "anomalous": label.anomalous, "fault": label.fault})
        return self._call("POST", "verdicts", parse_verdict, content=body)

    def _iter_pages(self, path: str, page_model: type[PageT], **query: str) -> Iterator[PageT]:
        seen_cursors = set[str]()

        def parse_page(body: object) -> PageT:
            page = page_model.model_validate(body)
            if str(page.next) in seen_cursors:
                raise ValueError(f"cursor {page.next!r} is repeated, so the pagination would never end")
            return page

        while True:
            page = self._call("GET", path, parse_page, params={**query, "limit": _PAGE_SIZE})
            yield page
            if not page.next:
                return
            query["cursor"] = str(page.next)
            seen_cursors.add(query["cursor"])

    def _call(self, method: str, path: str, parse_body: Callable[[object], T], **request_options: Any) -> T:
        """Send a request and parse its JSON response. `parse_body` raises ValueError for a body of the wrong shape."""
        response = self._send_request(method, path, **request_options)
        status = response.status_code
        try:
            body = response.json()
            if response.is_success:
                return parse_body(body)
            if status == httpx.codes.UNAUTHORIZED:
                reason = "the token in ODDHOST_TOKEN is not valid"
            else:
                reason = str(_ErrorBody.model_validate(body).detail)
        except (ValueError, RecursionError):
            raise OddhostError(f"--server: the response (HTTP {status}) is not from an oddhost server") from None
        raise OddhostError(f"the server returned HTTP {status}: {reason:.500}")

    def _send_request(self, method: str, path: str, **request_options: Any) -> httpx.Response:
        if (token := load_token()) is None:
            raise OddhostError("--server needs an operator token in ODDHOST_TOKEN")
        try:
            return httpx.request(
                method,
                f"{self.url.rstrip('/')}/api/v1/{path}",
                headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
                timeout=_TIMEOUT_SECONDS,
                verify=ssl.create_default_context(),
                **request_options,
            )
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise OddhostError(f"--server: {error}") from None
