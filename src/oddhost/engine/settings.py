"""The settings that a user chooses, which apply to every host."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from oddhost.core.errors import OddhostError
from oddhost.core.time import check_timezone
from oddhost.knowledge import Knowledge, compile_name_pattern

DEFAULT_SENSITIVITY = 3.0
MAX_METRICS = 20_000
MIN_SENSITIVITY, MAX_SENSITIVITY = 0.1, 20.0


@dataclass(frozen=True)
class EngineSettings:
    """Validated settings. `Monitor` describes the first four."""

    timezone: str | None = None
    knowledge: Knowledge = field(default_factory=Knowledge)
    sensitivity: float = DEFAULT_SENSITIVITY
    mute: tuple[str, ...] = ()
    max_metrics: int = MAX_METRICS
    """The most metrics that a host tracks at a time."""
    is_input_ordered: bool = False
    """Whether the caller rejects future times and never passes an earlier record, so that no gap needs undoing."""

    def __post_init__(self) -> None:
        if not MIN_SENSITIVITY <= self.sensitivity <= MAX_SENSITIVITY:
            raise OddhostError(
                f"sensitivity is false incidents per host-week, from {MIN_SENSITIVITY:g} to {MAX_SENSITIVITY:g}, "
                f"not {self.sensitivity:g}"
            )
        object.__setattr__(self, "sensitivity", float(self.sensitivity))  # a NumPy scalar could not be saved
        check_timezone(self.timezone)

    @property
    def threshold_multiplier(self) -> float:
        """The factor on a host's threshold. False incidents fall roughly with its square."""
        return math.sqrt(DEFAULT_SENSITIVITY / self.sensitivity)

    def is_muted(self, name: str) -> bool:
        """Return whether a metric's name matches a pattern of `mute`."""
        return any(compile_name_pattern(pattern).fullmatch(name) for pattern in self.mute)


def to_patterns(mute: str | Iterable[str]) -> tuple[str, ...]:
    """Accept one pattern or several."""
    return (mute,) if isinstance(mute, str) else tuple(mute)
