import json
from dataclasses import dataclass

import pytest

from oddhost.cli import run_command


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The error message of a failed command, which must be its only output."""
        assert self.status != 0
        assert self.out == ""
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def oddhost(capsys, monkeypatch, tmp_path):
    """A function that runs a command in an empty directory, on an 80-column terminal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run_oddhost(*arguments):
        status = run_command([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        err = "".join(line for line in err.splitlines(keepends=True) if not line.startswith("Compiling"))
        return CommandResult(status, out, err)

    return run_oddhost
