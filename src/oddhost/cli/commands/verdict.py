"""`oddhost verdict`: five actions, each on a saved state or on a server."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from oddhost.cli.options.groups import OptionGroup
from oddhost.cli.options.scan import (
    DateOrderOption,
    HostColumnOption,
    TimeColumnOption,
    TimezoneOption,
    build_reader_options,
)
from oddhost.cli.options.validation import UsageError, parse_time_option
from oddhost.cli.output import print_json, print_lock_notice, print_stdout
from oddhost.core.text import format_count, format_iso_time, format_time_range

if TYPE_CHECKING:
    from oddhost.core.incident import Suggestion, Verdict, VerdictInput
    from oddhost.scan.state import LocalVerdictStore
    from oddhost.server.client import ApiClient
    from oddhost.sources.options import ReaderOptions


@dataclass(frozen=True)
class TargetOptions:
    """The options that select where the verdicts are stored."""

    state: Annotated[Path | None, Option(metavar="PATH", help="The state file that `scan --state` saved.")] = None
    server: Annotated[str | None, Option(metavar="URL", help="A server, with the token in ODDHOST_TOKEN.")] = None

    def __post_init__(self) -> None:
        if (self.state is None) == (self.server is None):
            raise UsageError("specify either --state or --server")

    def to_arguments(self) -> list[str]:
        return ["--state", str(self.state)] if self.state else ["--server", str(self.server)]


@dataclass(frozen=True)
class LabelOptions:
    """The options that make up a new verdict."""

    real: Annotated[bool, Option("--real", help="Label it as a true anomaly.")] = False
    false_alarm: Annotated[bool, Option("--false-alarm", "--normal", help="Label it as normal: a false positive.")] = (
        False
    )
    fault: Annotated[str | None, Option(metavar="NAME", help="The name of the fault. Implies --real.")] = None
    author: Annotated[str | None, Option(metavar="NAME", help="The author of the verdict.")] = None

    @property
    def is_anomalous(self) -> bool:
        return self.real or self.fault is not None

    @property
    def is_specified(self) -> bool:
        return self.is_anomalous or self.false_alarm or bool(self.author)

    def to_verdict_input(self) -> "VerdictInput":
        from oddhost.core.incident import VerdictInput

        if self.is_anomalous == self.false_alarm:
            raise UsageError("specify either --real (or --fault NAME) or --false-alarm")
        return VerdictInput(self.is_anomalous, self.fault, self.author)


@dataclass(frozen=True)
class RangeOptions:
    """The options that select a time range to label."""

    host: Annotated[str | None, Option(metavar="NAME", help="Label a time range on this host, not an incident.")] = None
    start: Annotated[str | None, Option(metavar="TIME", help="The start of the range, inclusive.")] = None
    end: Annotated[str | None, Option(metavar="TIME", help="The end of the range, inclusive.")] = None
    sources: Annotated[
        list[str] | None,
        Option("--source", metavar="PATH", help="A file or directory with the records of an old range. Repeatable."),
    ] = None

    @property
    def is_specified(self) -> bool:
        return (self.host, self.start, self.end) != (None, None, None)


def _build_reader_options(
    time_column: TimeColumnOption = None,
    host_column: HostColumnOption = None,
    timezone: TimezoneOption = None,
    date_order: DateOrderOption = None,
) -> "ReaderOptions":
    """Build the reader options without --host, which belongs to `RangeOptions` in this command."""
    return build_reader_options(None, time_column, host_column, timezone, date_order)


def run_verdict(
    incident: Annotated[str | None, Argument(metavar="INCIDENT", help="The id of the incident to label.")] = None,
    *,
    target: Annotated[TargetOptions, OptionGroup(TargetOptions)],
    label: Annotated[LabelOptions, OptionGroup(LabelOptions)],
    time_range: Annotated[RangeOptions, OptionGroup(RangeOptions)],
    as_list: Annotated[bool, Option("--list", help="List the active verdicts.")] = False,
    suggest: Annotated[bool, Option("--suggest", help="List the most informative ranges to label.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    withdraw: Annotated[str | None, Option(metavar="VERDICT", help="Withdraw the verdict with this id.")] = None,
    reader_options: Annotated["ReaderOptions", OptionGroup(_build_reader_options)],
) -> None:
    """Label anomalies and false positives in a state or a server."""
    if target.server is not None and (label.author or time_range.sources):
        raise UsageError("--server takes no --author or --source: the author is the token's name")
    if sum([incident is not None, time_range.is_specified, as_list, suggest, withdraw is not None]) != 1:
        raise UsageError("specify one of: an incident id; --host, --start and --end; --list; --suggest; --withdraw")
    if (as_list or suggest or withdraw is not None) and label.is_specified:
        raise UsageError("--list, --suggest and --withdraw take no --real, --false-alarm, --fault or --author")
    if time_range.sources and not time_range.is_specified:
        raise UsageError("--source requires --host, --start and --end")

    actions = _VerdictActions(target, replace(reader_options, host=time_range.host), as_json)
    if as_list:
        actions.list_verdicts()
    elif suggest:
        actions.list_suggestions()
    elif withdraw is not None:
        actions.withdraw_verdict(withdraw)
    elif incident is not None:
        actions.label_incident(incident, label.to_verdict_input())
    else:
        actions.label_range(time_range, label.to_verdict_input())


@dataclass(frozen=True)
class _VerdictActions:
    """The actions of the command. Each opens the target, makes one call, and prints once any change is saved."""

    target: TargetOptions
    reader_options: "ReaderOptions"
    as_json: bool

    def list_verdicts(self) -> None:
        from oddhost.cli.tables import print_verdict_table
        from oddhost.core.time import get_timezone
        from oddhost.report.serialization import serialize_verdict

        with self._open_store(writable=False) as (store, timezone):
            verdicts = store.list_verdicts()
        if self.as_json:
            print_json([serialize_verdict(verdict) for verdict in verdicts])
        else:
            print_verdict_table(verdicts, get_timezone(timezone))

    def list_suggestions(self) -> None:
        from oddhost.cli.tables import print_suggestion_table
        from oddhost.core.time import get_timezone

        with self._open_store(writable=False) as (store, timezone):
            suggestions = store.list_suggestions()
        if self.as_json:
            print_json([self._serialize_suggestion(suggestion) for suggestion in suggestions])
        elif suggestions:
            count = format_count(len(suggestions), "range")
            print_stdout(f"{count} to label, best first. If one was normal, replace --real with --normal.")
            commands = [self._build_label_command(suggestion, "--real") for suggestion in suggestions]
            print_suggestion_table(suggestions, commands, get_timezone(timezone))
        else:
            print_stdout("No suggestions: no recent range came near the alert threshold.")

    def withdraw_verdict(self, verdict_id: str) -> None:
        with self._open_store(writable=True) as (store, timezone):
            verdict = store.withdraw_verdict(verdict_id)
        self._print_confirmation("Withdrew", verdict, timezone)

    def label_incident(self, incident_id: str, label: "VerdictInput") -> None:
        with self._open_store(writable=True) as (store, timezone):
            verdict = store.label_incident(incident_id, label)
        self._print_confirmation("Saved", verdict, timezone)

    def label_range(self, time_range: RangeOptions, label: "VerdictInput") -> None:
        if time_range.host is None or time_range.start is None or time_range.end is None:
            raise UsageError("a range needs all of --host, --start and --end")
        with self._open_store(writable=True, sources=time_range.sources or ()) as (store, timezone):
            start = parse_time_option("--start", time_range.start, timezone, self.reader_options.date_order)
            end = parse_time_option("--end", time_range.end, timezone, self.reader_options.date_order)
            verdict = store.label_range(time_range.host, start, end, label)
        self._print_confirmation("Saved", verdict, timezone)

    @contextmanager
    def _open_store(
        self, *, writable: bool, sources: Sequence[str] = ()
    ) -> Iterator[tuple["ApiClient | LocalVerdictStore", str | None]]:
        """Yield the target's verdicts, and the time zone in which times are parsed and printed."""
        timezone = self.reader_options.timezone
        if self.target.state is None:
            from oddhost.server.client import ApiClient

            yield ApiClient(str(self.target.server)), timezone
            return
        from oddhost.cli.progress import show_compile_notice, show_progress_bar
        from oddhost.scan.state import LocalVerdictStore, open_state

        with (
            show_compile_notice(),
            open_state(self.target.state, timezone, writable=writable, on_lock_wait=print_lock_notice) as monitor,
            show_progress_bar() as progress,
        ):
            yield LocalVerdictStore(monitor, sources, self.reader_options, progress), monitor.timezone

    def _print_confirmation(self, verb: str, verdict: "Verdict", timezone: str | None) -> None:
        from oddhost.cli.tables import format_label
        from oddhost.core.time import get_timezone
        from oddhost.report.serialization import serialize_verdict

        if self.as_json:
            print_json(serialize_verdict(verdict))
        else:
            time_range = format_time_range(verdict.start, verdict.end, get_timezone(timezone))
            print_stdout(f"{verb} verdict {verdict.id}: {format_label(verdict)} on {verdict.host}, {time_range}")

    def _serialize_suggestion(self, suggestion: "Suggestion") -> dict[str, object]:
        from oddhost.report.serialization import serialize_suggestion

        commands = {label: self._build_label_command(suggestion, f"--{label}") for label in ("real", "normal")}
        return {**serialize_suggestion(suggestion), "commands": commands}

    def _build_label_command(self, suggestion: "Suggestion", label_flag: str) -> str:
        start, end = format_iso_time(suggestion.start), format_iso_time(suggestion.end)
        range_arguments = ["--host", suggestion.host, "--start", start, "--end", end]
        return shlex.join(["oddhost", "verdict", *self.target.to_arguments(), *range_arguments, label_flag])
