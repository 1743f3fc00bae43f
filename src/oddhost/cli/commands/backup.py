"""`oddhost backup`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from oddhost.cli.options.server import ConfigGroup, open_existing_database
from oddhost.cli.output import print_stdout
from oddhost.core.text import format_count


def run_backup(
    path: Annotated[Path, Argument(metavar="FILE", help="Where to write the backup.")], config_options: ConfigGroup
) -> None:
    """Back up a server's database, even while it runs."""
    config = config_options.load_config()
    from oddhost.server.store.backup import create_backup

    with open_existing_database(config) as database:
        row_count = create_backup(database, path)
    print_stdout(f"Saved {format_count(row_count, 'row')} in {path}")
