"""`oddhost evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from oddhost.cli.options.scan import DetectorGroup, PrometheusGroup, ReaderGroup, SourcesArgument
from oddhost.cli.options.validation import UsageError, parse_time_option
from oddhost.cli.output import print_json, print_report_path, print_warning


def run_evaluate(
    sources: SourcesArgument,
    *,
    labels: Annotated[
        Path, Option(metavar="FILE", help="A CSV file of anomalies: start, end, and optionally host, fault, metrics.")
    ],
    labelled_from: Annotated[
        str | None,
        Option("--from", metavar="TIME", help="The start of the labelled period. Earlier records are for training."),
    ] = None,
    operator: Annotated[
        bool, Option("--operator", help="Also replay with verdicts from a simulated operator.")
    ] = False,
    visit: Annotated[
        str | None,
        Option(
            metavar="INTERVAL", help="The interval between the operator's visits, such as 10min. Default: up to 1h."
        ),
    ] = None,
    wrong: Annotated[
        float | None, Option(metavar="FRACTION", help="The operator's error rate, from 0 to 1. Default: 0.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON, not a table.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report with plots.")] = None,
    detector_options: DetectorGroup,
    reader_options: ReaderGroup,
    history: PrometheusGroup,
) -> None:
    """Backtest detection against labelled anomalies."""
    if not operator and (visit is not None or wrong is not None):
        raise UsageError("--visit and --wrong require --operator")
    from oddhost.cli.progress import show_compile_notice, show_progress_bar
    from oddhost.cli.tables import print_evaluation_table
    from oddhost.core.time import get_timezone
    from oddhost.evaluate.evaluation import evaluate_sources
    from oddhost.scan.detector import format_settings, format_unmatched_mutes, open_monitor
    from oddhost.scan.outputs import check_output_paths
    from oddhost.sources.timestamps import parse_duration

    check_output_paths({"--report": report}, [*sources, labels, detector_options.metrics_file])
    timezone, date_order = reader_options.timezone, reader_options.date_order
    visit_interval = None if visit is None else parse_duration("--visit", visit)
    settings = format_settings(open_monitor(None, timezone, detector_options))
    since = None if labelled_from is None else parse_time_option("--from", labelled_from, timezone, date_order)
    with show_compile_notice(), show_progress_bar() as progress:
        evaluation = evaluate_sources(
            lambda: open_monitor(None, timezone, detector_options),
            sources,
            labels,
            options=reader_options,
            history=history,
            since=since,
            with_operator=operator,
            visit=visit_interval,
            wrong=wrong or 0,
            progress=progress,
        )

    notes = evaluation.format_notes(get_timezone(timezone), settings)
    warnings = [*evaluation.format_warnings(), *format_unmatched_mutes(detector_options, evaluation.metrics)]
    if report:
        evaluation.write_report(report, get_timezone(timezone), notes, warnings)
    if as_json:
        print_json(evaluation.to_json())
    else:
        print_evaluation_table(evaluation.summaries, notes)
    for warning in warnings:
        print_warning(warning)
    if report and not as_json:
        print_report_path(report)
