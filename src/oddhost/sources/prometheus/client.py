"""A client for the Prometheus HTTP API.

No error message contains a secret, or the response of a proxy, which might contain one.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import httpx
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from oddhost.core.credentials import read_secret_file
from oddhost.core.errors import InputError, OddhostError
from oddhost.sources.prometheus.access import AccessOptions, QueryTooLargeError, is_url
from oddhost.sources.prometheus.promql import escape_label_name
from oddhost.sources.tls import create_ssl_context

# Longer than Prometheus's own query timeout, so that its error message arrives first.
_TIMEOUT = httpx.Timeout(130, connect=10)
_MAX_ERROR_LENGTH = 300
_VALID_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)
# Without these, Thanos and VictoriaMetrics answer with what their reachable stores have. Prometheus ignores them.
_COMPLETE_RESPONSE_PARAMETERS = {"partial_response": "false", "deny_partial_response": "1"}
# A query frontend may drop those parameters. These are Thanos's warnings about a store that failed.
_PARTIAL_RESPONSE_WARNING = re.compile("(fetch|receive) series|rpc error|no store|partial (response|result)", re.I)
# The limits of Prometheus, VictoriaMetrics, Thanos and Mimir that a shorter time range may satisfy.
_LIMIT_ERROR = re.compile(
    "too many (samples|points)|timeout exceeded|deadline exceeded|cannot (select|process) more than|not enough memory"
    "|timeseries exceeds|exceeded (the )?max|exceeded [a-z]+ limit|time range exceeds"
)
_WRONG_URL_ADVICE = "specify the URL that precedes /api/v1, with any path prefix"
_ADVICE_BY_STATUS = {
    400: "if the server uses TLS, start the URL with https://",
    401: "check the username and password, or the bearer token",
    403: "these credentials have no permission to query",
    404: _WRONG_URL_ADVICE,
}


class RangeSeries(BaseModel):
    """One series of a range query's result."""

    metric: dict[str, str]
    values: Any = None
    """Pairs of time and value, or None for a native histogram. They are too many to validate one by one."""


class _InstantSeries(BaseModel):
    value: tuple[Any, FiniteFloat]


class _InstantData(BaseModel):
    result: Annotated[list[_InstantSeries], Field(min_length=1)]


class _RangeData(BaseModel):
    result: list[RangeSeries]


class _SuccessResponse(BaseModel):
    warnings: list[str] | None = None
    is_partial: bool = Field(default=False, alias="isPartial")


class _InstantResponse(_SuccessResponse):
    data: _InstantData


class _RangeResponse(_SuccessResponse):
    data: _RangeData


class _LabelValuesResponse(_SuccessResponse):
    data: list[str] | None


_Response = TypeVar("_Response", bound=_SuccessResponse)


class PrometheusClient:
    """Sends queries to one Prometheus server.

    Each method raises InputError if the request fails or the response is partial or not in Prometheus's format,
    and QueryTooLargeError if the response exceeds `max_bytes` or the query exceeds a limit of the server.

    Attributes
    ----------
    name : str
        The URL without credentials, for messages.
    """

    def __init__(self, url: str, access: AccessOptions) -> None:
        parsed_url = _parse_url(url)
        self.name = str(parsed_url.copy_with(userinfo=b"")).rstrip("/")
        self._access = access
        self._username = access.username or parsed_url.username
        self._password = access.password or parsed_url.password
        if self._username and (access.bearer_token or access.bearer_token_file):
            raise OddhostError("specify either a username or a bearer token for Prometheus, not both")
        if not self._username and (self._password or access.password_file):
            raise OddhostError("the password for Prometheus requires a username")
        self._build_headers()  # fail before the first request if they are invalid
        self._http = httpx.Client(
            base_url=f"{self.name}/api/v1", timeout=_TIMEOUT, verify=create_ssl_context(access.ca_file)
        )

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def fetch_server_time(self, max_bytes: int) -> float:
        """Return the time of the server's clock, in seconds since 1970."""
        return self._get("query", _InstantResponse, max_bytes, query="vector(time())").data.result[0].value[1]

    def fetch_label_values(self, label: str, max_bytes: int) -> list[str]:
        """Return all values of a label."""
        return self._get(f"label/{escape_label_name(label)}/values", _LabelValuesResponse, max_bytes).data or []

    def query_range(
        self, query: str, start: int, end: int, step: int, max_bytes: int
    ) -> tuple[list[RangeSeries], list[str]]:
        """Evaluate a range query, with times in seconds, and return its series and the server's warnings."""
        response = self._get("query_range", _RangeResponse, max_bytes, query=query, start=start, end=end, step=step)
        return response.data.result, response.warnings or []

    def _get(self, path: str, response_type: type[_Response], max_bytes: int, **parameters: str | float) -> _Response:
        password = _read_secret(self._access.password_file) or self._password
        auth = (self._username, password) if self._username else None
        headers = self._build_headers()
        parameters |= _COMPLETE_RESPONSE_PARAMETERS
        body = bytearray()
        try:
            with self._http.stream("GET", path, params=parameters, headers=headers, auth=auth) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > max_bytes:
                        raise QueryTooLargeError(self.name, f"the response is larger than {max_bytes >> 20} MB")
        except httpx.HTTPError as error:
            raise InputError(self.name, _describe_transport_error(error)) from None
        parsed = self._parse_response(response, body, response_type)
        failures = [warning for warning in parsed.warnings or () if _PARTIAL_RESPONSE_WARNING.search(warning)]
        if failures or parsed.is_partial:
            cause = _shorten_message(failures[0]) if failures else "a storage node did not answer"
            raise InputError(self.name, f"the response is partial: {cause}")
        return parsed

    def _build_headers(self) -> dict[str, str]:
        token = _read_secret(self._access.bearer_token_file) or self._access.bearer_token
        headers = {**self._access.headers, **({"Authorization": f"Bearer {token}"} if token else {})}
        headers = {name.strip(): value.strip() for name, value in headers.items()}
        if not all(_VALID_HEADER.fullmatch(f"{name}:{value}") for name, value in headers.items()):
            raise OddhostError("a header or token for Prometheus has characters that HTTP does not allow")
        return headers

    def _parse_response(self, response: httpx.Response, body: bytearray, response_type: type[_Response]) -> _Response:
        status = response.status_code
        try:
            document = json.loads(body)
            if document["status"] == "success":
                return response_type.model_validate(document)
            if status not in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                error = str(document["error"])
                is_too_large = document["errorType"] == "timeout" or _LIMIT_ERROR.search(error)
                cause = _shorten_message(error)
                raise (QueryTooLargeError if is_too_large else InputError)(self.name, cause)
        except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, KeyError, TypeError, RecursionError):
            pass
        if response.is_success:
            raise InputError(self.name, f"the answer is not from Prometheus; {_WRONG_URL_ADVICE}")
        advice = _WRONG_URL_ADVICE if response.is_redirect else _ADVICE_BY_STATUS.get(status)
        cause = f"HTTP {status} {httpx.codes.get_reason_phrase(status)}" + (f"; {advice}" if advice else "")
        raise (QueryTooLargeError if status == httpx.codes.GATEWAY_TIMEOUT else InputError)(self.name, cause)


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if is_url(url) and parsed.host and not (parsed.query or parsed.fragment or "@" in parsed.path):
            return parsed
    except httpx.InvalidURL:
        pass
    # The URL is not quoted, because it may contain a password.
    raise OddhostError("the Prometheus URL should look like http://host:9090, with no ? or #")


def _shorten_message(message: str) -> str:
    """Keep both ends of a long message: VictoriaMetrics quotes the whole query before the cause."""
    message, half_length = " ".join(message.split()), _MAX_ERROR_LENGTH // 2
    return message if len(message) <= _MAX_ERROR_LENGTH else f"{message[: half_length - 3]}...{message[-half_length:]}"


def _read_secret(path: str | Path | None) -> str | None:
    return read_secret_file(path) if path else None


def _describe_transport_error(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "the request timed out"
    if not isinstance(error, httpx.ConnectError):
        return "the connection was closed before the response was complete"
    if match := re.search(r"certificate verify failed: (.*?)\.?( \(|$)", str(error)):
        return f"its certificate is not trusted ({match[1]}); check the host name, or specify a CA file"
    if "[SSL" in str(error):
        return "cannot connect with TLS; if the server does not use TLS, start the URL with http://"
    return f"cannot connect: {str(error).rpartition('] ')[2]}"
