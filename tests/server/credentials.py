"""Tokens for tests of a running server."""

from oddhost.server.store.tokens import Principal, create_token


def issue_token(server, name, role):
    """Store a new token and return its secret."""
    with server.database.begin_transaction() as connection:
        return create_token(connection, Principal(name, role), 0)


def issue_auth_headers(server, name, role):
    """Store a new token and return the headers that authenticate with it."""
    return {"Authorization": f"Bearer {issue_token(server, name, role)}"}
