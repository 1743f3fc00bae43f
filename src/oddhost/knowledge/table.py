"""The built-in metadata table, metrics.toml, and the name variants under which its metrics are found."""

import re
import tomllib
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from oddhost.knowledge.metadata import ACTIVITY_FRACTION, LEVEL_FRACTION, MetricMetadata
from oddhost.knowledge.units import BYTES_PER_UNIT, SECONDS_PER_UNIT

_QUALIFIER = re.compile(r"\[(.*)\]|\{(.*)\}")
_DEVICE_LABEL = re.compile(r'\b(?:mountpoint|device)="?([^",]+)')
# A sar column that is still recognisable after a custom prefix, as in eth0_rxkB/s.
_SAR_COLUMN_SUFFIX = re.compile(r"[._: ](%[\w-]+|kb[a-z]+|[a-z]+/s)$")


def get_sysstat_columns() -> dict[str, list[str]]:
    """Return the columns of each sysstat activity in the table, in the table's order."""
    columns: dict[str, list[str]] = {}
    for group in _load_groups():
        if "activity" in group:
            columns.setdefault(group["activity"], []).extend(group["metrics"])
    return columns


def get_least_change(name: str) -> float:
    """Return the least change of the table's metric `name`, with amounts in bytes and times in seconds."""
    metadata = _build_table()[name.lower()]
    return metadata.least_change * (BYTES_PER_UNIT | SECONDS_PER_UNIT).get(metadata.unit.removesuffix("/s"), 1)


def find_builtin_metadata(name: str) -> MetricMetadata | None:
    """Return the table's metadata for `name`, which may include a [device] or {labels}, or None if it has none."""
    qualifier_match = _QUALIFIER.search(name)
    qualifier = qualifier_match[0][1:-1] if qualifier_match else ""
    base_name = _QUALIFIER.sub("", name).strip().lower()
    qualified_keys = [f"{base_name}[{word}]" for word in re.findall(r"\w+", qualifier)]
    candidate_keys = [*qualified_keys, base_name, *_SAR_COLUMN_SUFFIX.findall(base_name)]
    table = _build_table()
    key = next((candidate for candidate in candidate_keys if candidate in table), None)
    if key is None:
        return None
    if "=" in qualifier:
        devices = _DEVICE_LABEL.findall(qualifier)
    else:
        devices = [qualifier] if qualifier and key == base_name else []
    metadata = table[key]
    if key not in (base_name, *qualified_keys):  # after a prefix of the user's, which tells resources apart
        metadata = replace(metadata, resource="")
    if not devices:
        return metadata
    resource = metadata.resource and f"{metadata.resource} on {devices[-1]}"
    return replace(metadata, label=f"{metadata.label} on {devices[-1]}", resource=resource)


@cache
def _load_groups() -> list[dict[str, Any]]:
    text = files("oddhost.knowledge").joinpath("metrics.toml").read_text(encoding="utf-8")
    groups: list[dict[str, Any]] = tomllib.loads(text)["group"]
    return groups


@cache
def _build_table() -> dict[str, MetricMetadata]:
    table: dict[str, MetricMetadata] = {}
    for group in _load_groups():
        for name, metric_settings in group["metrics"].items():
            settings = {"kind": "gauge", "low": 0} | group["shared"] | metric_settings
            metadata = _create_metadata(settings)
            if "activity" in group:
                table[f"{group['activity']}.{name.lower()}"] = metadata
            if group.get("bare", True):
                table.setdefault(name.lower(), metadata)
    return table


def _create_metadata(settings: dict[str, Any]) -> MetricMetadata:
    """Create the metadata of a table entry. An empty string removes the value that its group shares."""
    settings = settings | {key: settings.get(key) or None for key in ("subsystem", "role")}
    settings.setdefault("limit", settings.get("capacity"))
    metadata = MetricMetadata(**settings)
    # The least change of a share of a whole is relative already.
    if metadata.unit in ("%", "s") or metadata.relative_least_change:
        return metadata
    is_flow = metadata.kind == "counter" or metadata.unit.endswith("/s")
    is_level = metadata.role in (None, "utilization") and not is_flow
    return replace(metadata, relative_least_change=LEVEL_FRACTION if is_level else ACTIVITY_FRACTION)
