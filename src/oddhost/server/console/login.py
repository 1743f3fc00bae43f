"""Signing in, which exchanges a token for a session cookie, and signing out, which ends the session."""

import re
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from oddhost.core.errors import OddhostError
from oddhost.server.auth import COOKIE_NAME, OperatorPrincipal, authenticate_token
from oddhost.server.console.rendering import create_page_router, render_page
from oddhost.server.context import ServerContext, ServerDependency
from oddhost.server.store.sessions import SESSION_LIFETIME_SECONDS, create_session, delete_session

_LOCAL_URL_PATTERN = re.compile(r"/(?![/\\])[!-~]*")
"""A path on this site. Browsers read a leading double slash, or slash and backslash, as another host."""
_MAX_FORM_BYTES = 16_384

router = create_page_router()


@router.get("/login")
def show_login_form(
    request: Request, server: ServerDependency, token: str = "", next_url: Annotated[str, Query(alias="next")] = "/"
) -> Response:
    """Show the login form, or sign in with the token of a login link."""
    if token:
        return _sign_in(request, server, token, next_url)
    return render_page(request, "login.html", None, next_url=next_url, error=None)


@router.post("/login")
async def submit_login_form(request: Request, server: ServerDependency) -> Response:
    """Sign in with the token of the login form."""
    body = (await request.body())[:_MAX_FORM_BYTES]
    try:
        form = dict(parse_qsl(body.decode(), errors="strict"))
    except UnicodeDecodeError:
        raise OddhostError("the login form is not valid UTF-8") from None
    return await run_in_threadpool(_sign_in, request, server, form.get("token", "").strip(), form.get("next", "/"))


@router.post("/logout")
def sign_out(request: Request, server: ServerDependency, _: OperatorPrincipal) -> Response:
    """End the session, and delete its cookie."""
    with server.database.begin_transaction() as connection:
        delete_session(connection, request.cookies.get(COOKIE_NAME, ""))
    response = Response(status_code=204)
    response.delete_cookie(COOKIE_NAME)
    return response


def _sign_in(request: Request, server: ServerContext, token: str, next_url: str) -> Response:
    principal = authenticate_token(server, token)
    if principal is None or principal.role != "operator":
        error = "That token may only send metrics." if principal else "That token is not valid."
        return render_page(request, "login.html", None, 401, next_url=next_url, error=error)
    with server.database.begin_transaction() as connection:
        # The new cookie replaces this one, so that signing out could no longer end its session.
        delete_session(connection, request.cookies.get(COOKIE_NAME, ""))
        session_secret = create_session(connection, principal.name, token, server.service.clock())
    location = next_url if _LOCAL_URL_PATTERN.fullmatch(next_url) else "/"
    response = RedirectResponse(location, 303, {"Cache-Control": "no-store"})
    is_https = request.url.scheme == "https" or server.config.url.startswith("https:")
    response.set_cookie(
        COOKIE_NAME, session_secret, max_age=SESSION_LIFETIME_SECONDS, secure=is_https, httponly=True, samesite="lax"
    )
    return response
