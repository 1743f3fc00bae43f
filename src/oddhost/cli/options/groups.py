"""Option groups, which Typer lacks: several options that a command receives as one parameter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any


@dataclass(frozen=True)
class OptionGroup:
    """Marks a command's parameter as a group, as in `Annotated[ReaderOptions, OptionGroup(build_reader_options)]`.

    The parameters of `factory`, a function or a dataclass, are the options. The command receives what it returns.
    """

    factory: Callable[..., object]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` in a function whose signature has the options of each group in place of the group."""
    groups: dict[str, tuple[OptionGroup, list[str]]] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        match getattr(parameter.annotation, "__metadata__", ()):
            case [OptionGroup() as group]:
                options = signature(group.factory).parameters
                groups[name] = group, list(options)
                parameters += options.values()
            case _:
                parameters.append(parameter)

    @wraps(command)
    def call_command(**values: Any) -> None:
        for name, (group, option_names) in groups.items():
            values[name] = group.factory(**{option: values.pop(option) for option in option_names})
        command(**values)

    keyword_parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    call_command.__signature__ = Signature(keyword_parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command
