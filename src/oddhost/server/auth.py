"""Authentication and authorization.

Programs send a bearer token. A browser sends a session cookie, and a CSRF token with each request that writes.
"""

import hmac
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param

from oddhost.server.context import ServerContext, ServerDependency
from oddhost.server.store.sessions import find_session_principal
from oddhost.server.store.tokens import FIRST_TOKEN_NAME, Principal, find_principal, hash_secret

COOKIE_NAME = "oddhost"
CSRF_HEADER = "X-CSRF-Token"

BearerCredentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
"""The request's bearer token, if any. Depending on it declares the security scheme in the OpenAPI document."""


def authenticate_token(server: ServerContext, secret: str) -> Principal | None:
    """Return the principal of the token `secret`, or None if it is neither the first token nor a stored one."""
    if not secret:
        return None
    if hmac.compare_digest(hash_secret(secret), hash_secret(server.first_token)):
        return Principal(FIRST_TOKEN_NAME, "operator")
    with server.database.open_connection() as connection:
        return find_principal(connection, secret)


def _authenticate_session(server: ServerContext, secret: str) -> Principal | None:
    if not secret:
        return None
    with server.database.open_connection() as connection:
        return find_session_principal(connection, secret, server.first_token, server.service.clock())


def compute_csrf_token(request: Request) -> str:
    """Return the value that a page must send in `CSRF_HEADER`. Another site can neither read nor derive it."""
    return hash_secret(f"csrf {request.cookies.get(COOKIE_NAME)}")


def authenticate_request(request: Request, server: ServerContext) -> Principal:
    """Return the request's principal. The result is cached, because the middleware and the route both need it.

    Raises
    ------
    HTTPException
        401 without a valid token; 403 if a cookie authenticates a write that lacks the CSRF token.
    """
    if not hasattr(request.state, "principal"):
        request.state.principal = _verify_credentials(request, server)
    principal: Principal = request.state.principal
    return principal


def _verify_credentials(request: Request, server: ServerContext) -> Principal:
    scheme, credentials = get_authorization_scheme_param(request.headers.get("Authorization"))
    is_bearer = scheme.lower() == "bearer"
    if is_bearer:
        principal = authenticate_token(server, credentials)
    else:
        principal = _authenticate_session(server, request.cookies.get(COOKIE_NAME, ""))
    if principal is None:
        raise HTTPException(
            401, "a valid token is required, as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"}
        )
    if not is_bearer and request.method not in ("GET", "HEAD"):
        csrf_token = request.headers.get(CSRF_HEADER, "")
        # compare_digest accepts non-ASCII input only as bytes.
        if not hmac.compare_digest(csrf_token.encode(), compute_csrf_token(request).encode()):
            raise HTTPException(403, f"the {CSRF_HEADER} header is missing or out of date; reload the page")
    return principal


def _get_principal(request: Request, server: ServerDependency, _: BearerCredentials) -> Principal:
    return authenticate_request(request, server)


_AnyPrincipal = Annotated[Principal, Depends(_get_principal)]


async def _read_authenticated_body(request: Request, _: _AnyPrincipal) -> bytes:
    return await request.body()


AuthenticatedBody = Annotated[bytes, Depends(_read_authenticated_body)]
"""The request body, which is read only after a token of either role has been verified."""


async def _require_operator(principal: _AnyPrincipal) -> Principal:
    if principal.role != "operator":
        raise HTTPException(403, "this token may only send metrics")
    return principal


OperatorPrincipal = Annotated[Principal, Depends(_require_operator)]
"""The request's principal, which must have the operator role."""
