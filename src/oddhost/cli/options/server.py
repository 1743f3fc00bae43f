"""The options that locate a server's settings and database, for `serve`, `token`, `backup` and `restore`."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from oddhost.cli.options.groups import OptionGroup
from oddhost.cli.options.validation import require_extra
from oddhost.core.errors import OddhostError

if TYPE_CHECKING:
    from oddhost.server.config import ServerConfig
    from oddhost.server.store.database import Database


@dataclass(frozen=True)
class ConfigOptions:
    """The flags that locate a server's settings and database."""

    data: Annotated[Path | None, Option(metavar="DIR", help="The directory of the database and the first token.")] = (
        None
    )
    database: Annotated[str | None, Option(metavar="URL", help="Use PostgreSQL: postgresql://user@host/name.")] = None
    config_file: Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML file of settings.")] = None

    def load_config(self, **overrides: Any) -> "ServerConfig":
        """Load the server's settings. These options and `overrides` take precedence unless they are None."""
        require_extra("server")
        from oddhost.server.config import load_config

        return load_config(self.config_file, data=self.data, database=self.database, **overrides)


ConfigGroup = Annotated[ConfigOptions, OptionGroup(ConfigOptions)]


def open_existing_database(config: "ServerConfig") -> AbstractContextManager["Database"]:
    """Open the database but never create it: a mistyped --data must not give an empty backup or an unusable token."""
    from oddhost.server.bootstrap import open_database

    if not (config.database or (config.data / "oddhost.db").exists()):
        raise OddhostError(f"no server has run in {config.data}; pass the server's --data or --config")
    return open_database(config)
