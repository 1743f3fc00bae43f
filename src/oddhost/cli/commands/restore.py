"""`oddhost restore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from oddhost.cli.options.server import ConfigGroup
from oddhost.cli.output import print_stdout
from oddhost.core.text import format_count


def run_restore(
    path: Annotated[Path, Argument(metavar="FILE", help="A file that `oddhost backup` wrote.")],
    config_options: ConfigGroup,
) -> None:
    """Restore a backup into an empty database."""
    config = config_options.load_config()
    from oddhost.server.bootstrap import lock_exclusively, open_database
    from oddhost.server.store.backup import restore_backup

    with open_database(config) as database, lock_exclusively(config, database):
        row_count = restore_backup(database, path, config.data)
    print_stdout(f"Restored {format_count(row_count, 'row')} from {path}")
