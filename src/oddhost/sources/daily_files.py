"""A sysstat log directory: many small files, with each day in binary as saNN and optionally in text as sarNN."""

import re
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime, timedelta
from pathlib import Path

from oddhost.sources.errors import DEFERRED_WARNINGS, emit_warning
from oddhost.sources.files import InputFile
from oddhost.sources.formats import read_chunks
from oddhost.sources.merging import RecordChunk
from oddhost.sources.options import ReaderOptions

_DAILY_FILE = re.compile(r"sa(?P<text_marker>r?)(?P<day>\d\d|\d{8})(\.(gz|bz2|xz))?")
_PREFETCH_COUNT = 3
_MAX_PREFETCH_FILE_BYTES = 8 << 20


def prefetch_daily_files(files: Sequence[InputFile], options: ReaderOptions) -> Generator[Iterator[RecordChunk] | None]:
    """Yield, for each file, its chunks if it is a small daily file, and otherwise None.

    Daily files are read ahead in threads, because much of their time is spent in the sadf subprocess.
    """
    pending: list[Iterator[RecordChunk] | None] = []
    with ThreadPoolExecutor(_PREFETCH_COUNT) as pool:
        for file in files:
            should_prefetch = file.size <= _MAX_PREFETCH_FILE_BYTES and _DAILY_FILE.fullmatch(file.path.name)
            pending.append(_start_prefetch(pool, file, options) if should_prefetch else None)
            if len(pending) == _PREFETCH_COUNT:
                yield pending.pop(0)
        yield from pending


def _start_prefetch(pool: ThreadPoolExecutor, file: InputFile, options: ReaderOptions) -> Iterator[RecordChunk]:
    """Start reading a file. Its warnings and its error are deferred until the returned iterator is consumed."""
    deferred_warnings: list[tuple[str, str]] = []

    def read_file() -> list[RecordChunk]:
        DEFERRED_WARNINGS.set(deferred_warnings)
        return list(read_chunks(file, options))

    def collect_chunks() -> Iterator[RecordChunk]:
        wait([future])
        for source, cause in deferred_warnings:
            emit_warning(source, cause)
        yield from future.result()

    future = pool.submit(read_file)
    return collect_chunks()


class DailyFileDeduplicator:
    """Detects a sarNN file whose saNN file has been read.

    sarNN is saNN printed in a local time zone that it does not name, so merging both could add a shifted copy.
    """

    def __init__(self) -> None:
        self._binary_start_times: dict[tuple[Path, str, str], datetime] = {}
        self._last_file: InputFile | None = None
        self._is_last_file_new = True

    def register_chunk(self, file: InputFile, chunk: RecordChunk) -> bool:
        """Register a chunk, and return False if it is the text copy of a binary day that was registered before."""
        if file is not self._last_file:
            self._last_file, self._is_last_file_new = file, self._register_file(file, chunk)
        return self._is_last_file_new

    def _register_file(self, file: InputFile, chunk: RecordChunk) -> bool:
        """Register a file by its first chunk."""
        if not (chunk.is_sysstat and (match := _DAILY_FILE.fullmatch(file.path.name))):
            return True
        start_time, host = chunk.frame.row(0)[:2]
        key = (file.path.parent, match["day"], host)
        if not match["text_marker"]:
            self._binary_start_times[key] = start_time
            return True
        binary_start_time = self._binary_start_times.get(key)
        return binary_start_time is None or abs(start_time - binary_start_time) >= timedelta(days=1)
