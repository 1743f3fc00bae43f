"""Inference of metadata from the words in a metric name that the built-in table lacks.

An incorrect inference can hide a fault, so each rule prefers to leave a field at its default.
"""

import math

from oddhost.knowledge.least_changes import infer_least_change, infer_relative_least_change
from oddhost.knowledge.metadata import BadDirection, MetricKind, MetricMetadata, Role
from oddhost.knowledge.names import (
    CACHE_WORDS,
    ERROR_WORDS,
    HEADROOM_WORDS,
    PERCENT_WORDS,
    SWAP_WORDS,
    UNIT_BY_WORD,
    USAGE_WORDS,
    UTILIZATION_WORDS,
    WORDS_BY_SUBSYSTEM,
    ParsedName,
    make_word_set,
    parse_name,
)
from oddhost.knowledge.roles import infer_limit, infer_role, is_availability
from oddhost.knowledge.units import BYTES_PER_UNIT, SECONDS_PER_UNIT

_BAD_WHEN_UP_WORDS = ERROR_WORDS | make_word_set(
    "latency await delay lag rtt duration backlog iowait steal throttled 4xx"
)
_MEMORY_USAGE_WORDS = USAGE_WORDS | UTILIZATION_WORDS | SWAP_WORDS | make_word_set("rss resident committed")
_GAUGE_WORDS = make_word_set("heap rss resident fds handles threads goroutines open mem memory")
_LEVEL_WORDS = USAGE_WORDS | make_word_set("lag backlog queue queued depth length size age pending behind temperature")
_EXHAUSTIBLE_WORDS = make_word_set(
    "disk fs filesystem partition volume storage space inode inodes mem memory ram swap "
    "fd fds filefd handles descriptors"
)
_RECLAIMABLE_OR_BUSY_WORDS = (
    _BAD_WHEN_UP_WORDS | CACHE_WORDS | make_word_set("commit committed busy idle io time read write pressure hit total")
)
_CUMULATIVE_WORDS = _BAD_WHEN_UP_WORDS | make_word_set(
    "total count created started allocated alloc allocs faults in out time seconds"
)
# Before "total" these words denote a capacity or a sum over devices, not a counter.
_NON_COUNTER_WORDS = (
    USAGE_WORDS
    | HEADROOM_WORDS
    | PERCENT_WORDS
    | make_word_set("cpu mem memory ram swap heap disk fs space size inodes load net")
)


def infer_metadata(text: str) -> MetricMetadata:
    """Infer the metadata of the metric named `text` from the words in it."""
    name = parse_name(text)
    kind = _infer_kind(name)
    role, capacity = infer_role(name, kind), _infer_capacity(name)
    return MetricMetadata(
        subsystem=name.subsystem,
        unit=name.unit + "/s" * name.is_per_second,
        kind=kind,
        # No device reaches this rate, but the difference across a 64-bit counter wrap does.
        high=1e15 if name.is_rate and name.subsystem in ("disk", "network") else math.inf,
        bad=_infer_bad_direction(name, role),
        least_change=infer_least_change(name, kind, role),
        capacity=capacity,
        role=role or (None if capacity is None else "utilization"),
        limit=infer_limit(name) if role == "utilization" and capacity is None else capacity,
        relative_least_change=infer_relative_least_change(name, kind, role),
        may_be_fraction=name.full_scale == 100,
    )


def _infer_kind(name: ParsedName) -> MetricKind | None:
    is_ratio = name.is_rate or name.unit == "%"
    if not is_ratio and _is_counter_name(name.words):
        return "counter"
    # These gauges rise monotonically during a leak, and must not then be detected as counters.
    # The last word says what is measured. Of durations only a lag or an age is a level: `usage_usec` is a total.
    units = SECONDS_PER_UNIT if name.has_any("lag age behind") else BYTES_PER_UNIT
    last_word = next((word for word in reversed(name.words) if UNIT_BY_WORD.get(word) not in units), "")
    is_level = last_word in _LEVEL_WORDS and not name.has_any("cpu")
    is_level |= name.subsystem == "disk" and name.words[0] in USAGE_WORDS and not name.has_any(_CUMULATIVE_WORDS)
    is_gauge = is_ratio or is_level or (name.has_any(_GAUGE_WORDS) and not name.has_any(_CUMULATIVE_WORDS))
    return "gauge" if is_gauge else None


def _is_counter_name(words: list[str]) -> bool:
    if words[-1:] != ["total"]:
        return False
    preceding_words = [word for word in words[:-1] if UNIT_BY_WORD.get(word) not in BYTES_PER_UNIT]
    return bool(preceding_words) and preceding_words[-1] not in _NON_COUNTER_WORDS


def _infer_bad_direction(name: ParsedName, role: Role | None) -> BadDirection:
    if is_availability(name):
        return "down"
    if role in ("symptom", "saturation") or name.has_any(_BAD_WHEN_UP_WORDS) or {"response", "time"} <= name.word_set:
        return "up"
    is_page_cache = name.subsystem == "memory" and name.has_any("cached buffers buffered")  # it is reclaimable
    if name.has_any(HEADROOM_WORDS) or (is_page_cache and not name.has_any(SWAP_WORDS)):
        return "down"
    if name.subsystem == "memory" and not name.has_any("total"):
        has_only_memory_words = name.word_set <= WORDS_BY_SUBSYSTEM["memory"] | UNIT_BY_WORD.keys()
        return "up" if has_only_memory_words or name.has_any(_MEMORY_USAGE_WORDS) else "both"
    return "up" if name.subsystem == "disk" and (name.has_any(USAGE_WORDS) or _infer_capacity(name)) else "both"


def _infer_capacity(name: ParsedName) -> float | None:
    is_disk_activity = name.has_any("disk") and name.has_any(UTILIZATION_WORDS) and not name.has_any("space")
    is_exhaustible = name.has_any(_EXHAUSTIBLE_WORDS) and not name.has_any(_RECLAIMABLE_OR_BUSY_WORDS)
    if name.is_rate or is_disk_activity or not is_exhaustible:
        return None
    if name.has_any(HEADROOM_WORDS):
        # Free memory falls whenever the page cache fills; only available memory runs out.
        return None if name.has_any("mem memory ram") and name.has_any("free") and not name.has_any("swap") else 0.0
    is_usage = name.has_any(USAGE_WORDS | UTILIZATION_WORDS) or name.word_set <= _EXHAUSTIBLE_WORDS | PERCENT_WORDS
    return name.full_scale if is_usage else None
