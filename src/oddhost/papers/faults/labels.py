"""Write the time ranges of injected faults to a labels file that `oddhost evaluate` reads."""

import csv
from datetime import datetime
from pathlib import Path

from oddhost.core.errors import InputError
from oddhost.papers.faults.injection import Injection

_HEADER = "host,start,end,fault,subtype,intensity"


class LabelWriter:
    """Appends a row for each injected fault on `host` to the CSV file `path`, which is created if necessary."""

    def __init__(self, path: Path, host: str) -> None:
        self._path, self._host = path, host
        try:
            with path.open("a+", encoding="utf-8-sig", newline="") as file:
                file.seek(0)
                text = file.read()
        except UnicodeDecodeError as error:
            raise InputError(str(path), f"is not a file of injected faults: {error}") from None
        if text and text.splitlines()[0] != _HEADER:
            raise InputError(str(path), f"is not a file of injected faults, whose header is {_HEADER}", 1)
        if not text:
            self._append_rows([_HEADER.split(",")])
        elif not text.endswith("\n"):
            self._append_rows([[]])  # terminates the last line

    def write_injection(self, injection: Injection, start: datetime, end: datetime) -> None:
        """Append one row for each fault of `injection`. `start` and `end` are in UTC."""
        times = [time.isoformat(timespec="milliseconds").replace("+00:00", "Z") for time in (start, end)]
        intensity = f"{injection.parameters.intensity:g}"
        self._append_rows([[self._host, *times, fault.type, fault.name, intensity] for fault in injection.faults])

    def _append_rows(self, rows: list[list[str]]) -> None:
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
