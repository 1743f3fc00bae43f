"""Batch scans of recorded metrics, in this process or on a Ray cluster. `scan_sources` is the entry point."""

from oddhost.scan.detector import DetectorOptions
from oddhost.scan.runner import ScanResult, scan_sources
from oddhost.sources.options import ReaderOptions
from oddhost.sources.prometheus.history import HistoryQuery

__all__ = ["DetectorOptions", "HistoryQuery", "ReaderOptions", "ScanResult", "scan_sources"]
