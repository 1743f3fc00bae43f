"""The metadata of one metric."""

import math
from dataclasses import dataclass
from typing import Literal

MetricKind = Literal["gauge", "counter"]
BadDirection = Literal["up", "down", "both"]
Role = Literal["demand", "utilization", "saturation", "symptom"]

LEVEL_FRACTION = 0.02
"""The built-in `relative_least_change` of an amount, such as used memory or open files."""
ACTIVITY_FRACTION = 0.1
"""The built-in `relative_least_change` of a rate, a latency or a queue."""


@dataclass(frozen=True, slots=True)
class MetricMetadata:
    """The metadata of one metric. The defaults assume nothing about it.

    Attributes
    ----------
    subsystem : str or None, default=None
        "cpu", "memory", "disk" or "network". None if faults of any kind change the metric.
    unit : str, default=""
        The unit, such as "%", "KB" or "KB/s".
    kind : {"gauge", "counter"} or None, default=None
        None if the kind must be detected from the data.
    low : float, default=-inf
        The minimum valid value. Smaller values are treated as missing.
    high : float, default=inf
        The maximum valid value. Larger values are treated as missing.
    bad : {"up", "down", "both"}, default="both"
        The direction of change that indicates a fault.
    least_change : float, default=0.0
        The minimum significant change, in `unit`. For a counter it is per second.
    label : str, default=""
        The display name in incident summaries. If it is empty, the metric's name is shown.
    capacity : float or None, default=None
        The value at which a resource is exhausted, such as 100 for a percentage used or 0 for bytes free.
    resource : str, default=""
        The name of that resource. Its metrics share one forecast.
    role : {"demand", "utilization", "saturation", "symptom"} or None, default=None
        What the metric measures: work that arrives, the use of a resource, work that waits, or harm to the service.
    limit : float or None, default=None
        The value at which a utilization metric is fully used: 100 for CPU use, 0 for idle time. Unlike `capacity`,
        which it equals where there is one, it enables no forecast. For a counter it is per second.
    relative_least_change : float, default=0.0
        The minimum significant change as a fraction of the metric's median. The larger of the two minima applies.
    may_be_fraction : bool, default=False
        Whether a percentage may be stored as 0 to 1. While its values suggest so, `least_change` is divided by 100.
    """

    subsystem: str | None = None
    unit: str = ""
    kind: MetricKind | None = None
    low: float = -math.inf
    high: float = math.inf
    bad: BadDirection = "both"
    least_change: float = 0.0
    label: str = ""
    capacity: float | None = None
    resource: str = ""
    role: Role | None = None
    limit: float | None = None
    relative_least_change: float = 0.0
    may_be_fraction: bool = False

    @property
    def fill_direction(self) -> int:
        """The sign of a change towards `capacity`, or 0 if there is none. What is left falls towards 0."""
        return 0 if self.capacity is None else -1 if self.bad == "down" or self.capacity == 0 else 1

    @property
    def full_scale(self) -> float:
        """The value that stands for the whole of a resource, whether the metric is what is used or left, or else 0."""
        is_share = self.role == "saturation" or self.limit is not None
        return self.limit or (100.0 if is_share and (self.unit == "%" or self.may_be_fraction) else 0.0)
