"""Load a recorded campaign: its records and its labelled injections."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal, Self

import polars as pl

from oddhost.core.errors import InputError
from oddhost.evaluate import Label, read_labels
from oddhost.papers.experiment.recording import LABELS_FILE, METRICS_FILE, WARM_UP_SECONDS
from oddhost.papers.faults.campaign import STRONG_INTENSITY
from oddhost.sources import read

InjectionKind = Literal["strong", "faint", "pair"]


@dataclass(frozen=True)
class RecordedInjection:
    """The label of one injection, with the type and subtype of each of its faults."""

    label: Label
    kind: InjectionKind
    types: tuple[str, ...]
    subtypes: tuple[str, ...]


@dataclass(frozen=True)
class CampaignDataset:
    """The records and injections of one recorded campaign."""

    records: pl.DataFrame
    injections: list[RecordedInjection]

    @classmethod
    def load(cls, directory: Path, host: str) -> Self:
        """Read the recording in `directory`, and rename its host to `host`."""
        path = directory / LABELS_FILE
        labels = [replace(label, host=host) for label in read_labels(path)]
        try:
            rows = pl.read_csv(path, columns=["fault", "subtype", "intensity"]).with_row_index()
        except pl.exceptions.PolarsError:
            cause = "is not in the format that the experiment writes; remove its directory to record it again"
            raise InputError(str(path), cause) from None
        # The two rows of a pair have the same start.
        groups = rows.group_by(pl.Series("start", [label.start for label in labels]), maintain_order=True)
        injections = []
        for _, indices, types, subtypes, intensities in groups.agg(pl.all()).rows():
            is_pair = len(types) > 1
            kind: InjectionKind = "pair" if is_pair else "strong" if intensities[0] == STRONG_INTENSITY else "faint"
            label = replace(labels[indices[0]], fault=None if is_pair else subtypes[0])
            injections.append(RecordedInjection(label, kind, tuple(types), tuple(subtypes)))
        return cls(read(directory / METRICS_FILE).with_columns(host=pl.lit(host)), injections)

    @property
    def labels(self) -> list[Label]:
        """One label per injection."""
        return [injection.label for injection in self.injections]

    @property
    def evaluation_start(self) -> datetime:
        """The end of the longest warm-up. Every detector is evaluated on the records from this time."""
        first_time: datetime = self.records["time"][0]
        return first_time + timedelta(seconds=WARM_UP_SECONDS)
