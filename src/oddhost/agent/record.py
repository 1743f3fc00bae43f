"""The record that the agent produces at each interval."""

import json
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class AgentRecord:
    """A host's metrics over one interval. `time` is the end of the interval, in UTC."""

    time: datetime
    host: str
    metrics: dict[str, float]

    def to_dict(self) -> dict[str, str | float]:
        """Return the record as a flat row: `time` in ISO 8601, `host`, then the metrics."""
        return {"time": self.time.strftime("%Y-%m-%dT%H:%M:%SZ"), "host": self.host, **self.metrics}

    def to_json(self) -> str:
        """Return the row of `to_dict` as one line of JSON."""
        return json.dumps(self.to_dict(), separators=(",", ":"), allow_nan=False)
