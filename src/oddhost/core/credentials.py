"""Reading and validation of bearer tokens and other secrets. No error message quotes a secret."""

import os
from pathlib import Path

from oddhost.core.errors import InputError, OddhostError

_TOKEN_VARIABLE = "ODDHOST_TOKEN"
# Bounds the read if the path names a device or a large file by mistake.
_MAX_SECRET_BYTES = 1 << 16


def is_valid_token(token: str) -> bool:
    """Return whether `token` can be sent in an Authorization header: non-empty, printable ASCII."""
    return bool(token) and token.isascii() and token.isprintable()


def read_secret_file(path: str | Path) -> str:
    """Return the UTF-8 content of `path`, without a byte-order mark or surrounding whitespace.

    Raises InputError if the file is unreadable, too large or not valid UTF-8.
    """
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise InputError(str(path), error.strerror or "cannot be read") from None
    if len(content) > _MAX_SECRET_BYTES:
        raise InputError(str(path), f"is too large for a credential; the limit is {_MAX_SECRET_BYTES:,} bytes")
    try:
        return content.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InputError(str(path), "is not valid UTF-8") from None


def load_token(token_file: Path | None = None) -> str | None:
    """Return the bearer token in `token_file` or, without a file, in the environment variable ODDHOST_TOKEN.

    Returns None if there is no file and the variable is unset or blank. Raises OddhostError if the token is invalid.
    """
    if token_file is not None:
        token = read_secret_file(token_file)
        if not is_valid_token(token):
            raise InputError(str(token_file), "must hold a token (printable ASCII) and nothing else")
        return token
    token = os.environ.get(_TOKEN_VARIABLE, "").strip()
    if token and not is_valid_token(token):
        raise OddhostError(f"{_TOKEN_VARIABLE} must hold a token (printable ASCII) and nothing else")
    return token or None
