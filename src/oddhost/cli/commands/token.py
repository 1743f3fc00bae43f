"""`oddhost token`. It works directly on the database, whether or not the server is running."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from oddhost.cli.commands.serve import URL_FILE_NAME, build_login_link
from oddhost.cli.options.server import ConfigGroup, open_existing_database
from oddhost.cli.options.validation import UsageError
from oddhost.cli.output import print_stderr, print_stdout
from oddhost.core.errors import OddhostError
from oddhost.core.text import format_iso_time

if TYPE_CHECKING:
    from oddhost.server.config import ServerConfig


def run_token(
    action: Annotated[
        Literal["add", "list", "revoke", "link"], Argument(metavar="ACTION", help="`link` prints the login link.")
    ],
    name: Annotated[str | None, Argument(metavar="NAME", help="The name of the token to add or revoke.")] = None,
    *,
    sender: Annotated[bool, Option("--sender", help="Restrict the new token to sending metrics.")] = False,
    config_options: ConfigGroup,
) -> None:
    """Add, list and revoke a server's tokens."""
    if (name is not None) != (action in ("add", "revoke")) or (sender and action != "add"):
        raise UsageError("specify one of: add NAME [--sender]; list; revoke NAME; link")
    config = config_options.load_config()
    if action == "list":
        _list_tokens(config)
    elif action == "link":
        _print_login_link(config)
    elif action == "add":
        _add_token(config, str(name), "sender" if sender else "operator")
    else:
        _revoke_token(config, str(name))


def _add_token(config: "ServerConfig", name: str, role: Literal["sender", "operator"]) -> None:
    from oddhost.server.detection.service import get_wall_time_us
    from oddhost.server.store.tokens import Principal, create_token

    with open_existing_database(config) as database, database.begin_transaction() as connection:
        secret = create_token(connection, Principal(name, role), get_wall_time_us())
    print_stderr(f"The token of {role} {name}. It cannot be shown again:")
    print_stdout(secret)


def _list_tokens(config: "ServerConfig") -> None:
    from oddhost.core.time import from_us
    from oddhost.server.store.tokens import FIRST_TOKEN_NAME, Principal, list_tokens

    rows = [(Principal(FIRST_TOKEN_NAME, "operator"), "the first token")]
    with open_existing_database(config) as database, database.open_connection() as connection:
        for principal, created_us in list_tokens(connection):
            rows.append((principal, format_iso_time(from_us(created_us).replace(microsecond=0))))
    for principal, created in rows:
        print_stdout(f"{principal.role:8}  {created:20}  {principal.name}")


def _revoke_token(config: "ServerConfig", name: str) -> None:
    from oddhost.server.store.tokens import FIRST_TOKEN_NAME, revoke_token

    if name == FIRST_TOKEN_NAME:
        raise OddhostError(f"to replace the first token, remove {config.data / 'token'} or set `token`, and restart")
    with open_existing_database(config) as database, database.begin_transaction() as connection:
        revoke_token(connection, name)
    print_stdout(f"Revoked the token of {name}")


def _print_login_link(config: "ServerConfig") -> None:
    from oddhost.server.bootstrap import load_or_create_first_token

    if not (config.token or (config.data / "token").exists()):
        raise OddhostError(f"there is no token in {config.data}; pass the server's --data or --config")
    url_path = config.data / URL_FILE_NAME
    url = url_path.read_text() if url_path.exists() and not config.public_url else config.url
    print_stdout(build_login_link(url, load_or_create_first_token(config)))
