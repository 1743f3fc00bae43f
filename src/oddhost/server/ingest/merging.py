"""Combine records that have the same host and time."""

import math
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import Float64Array
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter


class MergeResult(NamedTuple):
    """The combined metrics, which end with `added_names`, and the numbers of values that were not added."""

    names: tuple[str, ...]
    values: Float64Array
    added_names: tuple[str, ...] = ()
    duplicate_count: int = 0
    conflict_count: int = 0
    excess_count: int = 0

    @property
    def is_rejected(self) -> bool:
        """Whether the second record had values, and the result contains none of them."""
        return bool(self.conflict_count or self.excess_count) and not (self.added_names or self.duplicate_count)

    def record_drops(self, host: str, dropped: DropCounter) -> None:
        """Count the values that were not added."""
        dropped.record(host, "duplicate", self.duplicate_count)
        dropped.record(host, "conflict", self.conflict_count)
        dropped.record(host, "too_many_metrics", self.excess_count)


def count_values(values: Float64Array) -> int:
    """Return the number of values that are not missing."""
    return values.size - int(np.count_nonzero(np.isnan(values)))


def merge_values(
    names: tuple[str, ...], values: Float64Array, second: HostRecord, max_metrics: float = math.inf
) -> MergeResult:
    """Append the values of `second` that `values` lacks, up to `max_metrics` names. Existing values never change."""
    if names == second.names and values.tobytes() == second.values.tobytes():
        return MergeResult(names, values, duplicate_count=count_values(values))
    merged = dict(zip(names, values.tolist(), strict=True))
    added_names, duplicate_count, conflict_count, excess_count = [], 0, 0, 0
    for name, value in zip(second.names, second.values.tolist(), strict=True):
        if math.isnan(value):
            continue
        if not math.isnan(existing_value := merged.get(name, math.nan)):
            duplicate_count += existing_value == value
            conflict_count += existing_value != value
        elif name in merged or len(merged) < max_metrics:
            merged.pop(name, None)  # a missing value that is filled in moves to the end too
            merged[name] = value
            added_names.append(name)
        else:
            excess_count += 1
    merged_values = np.array(list(merged.values()))
    return MergeResult(tuple(merged), merged_values, tuple(added_names), duplicate_count, conflict_count, excess_count)
