"""The types and helpers for Prometheus that callers need without importing an HTTP library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from oddhost.core.errors import InputError


class QueryTooLargeError(InputError):
    """A query exceeded a size or time limit. It may succeed over a shorter time range."""


@dataclass(frozen=True, kw_only=True)
class AccessOptions:
    """Authentication and TLS options. Secret files are read for each request, so that they can be rotated."""

    username: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: str | Path | None = None
    bearer_token: str | None = field(default=None, repr=False)
    bearer_token_file: str | Path | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: str | Path | None = None


def is_url(source: object) -> bool:
    """Return whether a source is an HTTP or HTTPS URL rather than a path."""
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))
