"""The options of `scan`, `evaluate` and `verdict` for reading sources and for the detector."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from oddhost.cli.options.groups import OptionGroup
from oddhost.core.errors import OddhostError

if TYPE_CHECKING:
    from oddhost.scan import DetectorOptions, HistoryQuery, ReaderOptions

SourcesArgument = Annotated[
    list[str],
    Argument(
        metavar="SOURCE",
        help="sysstat, CSV, Parquet or JSON Lines files; directories; - for standard input; a Prometheus URL.",
    ),
]
TimeColumnOption = Annotated[str | None, Option(metavar="NAME", help="The timestamp column. Default: detected.")]
HostColumnOption = Annotated[str | None, Option(metavar="NAME", help="The host column. Default: detected.")]
TimezoneOption = Annotated[
    str | None,
    Option(metavar="ZONE", help="The time zone of naive timestamps and of the output, such as Europe/Berlin."),
]
DateOrderOption = Annotated[
    Literal["dmy", "mdy"] | None, Option(help="Whether 03/04/2026 has the day or the month first.")
]


def build_reader_options(
    host: Annotated[
        str | None, Option(metavar="NAME", help="The host of records that have none. Default: localhost.")
    ] = None,
    time_column: TimeColumnOption = None,
    host_column: HostColumnOption = None,
    timezone: TimezoneOption = None,
    date_order: DateOrderOption = None,
) -> "ReaderOptions":
    """Declare the flags that say how files are read."""
    from oddhost.sources.options import ReaderOptions

    return ReaderOptions(time_column, host_column, host, timezone, date_order)


def build_detector_options(
    metrics_file: Annotated[Path | None, Option(metavar="FILE", help="A TOML file of metric metadata.")] = None,
    sensitivity: Annotated[
        float | None,
        Option(metavar="N", help="Approximate false positives per week on a busy host, from 0.1 to 20. Default: 3."),
    ] = None,
    mute: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Exclude these metrics from detection; * and ? are wildcards. Repeatable."),
    ] = None,
    detector: Annotated[
        Literal["default", "aad", "had", "bayesian", "subspace", "ufklda"],
        Option(show_default=False, help="Run one of the papers' pipelines instead."),
    ] = "default",
    published: Annotated[
        bool, Option("--published", help="With --detector: run it on raw values, as its paper does.")
    ] = False,
) -> "DetectorOptions":
    """Declare the flags that configure the detector."""
    from oddhost.scan import DetectorOptions

    return DetectorOptions(
        sensitivity=sensitivity, mute=mute or (), metrics_file=metrics_file, detector=detector, published=published
    )


def build_history_query(
    since: Annotated[
        str | None, Option(metavar="TIME", help="Prometheus: the start, as a time or an age. Default: 7d.")
    ] = None,
    until: Annotated[
        str | None, Option(metavar="TIME", help="Prometheus: the end, as a time or an age. Default: now.")
    ] = None,
    step: Annotated[str, Option(metavar="INTERVAL", help="Prometheus: the query resolution.")] = "60s",
    query: Annotated[
        list[str] | None, Option(metavar="NAME=PROMQL", help="Prometheus: an additional metric. Repeatable.")
    ] = None,
    host_label: Annotated[
        str, Option(metavar="LABEL", help="Prometheus: the label that identifies the host.")
    ] = "instance",
    selector: Annotated[
        str | None, Option(metavar="MATCHERS", help="""Prometheus: label matchers for hosts, such as 'env="prod"'.""")
    ] = None,
    username: Annotated[
        str | None, Option(metavar="NAME", help="Prometheus: the user for basic authentication.")
    ] = None,
    password_file: Annotated[
        Path | None, Option(metavar="FILE", help="Prometheus: a file with that user's password.")
    ] = None,
    bearer_token_file: Annotated[
        Path | None, Option(metavar="FILE", help="Prometheus: a file with a bearer token.")
    ] = None,
    header: Annotated[
        list[str] | None, Option(metavar="'NAME: VALUE'", help="Prometheus: an HTTP header to send. Repeatable.")
    ] = None,
    ca_file: Annotated[
        Path | None, Option(metavar="FILE", help="Prometheus: a PEM file of CA certificates to trust.")
    ] = None,
) -> "HistoryQuery":
    """Declare the flags that select and authenticate a Prometheus query."""
    from oddhost.sources.prometheus.history import HistoryQuery

    # Other users can see a command line, so secrets come from files or from the variables that `serve` also reads.
    return HistoryQuery(
        since=since,
        until=until,
        step=step,
        queries=_parse_pairs(query or [], "=", "--query takes NAME=PROMQL, with a different name each time"),
        host_label=host_label,
        selector=selector,
        username=username or os.environ.get("ODDHOST_PROMETHEUS__USERNAME"),
        password=os.environ.get("ODDHOST_PROMETHEUS__PASSWORD"),
        password_file=password_file,
        bearer_token=os.environ.get("ODDHOST_PROMETHEUS__BEARER_TOKEN"),
        bearer_token_file=bearer_token_file,
        headers=_parse_pairs(header or [], ":", "--header takes 'Name: value', with a different name each time"),
        ca_file=ca_file,
    )


def _parse_pairs(items: list[str], separator: str, error_message: str) -> dict[str, str]:
    """Split each item into a name and a value. The error quotes no item, since a header may hold a secret."""
    pairs = {name.strip(): value for name, _, value in (item.partition(separator) for item in items)}
    # A brace in a name means that the name was omitted, and that the separator belongs to a label matcher.
    if len(pairs) < len(items) or not all(name and value and "{" not in name for name, value in pairs.items()):
        raise OddhostError(error_message)
    return pairs


ReaderGroup = Annotated["ReaderOptions", OptionGroup(build_reader_options)]
DetectorGroup = Annotated["DetectorOptions", OptionGroup(build_detector_options)]
PrometheusGroup = Annotated["HistoryQuery", OptionGroup(build_history_query)]
