"""Metric metadata: what a metric's name implies about its subsystem, unit, range and role."""

from oddhost.knowledge.lookup import Knowledge, compile_name_pattern
from oddhost.knowledge.metadata import MetricMetadata
from oddhost.knowledge.table import get_sysstat_columns
from oddhost.knowledge.units import format_value

__all__ = ["Knowledge", "MetricMetadata", "compile_name_pattern", "format_value", "get_sysstat_columns"]
