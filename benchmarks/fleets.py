"""The fleets that benchmarks replay, and the split of their hosts into a tuning part and a held-out part.

A fleet is a directory with metrics.parquet. A labelled fleet also has anomalies.csv, and fleet.json, whose
`labelled_from` is the time at which the labels begin.
"""

import argparse
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from oddhost.evaluate import Backtest, Detector, Label, Operator, backtest, read_labels


def get_host_part(host: str) -> str:
    """Return "held-out" for about a third of all host names, and "tuning" for the others."""
    return "held-out" if zlib.crc32(host.encode()) % 3 == 0 else "tuning"


def add_part_option(parser: argparse.ArgumentParser, default: str) -> None:
    """Add `--part`, whose value is the `part` of `Fleet.read`."""
    description = f"the hosts to use; a third are held out of all tuning (default: {default})"
    parser.add_argument("--part", choices=["held-out", "tuning", "all"], default=default, help=description)


@dataclass(frozen=True)
class Fleet:
    """Records in time order, with their labels. `since` is the start of the labels, or None in an unlabelled fleet."""

    name: str
    records: pl.DataFrame
    labels: list[Label]
    since: datetime | None

    @classmethod
    def read(cls, directory: Path, part: str, hosts: list[str] | None = None) -> "Fleet":
        """Read the hosts of `part`. If `hosts` is given, read only those among them."""
        records = pl.read_parquet(directory / "metrics.parquet")
        selected_hosts = [host for host in hosts or records["host"].unique() if part in ("all", get_host_part(host))]
        labels, since = [], None
        if (labels_path := directory / "anomalies.csv").exists():
            labels = [label for label in read_labels(labels_path) if label.host in selected_hosts]
            since = datetime.fromisoformat(json.loads((directory / "fleet.json").read_text())["labelled_from"])
        records = records.filter(pl.col("host").is_in(selected_hosts)).sort("time", "host")
        return cls(directory.resolve().name, records, labels, since)

    def replay(self, create_detector: Callable[[], Detector], operator: Operator | None = None) -> Backtest:
        """Backtest a detector. Exit if a label or a verdict was not used, because the figures would omit it."""
        result = backtest(create_detector, self.records, self.labels, since=self.since, operator=operator)
        if problems := [*(reason for _, reason in result.unmatched), *result.verdict_errors]:
            raise SystemExit(f"{self.name}: {len(problems)} labels or verdicts were not used: {problems[0]}")
        return result
