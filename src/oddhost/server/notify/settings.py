"""The `[notify]` table of the service's configuration. A webhook's URL often contains a token, so URLs are secrets."""

import re
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FilePath, SecretStr, field_validator

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")


def validate_http_url(url: str) -> str:
    """Return `url` if it is a valid HTTP or HTTPS URL. The error does not quote it, since it may be a secret."""
    try:
        parsed_url = httpx.URL(url)
    except httpx.InvalidURL:
        parsed_url = httpx.URL()
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host or (parsed_url.port or 0) > 65_535:
        raise ValueError("the URL must be like http://host:port or https://host/path")
    return url


class Endpoint(BaseModel):
    """The connection settings of one receiver.

    Attributes
    ----------
    url : SecretStr
        The URL that messages are posted to.
    headers : dict of str to SecretStr, default={}
        Additional request headers.
    username : str or None, default=None
        The user name for HTTP basic authentication.
    password : SecretStr, default=""
        The password for HTTP basic authentication.
    ca_file : Path or None, default=None
        A PEM file with the certificate authorities to trust.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    url: SecretStr
    headers: dict[str, SecretStr] = {}
    username: str | None = None
    password: SecretStr = SecretStr("")
    ca_file: FilePath | None = None

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: SecretStr) -> SecretStr:
        validate_http_url(url.get_secret_value())
        return url

    @field_validator("headers")
    @classmethod
    def _validate_headers(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value.get_secret_value())):
                raise ValueError("a header must be one line of ASCII, with no space in its name or around its value")
        return headers


def _parse_endpoints(value: Any) -> Any:
    """Normalise a string of comma- or space-separated URLs, one table, or a list of URLs and tables."""
    if isinstance(value, str):
        value = [url for url in re.split(r",?\s+|,(?=https?://)", value) if url]
    items = value if isinstance(value, list | tuple) else [value]
    return [{"url": item} if isinstance(item, str) else item for item in items]


# For a union type, pydantic-settings accepts an environment variable that is not JSON.
Endpoints = Annotated[list[Endpoint] | None, BeforeValidator(_parse_endpoints)]


class NotifySettings(BaseModel):
    """The settings of the notifier.

    Attributes
    ----------
    alertmanager, webhook : list of Endpoint or None, default=None
        The receivers of incidents, by `Receiver.type_name`.
    group_wait_seconds : float, default=10
        The minimum time that an incident waits for others before it is sent.
    max_queued : int, default=10000
        The maximum number of undelivered messages for each receiver.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    alertmanager: Endpoints = None
    webhook: Endpoints = None
    group_wait_seconds: float = Field(default=10, ge=0, le=600)
    max_queued: int = Field(default=10_000, gt=0, le=10_000_000)
