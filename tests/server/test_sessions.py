"""Console sessions: the cookie is not the token, and ends with signing out or with its token."""

import httpx
import pytest

from oddhost.server.auth import COOKIE_NAME, CSRF_HEADER
from oddhost.server.store import sessions, tokens
from tests.server.credentials import issue_token


def sign_in(client, token):
    return httpx.post(client.base_url.join("/login"), data={"token": token}, trust_env=False).cookies[COOKIE_NAME]


def send_with_cookie(client, cookie, method="GET", path="/api/v1/hosts"):
    headers = {"Cookie": f"{COOKIE_NAME}={cookie}", CSRF_HEADER: tokens.hash_secret(f"csrf {cookie}")}
    return httpx.request(method, client.base_url.join(path), headers=headers, trust_env=False).status_code


@pytest.fixture
def running_server(serve, database_url):
    return serve(database=database_url)


def test_signing_out_ends_only_that_session(running_server):
    server, client = running_server
    cookie, other_cookie = sign_in(client, server.first_token), sign_in(client, server.first_token)
    assert send_with_cookie(client, server.first_token) == 401
    assert client.get("/api/v1/hosts", headers={"Authorization": f"Bearer {cookie}"}).status_code == 401
    assert send_with_cookie(client, cookie) == 200
    assert send_with_cookie(client, cookie, "POST", "/logout") == 204
    assert [send_with_cookie(client, cookie), send_with_cookie(client, other_cookie)] == [401, 200]


def test_session_ends_with_its_token_even_if_the_name_is_reused(running_server):
    server, client = running_server
    cookie = sign_in(client, issue_token(server, "ana", "operator"))
    assert send_with_cookie(client, cookie) == 200
    with server.database.begin_transaction() as connection:
        tokens.revoke_token(connection, "ana")
    assert send_with_cookie(client, cookie) == 401
    issue_token(server, "ana", "operator")
    assert send_with_cookie(client, cookie) == 401


def test_session_is_in_the_database_until_it_expires_or_the_first_token_changes(running_server):
    server, client = running_server
    cookie, now_us = sign_in(client, server.first_token), server.service.clock()
    expiry_us = now_us + sessions.SESSION_LIFETIME_SECONDS * 1_000_000
    with server.database.open_connection() as connection:
        assert sessions.find_session_principal(connection, cookie, server.first_token, now_us).name == "operator"
        assert sessions.find_session_principal(connection, cookie, server.first_token, expiry_us + 1) is None
        assert sessions.find_session_principal(connection, cookie, "another token", now_us) is None


def test_oldest_sessions_end_at_the_limit(running_server, monkeypatch):
    server, client = running_server
    monkeypatch.setattr(sessions, "MAX_SESSIONS_PER_TOKEN", 2)
    cookies = [sign_in(client, server.first_token) for _ in range(3)]
    assert [send_with_cookie(client, cookie) for cookie in cookies] == [401, 200, 200]
