"""The Typer application, with one module for each command. A command function's docstring is its help text.

All these modules are imported at startup. To keep `--help` fast, each imports its implementation only when it runs.
"""

from collections.abc import Callable
from typing import Annotated

import typer

from oddhost.cli.commands.agent import run_agent
from oddhost.cli.commands.backup import run_backup
from oddhost.cli.commands.demo import run_demo
from oddhost.cli.commands.evaluate import run_evaluate
from oddhost.cli.commands.experiment import run_experiment
from oddhost.cli.commands.inject import run_inject
from oddhost.cli.commands.place import run_place
from oddhost.cli.commands.plan import run_plan
from oddhost.cli.commands.reproduce import run_reproduce
from oddhost.cli.commands.restore import run_restore
from oddhost.cli.commands.scan import run_scan
from oddhost.cli.commands.serve import run_serve
from oddhost.cli.commands.token import run_token
from oddhost.cli.commands.verdict import run_verdict
from oddhost.cli.options.groups import expand_option_groups

# In the order that `--help` lists them.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "scan": run_scan,
    "verdict": run_verdict,
    "evaluate": run_evaluate,
    "reproduce": run_reproduce,
    "serve": run_serve,
    "token": run_token,
    "backup": run_backup,
    "restore": run_restore,
    "agent": run_agent,
    "inject": run_inject,
    "experiment": run_experiment,
    "plan": run_plan,
    "place": run_place,
}

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(expand_option_groups(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"oddhost {version('oddhost')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Detect and explain incidents in server metrics. Try `oddhost demo`."""
