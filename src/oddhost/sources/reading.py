"""The entry points: `read` returns all records in memory, and `stream` and `open_recording` spill them to disk."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from os import PathLike
from typing import Any, Protocol

import polars as pl

from oddhost.core.errors import InputError, OddhostError
from oddhost.core.temporary import create_temporary_file, remove_abandoned_directories
from oddhost.sources.daily_files import DailyFileDeduplicator, prefetch_daily_files
from oddhost.sources.errors import NotARecordingError, emit_warning
from oddhost.sources.files import Source, find_files
from oddhost.sources.formats import read_chunks
from oddhost.sources.options import ReaderOptions
from oddhost.sources.prometheus.access import is_url
from oddhost.sources.prometheus.history import HistoryQuery, fetch_history
from oddhost.sources.spill import SpillBuffer

ProgressCallback = Callable[[int, int], object]


class Recording(Protocol):
    """An iterable of record frames, in which each host's times increase from the first frame to the last.

    A frame may lack the metrics that have no value in it, so frames differ in their columns.

    Attributes
    ----------
    total : int
        Approximate number of records.
    hosts : dict of str to int
        Approximate number of records of each host.
    """

    @property
    def total(self) -> int:
        """The approximate number of records."""

    @property
    def hosts(self) -> dict[str, int]:
        """The approximate number of records of each host."""

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield frames of all hosts, in time order. Only a time with very many values spans several frames."""

    def group_by_group(self) -> Iterator[pl.DataFrame]:
        """Yield all records of one group of hosts before those of the next group.

        This is much faster than iterating by time if the input is ordered by host, or if hosts have different metrics.

        Yields
        ------
        records : polars.DataFrame
            Records of some hosts.
        """


def read(
    *sources: Source | Iterable[Source],
    time_column: str | None = None,
    host_column: str | None = None,
    host: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    **prometheus: Any,
) -> pl.DataFrame:
    """Read files, directories, standard input or Prometheus into one frame of records.

    Parameters
    ----------
    *sources : str, path-like, or iterable of these
        Files, directories (searched recursively), "-" for standard input, or the URL of a Prometheus server.
        The format of a file is detected from its content: CSV, JSON Lines, Parquet or sysstat, optionally compressed.
    time_column : str, default=None
        Name of the time column. By default it is inferred from the column names.
    host_column : str, default=None
        Name of the host column. By default it is inferred from the column names.
    host : str, default=None
        Host of the rows that have none. By default a file without a host column belongs to "localhost".
    timezone : str, default=None
        IANA time zone of the times that have none, such as "Europe/Berlin". The default is UTC.
    date_order : {"dmy", "mdy"}, default=None
        Order of day and month in dates such as 01/02/2024. By default it is inferred from the dates in the file.
    **prometheus
        Options for a URL:

        - `since`, `until` (str, datetime or timedelta): a time, or a duration before now. Default: from "7d" to now.
        - `step` (str, float or timedelta): the interval between records. Default: 60 seconds.
        - `queries` (mapping of str to str): the PromQL of additional metrics, by metric name.
        - `host_label` (str): the label whose value is the host name. Default: "instance".
        - `selector` (str): label matchers for node_exporter's series.
        - `username`, `password`, `password_file`, `bearer_token`, `bearer_token_file`, `headers`, `ca_file`:
          authentication and TLS.

    Returns
    -------
    records : polars.DataFrame
        The columns `time` (UTC) and `host`, and one Float64 column per metric, null where a value is missing.
        Rows are sorted and unique by host and time.

    Raises
    ------
    InputError
        If a source cannot be read. The message has the file, the line and the cause. Also if the frame would
        have over 100 million cells and more than 4 for each value; `stream` reads such input.

    Warns
    -----
    InputWarning
        For each part of the input that is skipped.
    """
    options = ReaderOptions(time_column, host_column, host, timezone, date_order)
    buffer = SpillBuffer(spill_path=None)
    _load_sources(buffer, sources, options, HistoryQuery(**prometheus), None)
    return buffer.build_frame()


def stream(
    sources: Source | Iterable[Source],
    *,
    time_column: str | None = None,
    host_column: str | None = None,
    host: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    history: HistoryQuery | None = None,
    progress: ProgressCallback | None = None,
) -> AbstractContextManager[Recording]:
    """Read the same records as `read`, as a sequence of frames, in memory that grows only with the names.

    All input is parsed when the context is entered. Conflicting values are detected and reported during iteration.

    Parameters
    ----------
    sources : str, path-like, or iterable of these
        Files, directories, "-" for standard input, or the URL of a Prometheus server.
    time_column, host_column, host, timezone, date_order : str, default=None
        As for `read`.
    history : HistoryQuery, default=None
        Options for a URL. By default the last 7 days are read.
    progress : callable, default=None
        Called as `progress(done, total)` during parsing, with bytes for files and seconds of history for a URL.

    Returns
    -------
    context manager of Recording
        The recording is valid until the context exits, which deletes its temporary files.
    """
    options = ReaderOptions(time_column, host_column, host, timezone, date_order)
    return open_recording(sources, options, history=history, progress=progress)


@contextmanager
def open_recording(
    sources: Source | Iterable[Source],
    options: ReaderOptions,
    *,
    history: HistoryQuery | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[Recording]:
    """Open a recording as `stream` does, with the reader options as one object."""
    remove_abandoned_directories()
    with create_temporary_file() as spill_path:
        buffer = SpillBuffer(spill_path)
        _load_sources(buffer, [sources], options, history or HistoryQuery(), progress)
        yield buffer


def has_prometheus_options(history: HistoryQuery) -> bool:
    """Return whether `history` sets an option that is an error without a Prometheus URL."""
    return bool(history.since or history.until or history.queries or history.selector)


def _load_sources(
    buffer: SpillBuffer,
    nested_sources: Iterable[Source | Iterable[Source]],
    options: ReaderOptions,
    history: HistoryQuery,
    progress: ProgressCallback | None,
) -> None:
    sources = [source for item in nested_sources for source in ([item] if isinstance(item, str | PathLike) else item)]
    if not sources:
        raise OddhostError("sources is empty; specify at least one file or directory")
    urls = [str(source) for source in sources if is_url(source)]
    paths = [source for source in sources if not is_url(source)]
    if not urls and has_prometheus_options(history):
        raise OddhostError("since, until, queries and selector are for a Prometheus URL, not for files")
    if paths:
        with ExitStack() as stack:
            _load_files(buffer, paths, options, stack, progress)
    for url in urls:
        for chunk in fetch_history(url, history, options, progress):
            buffer.add(chunk)


def _load_files(
    buffer: SpillBuffer,
    sources: list[Source],
    options: ReaderOptions,
    stack: ExitStack,
    progress: ProgressCallback | None,
) -> None:
    files = find_files(sources, stack)
    deduplicator = DailyFileDeduplicator()
    total_bytes, completed_bytes = sum(file.size for file in files), 0
    has_records = False

    def report_progress(file_fraction: float) -> None:
        if progress:
            progress(completed_bytes + int(file_fraction * file.size), total_bytes)

    with closing(prefetch_daily_files(files, options)) as prefetched:
        for file, prefetched_chunks in zip(files, prefetched, strict=True):
            try:
                for chunk in prefetched_chunks or read_chunks(file, options, report_progress):
                    if deduplicator.register_chunk(file, chunk):
                        buffer.add(chunk)
                        has_records = True
            except NotARecordingError as error:
                if not file.in_directory:
                    raise
                emit_warning(file.name, f"skipped: {error.cause}")
            report_progress(1.0)
            completed_bytes += file.size
    if not has_records:
        name = files[0].name if len(files) == 1 else ", ".join(map(str, sources[:3]))
        raise InputError(name, "contains no records")
