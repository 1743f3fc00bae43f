"""Appends records to a file that `oddhost scan` can read."""

import csv
import fcntl
import io
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from oddhost.agent.record import AgentRecord
from oddhost.core.errors import InputError
from oddhost.knowledge.table import find_builtin_metadata

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_BLOCK_BYTES = 1 << 16


class FileRecorder:
    """Holds an exclusive lock on `path` and appends to it: CSV or TSV by its suffix, and otherwise JSON Lines.

    Raises InputError if `path` is locked, or exists and was not written by the agent.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._separator = _SEPARATORS.get(path.suffix.lower())
        self._columns: dict[str, None] = {}  # an ordered set
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._lock_and_repair()
        except BaseException:
            os.close(self._fd)
            raise

    def add_record(self, record: AgentRecord) -> None:
        """Append `record`. If the write fails, the file keeps its previous content."""
        text = self._format_table_lines(record) if self._separator else record.to_json() + "\n"
        unwritten, previous_size = text.encode(), os.fstat(self._fd).st_size
        try:
            while unwritten:
                unwritten = unwritten[os.write(self._fd, unwritten) :]
        except OSError as error:
            # A partial line would make the whole recording unreadable.
            os.ftruncate(self._fd, previous_size)
            raise InputError(str(self._path), error.strerror or "cannot be written") from None

    def close(self) -> None:
        """Sync the file to disk and release it."""
        os.fsync(self._fd)
        os.close(self._fd)

    def _lock_and_repair(self) -> None:
        """Lock the file, check that it is a recording, and remove a partial last line that a crash left."""
        name, status = str(self._path), os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(name, "is not a regular file")
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(name, "another agent is recording to it") from None
        if status.st_size and not self._is_agent_recording():
            raise InputError(name, "exists, and is not one of the agent's recordings; choose another name")
        os.ftruncate(self._fd, self._find_last_line_end(status.st_size))

    def _is_agent_recording(self) -> bool:
        """Return whether the file starts as the agent starts one, up to a built-in metric such as cpu.%user."""
        if self._separator:
            pattern = rf'time{self._separator}host{self._separator}"?([^{self._separator}"\n]+)'
        else:
            pattern = r'\{"time":"[^"]+Z","host":".+?","([^"]+)":'
        if not (match := re.match(pattern.encode(), os.pread(self._fd, _BLOCK_BYTES, 0))):
            return False
        try:
            first_metric = match[1].decode()
        except UnicodeDecodeError:
            return False
        return "." in first_metric and find_builtin_metadata(first_metric) is not None

    def _find_last_line_end(self, file_size: int) -> int:
        for block_start in reversed(range(0, file_size, _BLOCK_BYTES)):
            if (newline_index := os.pread(self._fd, _BLOCK_BYTES, block_start).rfind(b"\n")) >= 0:
                return block_start + newline_index + 1
        return 0

    def _format_table_lines(self, record: AgentRecord) -> str:
        """Format a row, after a header if the file is empty or a metric is new. The reader accepts repeated headers."""
        row, header = record.to_dict(), ""
        if os.fstat(self._fd).st_size == 0 or not row.keys() <= self._columns.keys():
            self._columns = dict.fromkeys(row)
            header = self._format_row(self._columns)
        return header + self._format_row(row.get(column, "") for column in self._columns)

    def _format_row(self, cells: Iterable[object]) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._separator or ",", lineterminator="\n").writerow(cells)
        return buffer.getvalue()
