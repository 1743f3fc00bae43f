"""Named API tokens. Only the SHA-256 hash of each secret is stored."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, delete, insert, select

from oddhost.core.errors import NotFoundError, OddhostError
from oddhost.server.store.schema import tokens

Role = Literal["operator", "sender"]
"""An operator may use every route. A sender may only send metrics and scrape `/metrics`."""
FIRST_TOKEN_NAME = "operator"
"""The reserved name of the token that comes from the settings or the data directory instead of the database."""
_MAX_TOKEN_NAME_LENGTH = 100


@dataclass(frozen=True)
class Principal:
    """The name and role that a token authenticates."""

    name: str
    role: Role


def generate_secret() -> str:
    """Generate a URL-safe secret of 256 random bits."""
    return secrets.token_urlsafe(32)


def hash_secret(secret: str) -> str:
    """Return the hexadecimal SHA-256 hash of the UTF-8 bytes of `secret`."""
    return hashlib.sha256(secret.encode()).hexdigest()


def create_token(connection: Connection, principal: Principal, now_us: int) -> str:
    """Store a new token for `principal` and return its secret, which cannot be retrieved later."""
    name = principal.name
    if not name.strip() or len(name) > _MAX_TOKEN_NAME_LENGTH or not name.isprintable():
        raise OddhostError(f"a token's name must have 1 to {_MAX_TOKEN_NAME_LENGTH} printable characters, got {name!r}")
    if name == FIRST_TOKEN_NAME or connection.scalar(select(tokens.c.name).where(tokens.c.name == name)):
        raise OddhostError(f"there is already a token named {name!r}")
    secret = generate_secret()
    connection.execute(
        insert(tokens).values(name=name, role=principal.role, digest=hash_secret(secret), made_wall_us=now_us)
    )
    return secret


def revoke_token(connection: Connection, name: str) -> None:
    """Delete the token named `name`. Raise NotFoundError if there is none."""
    if not name.isprintable() or not connection.execute(delete(tokens).where(tokens.c.name == name)).rowcount:
        raise NotFoundError(f"there is no token named {name!r}")


def list_tokens(connection: Connection) -> list[tuple[Principal, int]]:
    """Return each stored token's principal and creation time in microseconds, ordered by name."""
    rows = connection.execute(select(tokens).order_by(tokens.c.name))
    return [(Principal(row.name, row.role), row.made_wall_us) for row in rows]


def find_principal(connection: Connection, secret: str) -> Principal | None:
    """Return the principal of the stored token `secret`, or None if there is no such token."""
    query = select(tokens.c.name, tokens.c.role).where(tokens.c.digest == hash_secret(secret))
    row = connection.execute(query).first()
    return Principal(row.name, row.role) if row else None
