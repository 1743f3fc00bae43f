"""`oddhost inject`: describe the faults, ask for confirmation, and inject them."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from oddhost.cli.options.validation import UsageError
from oddhost.cli.output import print_json, print_stderr, print_stdout
from oddhost.core.errors import OddhostError

if TYPE_CHECKING:
    from oddhost.papers.faults.campaign import ScheduledInjection
    from oddhost.papers.faults.injection import Injection

DiskDirectoryOption = Annotated[
    Path, Option("--folder", metavar="DIR", help="A directory on the disk that disk faults should load.")
]
YesOption = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]
DEFAULT_DISK_DIRECTORY = Path("/var/tmp")
_DEFAULT_GAP_SECONDS = 180


def run_inject(
    faults: Annotated[list[str] | None, Argument(metavar="FAULT", help="One fault, or two at once.")] = None,
    as_list: Annotated[bool, Option("--list", help="List the faults.")] = False,
    as_json: Annotated[bool, Option("--json", help="With --list: print JSON.")] = False,
    intensity: Annotated[float | None, Option(metavar="N", help="From 0.01 to 1. Default: 1.")] = None,
    seconds: Annotated[float, Option(metavar="N", help="The duration of each fault, at most 3600.")] = 60,
    labels: Annotated[Path, Option(metavar="FILE", help="Append each fault's time range to this CSV file.")] = Path(
        "labels.csv"
    ),
    host: Annotated[str | None, Option(metavar="NAME", help="The host in the labels. Default: the hostname.")] = None,
    campaign: Annotated[
        bool, Option("--campaign", help="Inject every fault at high and low intensity, and six pairs.")
    ] = False,
    seed: Annotated[
        int | None, Option(metavar="N", help="The random seed of the campaign's order and gaps. Default: 0.")
    ] = None,
    gap: Annotated[
        float | None,
        Option(metavar="N", help=f"Seconds between the campaign's faults. Default: {_DEFAULT_GAP_SECONDS}."),
    ] = None,
    disk_directory: DiskDirectoryOption = DEFAULT_DISK_DIRECTORY,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the schedule and inject nothing.")] = False,
    yes: YesOption = False,
) -> None:
    """Inject a fault on this machine, to test detection."""
    if sum([bool(faults), as_list, campaign]) != 1:
        raise UsageError("specify one of: one or two faults; --campaign; --list")
    if as_json and not as_list:
        raise UsageError("--json requires --list")
    if (campaign and intensity is not None) or (not campaign and (seed, gap) != (None, None)):
        raise UsageError("--campaign takes --seed and --gap, and a fault takes --intensity")
    if as_list:
        _list_faults(as_json)
        return
    from oddhost.papers.faults.campaign import build_schedule, schedule_faults

    if campaign:
        schedule = build_schedule(seed or 0, seconds, _DEFAULT_GAP_SECONDS if gap is None else gap, disk_directory)
    else:
        schedule = schedule_faults(faults or [], 1 if intensity is None else intensity, seconds, disk_directory)
    _print_schedule(schedule)
    if not dry_run:
        confirm_injection(schedule, schedule[-1].end_seconds, skip_prompt=yes)
        _inject_faults(schedule, labels, host)


def confirm_injection(schedule: Sequence["ScheduledInjection"], total_seconds: float, *, skip_prompt: bool) -> None:
    """Check that every fault can run on this machine, and then ask the user. Raises OddhostError if they decline."""
    import socket

    for step in schedule:
        step.injection.check_requirements()
    if skip_prompt:
        return
    duration = f"{total_seconds:g} s" if total_seconds < 120 else f"{total_seconds / 60:.0f} minutes"
    try:
        is_confirmed = typer.confirm(f"This slows {socket.gethostname()} down for {duration}. Continue?", err=True)
    except typer.Abort:
        print_stderr("")
        is_confirmed = False
    if not is_confirmed:
        raise OddhostError("nothing was started; answer y, or pass --yes")


def print_injection_notice(injection: "Injection") -> None:
    """Say which faults are about to be injected, how hard and for how long."""
    print_stderr(f"Injecting {injection}")


def _list_faults(as_json: bool) -> None:
    from oddhost.papers.faults.catalogue import FAULTS

    if as_json:
        print_json([fault.to_dict() for fault in FAULTS.values()])
        return
    for fault in FAULTS.values():
        print_stdout(f"{fault.name:<18} {fault.description}")


def _print_schedule(schedule: Sequence["ScheduledInjection"]) -> None:
    if len(schedule) > 1:
        for step in schedule:
            print_stdout(f"after {step.start_seconds:>6g} s: {step.injection}")
        return
    print_stdout(f"{schedule[0].injection}. At intensity 1:")
    for fault in schedule[0].injection.faults:
        print_stdout(f"  {fault.name}: {fault.description}")


def _inject_faults(schedule: Sequence["ScheduledInjection"], labels_path: Path, host: str | None) -> None:
    import socket

    from oddhost.papers.faults.campaign import run_schedule
    from oddhost.papers.faults.labels import LabelWriter

    # Treating SIGHUP like SIGTERM writes the current fault's label even if the terminal is closed.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    label_writer = LabelWriter(labels_path, host or socket.gethostname())

    def run_injection(injection: "Injection") -> None:
        print_injection_notice(injection)
        injection.run(label_writer.write_injection)

    run_schedule(schedule, run_injection)
    print_stdout(f"Labels: {labels_path}")
