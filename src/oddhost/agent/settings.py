"""The agent's settings, which the command line passes to the agent's process as JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

_PATH_FIELDS = ("record", "token_file", "ca_file", "spool")


@dataclass(frozen=True)
class AgentSettings:
    """The options of `oddhost agent`, under the same names. `perf` is the negation of `--no-perf`."""

    record: Path | None
    server: str | None
    interval: int
    count: int | None
    host: str | None
    ignore: list[str]
    perf: bool
    libvirt: str | None
    token_file: Path | None
    ca_file: Path | None
    spool: Path | None
    spool_mb: int

    def to_json(self) -> str:
        """Serialize the settings for `from_json`."""
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Deserialize the output of `to_json`."""
        fields = json.loads(text)
        return cls(**fields | {name: Path(fields[name]) for name in _PATH_FIELDS if fields[name]})
