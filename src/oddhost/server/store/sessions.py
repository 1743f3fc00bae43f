"""Console sessions. Only hashes are stored, so a copy of the database gives access to no session and no token."""

import hmac

from sqlalchemy import Connection, bindparam, delete, insert, select

from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from oddhost.server.store.schema import sessions, tokens
from oddhost.server.store.tokens import FIRST_TOKEN_NAME, Principal, generate_secret, hash_secret

SESSION_LIFETIME_SECONDS = 30 * SECONDS_PER_DAY
MAX_SESSIONS_PER_TOKEN = 1_000

_SELECT_SESSION = (
    select(sessions.c.token_name, sessions.c.token_proof, tokens.c.digest, tokens.c.role)
    .outerjoin(tokens, tokens.c.name == sessions.c.token_name)
    .where(sessions.c.digest == bindparam("digest"), sessions.c.expires_wall_us > bindparam("now_us"))
)


def create_session(connection: Connection, token_name: str, token: str, now_us: int) -> str:
    """Store a session for a verified `token`, and return its secret. Expired and excess sessions are deleted."""
    is_same_token = sessions.c.token_name == token_name
    newest_first = select(sessions.c.digest).where(is_same_token).order_by(sessions.c.expires_wall_us.desc())
    is_excess = sessions.c.digest.in_(newest_first.offset(MAX_SESSIONS_PER_TOKEN - 1).correlate(None))
    connection.execute(delete(sessions).where(is_excess | (sessions.c.expires_wall_us <= now_us)))
    secret = generate_secret()
    connection.execute(
        insert(sessions).values(
            digest=hash_secret(secret),
            token_name=token_name,
            token_proof=_compute_token_proof(secret, hash_secret(token)),
            expires_wall_us=now_us + SESSION_LIFETIME_SECONDS * MICROSECONDS_PER_SECOND,
        )
    )
    return secret


def find_session_principal(connection: Connection, secret: str, first_token: str, now_us: int) -> Principal | None:
    """Return the principal of the session `secret`; None if it has ended, or its token was revoked or replaced."""
    row = connection.execute(_SELECT_SESSION, {"digest": hash_secret(secret), "now_us": now_us}).first()
    if row is None:
        return None
    is_first_token = row.token_name == FIRST_TOKEN_NAME
    token_digest = hash_secret(first_token) if is_first_token else row.digest
    if token_digest is None or not hmac.compare_digest(row.token_proof, _compute_token_proof(secret, token_digest)):
        return None
    return Principal(row.token_name, "operator" if is_first_token else row.role)


def delete_session(connection: Connection, secret: str) -> None:
    """End the session `secret`, if it exists."""
    connection.execute(delete(sessions).where(sessions.c.digest == hash_secret(secret)))


def _compute_token_proof(secret: str, token_digest: str) -> str:
    """Bind a session to its token's secret, since a later token may have the same name."""
    return hash_secret(f"{secret} {token_digest}")
