"""Every released command keeps its arguments and options, with their defaults."""

from pathlib import Path

import pytest
import typer

from oddhost.cli.commands import app
from tests.compatibility.snapshot import find_incompatibilities, load_snapshot

RELEASED_COMMANDS = load_snapshot("command_line")


def describe_parameter(parameter):
    default = parameter.default
    return {
        "default": str(default) if isinstance(default, Path) else default,
        "required": parameter.required,
        "is_flag": getattr(parameter, "is_flag", False),
        "repeatable": parameter.multiple or parameter.nargs == -1,
    }


def describe_commands(command, name="oddhost"):
    """Map each command's full name to its options by flag, and its arguments by position."""
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    parameters = {f"argument {index}": describe_parameter(argument) for index, argument in enumerate(arguments)}
    for option in command.params:
        if option.param_type_name == "option":
            parameters |= dict.fromkeys([*option.opts, *option.secondary_opts], describe_parameter(option))
    descriptions = {name: parameters}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        descriptions |= describe_commands(subcommand, f"{name} {subcommand_name}")
    return descriptions


@pytest.mark.parametrize("name", RELEASED_COMMANDS)
def test_command_keeps_released_parameters(name):
    commands = describe_commands(typer.main.get_command(app))
    assert find_incompatibilities(RELEASED_COMMANDS[name], commands.get(name), name) == []
