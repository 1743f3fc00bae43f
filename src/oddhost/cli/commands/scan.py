"""`oddhost scan`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from oddhost.cli.options.scan import DetectorGroup, PrometheusGroup, ReaderGroup, SourcesArgument
from oddhost.cli.options.validation import UsageError
from oddhost.cli.output import print_json, print_lock_notice, print_report_path, print_warning

if TYPE_CHECKING:
    from oddhost.scan import ScanResult


def run_scan(
    sources: SourcesArgument,
    *,
    as_json: Annotated[bool, Option("--json", help="Print the incidents as a JSON array, not a table.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")] = None,
    scores: Annotated[
        Path | None, Option(metavar="FILE", help="Write each record's anomaly score: .csv or .parquet.")
    ] = None,
    state: Annotated[
        Path | None, Option(metavar="PATH", help="Resume from this state file, and save it afterwards.")
    ] = None,
    detector_options: DetectorGroup,
    clear_mutes: Annotated[bool, Option("--clear-mutes", help="Remove the mute patterns saved in the state.")] = False,
    reader_options: ReaderGroup,
    history: PrometheusGroup,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Distribute the hosts over a Ray cluster: local, auto or HOST:PORT.")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="With --ray: the number of workers. Default: one per CPU.")
    ] = None,
) -> None:
    """Detect incidents in recorded metrics."""
    if workers and ray is None:
        raise UsageError("--workers requires --ray")
    if ray is not None and not detector_options.uses_engine:
        raise UsageError(f"--detector {detector_options.detector} cannot be used with --ray")
    from oddhost.cli.progress import show_compile_notice, show_progress_bar
    from oddhost.scan import scan_sources

    with show_compile_notice(), show_progress_bar() as progress:
        result = scan_sources(
            sources,
            reader_options=reader_options,
            detector_options=replace(detector_options, clear_mutes=clear_mutes),
            history=history,
            state=state,
            scores=scores,
            report=report,
            ray=ray,
            workers=workers,
            progress=progress,
            on_lock_wait=print_lock_notice,
        )
    print_scan_result(result, report, as_json=as_json)


def print_scan_result(result: "ScanResult", report: Path | None, *, as_json: bool) -> None:
    """Print the incidents, the warnings and the path of the report."""
    from oddhost.cli.tables import print_scan_table

    if as_json:
        print_json(result.to_json())
    else:
        print_scan_table(result)
    for warning in result.warnings:
        print_warning(warning)
    if report and not as_json:
        print_report_path(report)
