"""The HTTP client of the server's records API.

It uses http.client because importing httpx would add 13 MB to an agent of 28 MB.
"""

import http.client
import json
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from oddhost.core.credentials import load_token
from oddhost.core.errors import OddhostError
from oddhost.sources.tls import create_ssl_context

# The server may take ten seconds to evaluate the records that it has stored.
_TIMEOUT_SECONDS = 30
_MAX_RESPONSE_BYTES = 1 << 16
_MAX_DETAIL_LENGTH = 200
_MAX_RETRY_AFTER_DIGITS = 9
_REJECTION_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
# The URL is not quoted, since it may contain a password.
_INVALID_URL_MESSAGE = "--server must be like https://oddhost.example.org:8460, with no user, password or query"


class RecordsRejectedError(Exception):
    """The server rejected these records, and may accept others."""


class ServerUnavailableError(Exception):
    """No records can be sent at present. `retry_after_seconds` is the server's Retry-After header, or 0."""

    def __init__(self, cause: str, retry_after_seconds: int = 0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


class RecordsClient:
    """Sends records to an oddhost server, with one connection for each request.

    Parameters
    ----------
    url : str
        The server's base URL.
    token_file : Path or None
        The file with the bearer token. None takes the token from ODDHOST_TOKEN.
    ca_file : Path or None
        PEM certificates to trust for HTTPS. None trusts the system's.
    """

    def __init__(self, url: str, token_file: Path | None, ca_file: Path | None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise OddhostError(_INVALID_URL_MESSAGE) from None
        has_valid_characters = url.isprintable() and " " not in url and parts.path.isascii()
        has_extra_parts = "@" in parts.netloc or bool(parts.query)
        if parts.scheme not in ("http", "https") or not self._host or not has_valid_characters or has_extra_parts:
            raise OddhostError(_INVALID_URL_MESSAGE)
        if ca_file and parts.scheme == "http":
            raise OddhostError("--ca-file needs a --server that begins with https://")
        self.url = url
        self._token_file = token_file
        self._path = f"{parts.path.rstrip('/')}/api/v1/records"
        self._ssl_context = create_ssl_context(ca_file) if parts.scheme == "https" else None
        self._load_token()  # Fails at startup, not at the first request.

    def send_records(self, records: list[bytes]) -> int:
        """Post `records`, each a JSON object, and return how many the server dropped for being ahead of its clock.

        Raises RecordsRejectedError or ServerUnavailableError unless the server acknowledges the request.
        """
        try:
            headers = {"Authorization": f"Bearer {self._load_token()}", "Content-Type": "application/json"}
            with closing(self._create_connection()) as connection:
                response = self._post(connection, b"[" + b",".join(records) + b"]", headers)
                body = _parse_json_object(response.read(_MAX_RESPONSE_BYTES))
        except (OSError, http.client.HTTPException, OddhostError) as error:
            raise ServerUnavailableError(getattr(error, "strerror", None) or str(error)[:_MAX_DETAIL_LENGTH]) from None
        # A proxy or a login page may also respond with status 200.
        if response.status == HTTPStatus.OK and "accepted" in body and isinstance(body.get("future"), int):
            return int(body["future"])
        is_unauthorized = response.status == HTTPStatus.UNAUTHORIZED
        detail = "unknown token" if is_unauthorized else body.get("detail", "not an oddhost response")
        cause = f"status {response.status}, {str(detail)[:_MAX_DETAIL_LENGTH]}"
        if response.status in _REJECTION_STATUSES:
            raise RecordsRejectedError(cause)
        retry_after = response.getheader("Retry-After", "")
        is_seconds = retry_after.isdecimal() and len(retry_after) <= _MAX_RETRY_AFTER_DIGITS
        raise ServerUnavailableError(cause, int(retry_after) if is_seconds else 0)

    def _create_connection(self) -> http.client.HTTPConnection:
        if self._ssl_context:
            return http.client.HTTPSConnection(
                self._host, self._port or 443, timeout=_TIMEOUT_SECONDS, context=self._ssl_context
            )
        return http.client.HTTPConnection(self._host, self._port or 80, timeout=_TIMEOUT_SECONDS)

    def _post(
        self, connection: http.client.HTTPConnection, body: bytes, headers: dict[str, str]
    ) -> http.client.HTTPResponse:
        connection.connect()
        # A server that rejects a body may respond and close the connection before all of it is sent.
        with suppress(ConnectionError):
            connection.request("POST", self._path, body, headers)
        return connection.getresponse()

    def _load_token(self) -> str:
        """Read the token anew, so that it can be replaced while the agent runs."""
        if (token := load_token(self._token_file)) is None:
            raise OddhostError(
                "--server needs a token in ODDHOST_TOKEN or --token-file; `oddhost token add NAME --sender` makes one"
            )
        return token


def _parse_json_object(body: bytes) -> dict[str, Any]:
    """Return the JSON object in `body`, or an empty one if `body` is anything else."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
