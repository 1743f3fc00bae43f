"""One host under a paper's pipeline: its warm-up, its recent records, its training schedule and its verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.errors import OddhostError
from oddhost.core.incident import HostStatus, MetricAttribution, Verdict
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US, SECONDS_PER_DAY, from_us, to_us
from oddhost.engine.settings import EngineSettings
from oddhost.knowledge import MetricMetadata
from oddhost.pipelines.drift import DriftCorrector, find_counters
from oddhost.pipelines.incidents import Attribution, IncidentTracker
from oddhost.pipelines.methods import get_method
from oddhost.pipelines.model import MAX_ROWS_PER_VERDICT, LabelledSample, PipelineModel, TrainingSet

HISTORY_RECORDS = 4_000
_MAX_VALID_MAGNITUDE = 1e30

_MIN_WARM_UP_RECORDS, _MAX_WARM_UP_RECORDS = 300, 1_440
_MIN_DAILY_INTERVAL_SECONDS = 30  # a recording with a shorter interval seldom lasts a day
_RESOLVE_AFTER_RECORDS = 3
_ATTRIBUTED_METRIC_COUNT = 3
_DAY_US = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND


@dataclass(frozen=True)
class PipelineSettings:
    """The pipeline's name and reading, and the settings that it shares with the engine."""

    method: str
    published: bool
    shared: EngineSettings


@dataclass
class HostProgress:
    """The times and counts of the records that a host has seen. `interval` is in seconds."""

    first_us: int = NEVER_US
    last_us: int = NEVER_US
    first_scored_us: int = NEVER_US
    interval: float | None = None
    record_count: int = 0
    stale_count: int = 0
    misdated_count: int = 0


@dataclass
class RecordHistory:
    """A host's latest records: readings during the warm-up, and afterwards rows as the model takes them."""

    metric_names: list[str] = field(default_factory=list)
    times_us: Int64Array = field(default_factory=lambda: np.zeros(0, np.int64))
    rows: Float64Array = field(default_factory=lambda: np.zeros((0, 0)))

    def append_rows(self, times_us: Int64Array, rows: Float64Array) -> None:
        """Add later records, and keep the last `HISTORY_RECORDS`."""
        self.times_us = np.append(self.times_us, times_us[-HISTORY_RECORDS:])[-HISTORY_RECORDS:]
        self.rows = np.concatenate([self.rows, rows[-HISTORY_RECORDS:]])[-HISTORY_RECORDS:]


class PipelineHostDetector:
    """Scores the records of `host` with a pipeline, and groups its alarms into incidents.

    Attributes
    ----------
    host : str
    progress : HostProgress
    history : RecordHistory
    tracker : IncidentTracker
    samples : list of LabelledSample
        The host's verdicts, in the order given.
    model : PipelineModel or None
        None during the warm-up.
    corrector : DriftCorrector or None
        None during the warm-up, and in the published reading.
    """

    def __init__(self, host: str, settings: PipelineSettings) -> None:
        self.host, self._settings = host, settings
        self.progress, self.history, self.tracker = HostProgress(), RecordHistory(), IncidentTracker(host)
        self.samples: list[LabelledSample] = []
        self.model: PipelineModel | None = None
        self.corrector: DriftCorrector | None = None

    def process_records(self, records: pl.DataFrame, now_us: int | None) -> tuple[Float64Array, BoolArray]:
        """Return scores and alarms for this host's time-ordered `records`. Warm-up and skipped records score NaN.

        If the host's first record is no later than `now_us`, those over a day after `now_us` are skipped as misdated.
        """
        times_us, progress = _get_times_us(records), self.progress
        first_us = progress.first_us if progress.record_count else int(times_us[0])
        max_time_us = now_us + _DAY_US if now_us is not None and first_us <= now_us else -NEVER_US
        valid_count = int(np.count_nonzero(times_us <= max_time_us))
        is_new = times_us > np.maximum.accumulate(np.append(progress.last_us, times_us))[:-1]
        indices = np.flatnonzero(is_new[:valid_count])
        scores, alarms = np.full(len(records), np.nan), np.zeros(len(records), bool)
        progress.first_us = first_us
        progress.misdated_count += len(records) - valid_count
        progress.stale_count += valid_count - len(indices)
        if self.model is None and len(indices):
            indices = indices[self._extend_warm_up(records[indices[:_MAX_WARM_UP_RECORDS]]) :]
        while self.model and len(indices):
            if progress.last_us >= self._get_retraining_us(self.model):
                self._retrain_model(self.model)
            # The first record that reaches the retraining time is the last that this model scores.
            count = int(np.searchsorted(times_us[indices], self._get_retraining_us(self.model))) + 1
            chunk, indices = indices[:count], indices[count:]
            scores[chunk], alarms[chunk] = self._score_records(records[chunk], self.model)
        return scores, alarms

    def add_verdict(self, verdict: Verdict, records: pl.DataFrame | None = None) -> None:
        """Label an evenly spaced sample of the verdict's range, from the history or else from the host's `records`."""
        if self.model is None:
            raise OddhostError(f"{self.host} is warming up, so it takes no verdicts yet")
        times_us, rows = self.history.times_us, self.history.rows
        if records is not None and len(records) and to_us(verdict.start) < times_us[0]:
            records = records.unique("time", keep="first").sort("time")
            corrector = self.corrector and DriftCorrector.create_empty(self.corrector.is_counter)
            times_us, (_, rows) = _get_times_us(records), self._convert_records(records, self.model, corrector)
        rows = rows[(times_us >= to_us(verdict.start)) & (times_us <= to_us(verdict.end))]
        if not len(rows):
            raise OddhostError(
                f"{self.host} has none of its last {HISTORY_RECORDS:,} records in that range; to label an older range, "
                "pass its records (--host, --start, --end and --source)"
            )
        self.remove_verdict(verdict.id)
        rows = rows[:: -(-len(rows) // MAX_ROWS_PER_VERDICT)].copy()
        self.samples.append(LabelledSample(verdict, rows, self.progress.last_us))

    def remove_verdict(self, verdict_id: str) -> None:
        """Remove the verdict with `verdict_id`, if the host has it."""
        self.samples = [sample for sample in self.samples if sample.verdict.id != verdict_id]

    def set_training(self, training: TrainingSet) -> None:
        """Replace the model with one for `training`, whose columns are those of the history."""
        method = get_method(self._settings.method, published=self._settings.published)
        metadata = None if self._settings.published else self._get_metadata(self.history.metric_names)
        self.model = PipelineModel(method, training, metadata)

    def get_status(self) -> HostStatus:
        """Return the host's record counts and warm-up progress."""
        progress = self.progress
        is_warm = progress.first_scored_us != NEVER_US
        return HostStatus(
            host=self.host,
            first=from_us(progress.first_us),
            last=from_us(progress.last_us),
            records=progress.record_count,
            metrics=int(np.isfinite(self.history.rows[:, : len(self.history.metric_names)]).any(axis=0).sum()),
            interval=progress.interval,
            warm_from=from_us(progress.first_scored_us) if is_warm else None,
            records_needed=0 if is_warm else _compute_warm_up_size(self.history.times_us) + 1 - progress.record_count,
            stale_records=progress.stale_count,
            bad_values=0,
            misdated_records=progress.misdated_count,
        )

    def _get_metadata(self, names: Sequence[str]) -> list[MetricMetadata]:
        return [self._settings.shared.knowledge.about(name) for name in names]

    def _extend_warm_up(self, records: pl.DataFrame) -> int:
        """Consume the leading `records` that the warm-up needs, train if it is complete, and return their count."""
        history, progress = self.history, self.progress
        times_us = np.append(history.times_us, _get_times_us(records))
        warm_up_size = _compute_warm_up_size(times_us)
        times_us, records = times_us[:warm_up_size], records[: warm_up_size - len(history.times_us)]
        new_names = set(records.columns[2:]).difference(history.metric_names)
        names = history.metric_names + [name for name in sorted(new_names) if not self._settings.shared.is_muted(name)]
        rows = np.pad(history.rows, [(0, 0), (0, len(names) - len(history.metric_names))], constant_values=np.nan)
        history = RecordHistory(names, times_us, np.concatenate([rows, _extract_readings(records, names)]))
        if len(times_us) == warm_up_size:
            self._finish_warm_up(history)
        else:
            self.history = history
        progress.record_count, progress.last_us = len(times_us), int(times_us[-1])
        progress.interval = _compute_interval(times_us)
        return len(records)

    def _finish_warm_up(self, warm_up: RecordHistory) -> None:
        """Choose the metrics and the first training set. The published reading drops the constant metrics."""
        error = OddhostError(f"cannot train on {self.host}: no metric varies in its first {len(warm_up.rows)} records")
        ranges = np.fmax.reduce(warm_up.rows) - np.fmin.reduce(warm_up.rows)
        if not (ranges > 0).any():
            raise error
        is_used = ranges > 0 if self._settings.published else ranges >= 0  # NaN for a metric without values
        columns = sorted(np.flatnonzero(is_used).tolist(), key=warm_up.metric_names.__getitem__)
        names, values = [warm_up.metric_names[column] for column in columns], warm_up.rows[:, columns]
        if self._settings.published:
            levels = np.nanmedian(values, axis=0)
            rows = np.where(np.isnan(values), levels, values)
        else:
            corrector = DriftCorrector.create_empty(find_counters(values, self._get_metadata(names)))
            values, rows = corrector.update_residuals(warm_up.times_us, values)
            if not rows.any():  # only counters vary, each at a constant rate
                raise error
            self.corrector = corrector
            levels = np.nanmedian(np.where(np.isnan(values).all(axis=0), 0, values), axis=0)
        self.history = RecordHistory(names, warm_up.times_us, rows)
        self.set_training(TrainingSet(warm_up.times_us, rows, levels, int(warm_up.times_us[-1])))

    def _get_retraining_us(self, model: PipelineModel) -> int:
        return -NEVER_US if self._settings.published else model.training.trained_us + _DAY_US

    def _retrain_model(self, model: PipelineModel) -> None:
        training = model.training._replace(trained_us=self.progress.last_us)
        if np.ptp(self.history.rows, axis=0).any():  # the methods cannot be fitted to constant rows
            training = training._replace(times_us=self.history.times_us, rows=self.history.rows)
        self.set_training(training)

    def _convert_records(
        self, records: pl.DataFrame, model: PipelineModel, corrector: DriftCorrector | None
    ) -> tuple[Float64Array, Float64Array]:
        """Return the values of `records`, and the rows for the model, in which a missing value is the expected one."""
        readings = _extract_readings(records, self.history.metric_names)
        if corrector:
            return corrector.update_residuals(_get_times_us(records), readings)
        return readings, np.where(np.isnan(readings), model.training.levels, readings)

    def _score_records(self, records: pl.DataFrame, model: PipelineModel) -> tuple[Float64Array, BoolArray]:
        times_us, progress = _get_times_us(records), self.progress
        model.update_fit(self.samples)
        values, rows = self._convert_records(records, model, self.corrector)
        scores = model.score_rows(rows)
        # At a short interval, a timeout of several records would be a large part of the time between faults.
        is_immediate = not self._settings.published and (progress.interval or 0) < _MIN_DAILY_INTERVAL_SECONDS
        alarms = self.tracker.update_incidents(
            progress.record_count + np.arange(len(rows)),
            times_us,
            scores,
            1 if is_immediate else _RESOLVE_AFTER_RECORDS,
            partial(self._attribute_record, model, values, rows),
        )
        self.history.append_rows(times_us, rows)
        progress.record_count, progress.last_us = progress.record_count + len(rows), int(times_us[-1])
        if progress.first_scored_us == NEVER_US:
            progress.first_scored_us = int(times_us[0])
        return scores, alarms

    def _attribute_record(
        self, model: PipelineModel, values: Float64Array, rows: Float64Array, index: int
    ) -> Attribution:
        """Rank the metrics of the record at `index` by deviation. The papers' methods provide no attribution."""
        actual, names = values[index], self.history.metric_names
        expected = actual - rows[index, : len(names)] if self.corrector else model.training.levels
        columns = np.argsort(-model.compute_distances(rows[index]), kind="stable")
        metrics = tuple(
            MetricAttribution(
                names[column],
                float(actual[column]),
                float(expected[column]),
                rate=bool(self.corrector and self.corrector.is_counter[column]),
            )
            for column in columns[np.isfinite(actual[columns])][:_ATTRIBUTED_METRIC_COUNT]
        )
        return metrics, self._settings.shared.knowledge.about(metrics[0].name).subsystem if metrics else None


def _get_times_us(records: pl.DataFrame) -> Int64Array:
    return records["time"].to_numpy().view(np.int64)


def _extract_readings(records: pl.DataFrame, names: Sequence[str]) -> Float64Array:
    """Return the columns `names` of `records`, with NaN for a value that is missing or impossibly large."""
    readings, column_names = np.full((len(records), len(names)), np.nan), set(records.columns)
    for column, name in enumerate(names):
        if name in column_names:
            readings[:, column] = records[name].to_numpy()
    return np.where(np.abs(readings) < _MAX_VALID_MAGNITUDE, readings, np.nan)


def _compute_interval(times_us: Int64Array) -> float | None:
    """Return the median number of seconds between `times_us`, or None if there are fewer than two."""
    return float(np.median(np.diff(times_us))) / MICROSECONDS_PER_SECOND if len(times_us) > 1 else None


def _compute_warm_up_size(times_us: Int64Array) -> int:
    """Return the number of records in a day at the interval of the first `times_us`, clamped to the limits."""
    interval = _compute_interval(times_us[:_MIN_WARM_UP_RECORDS])
    size = round(SECONDS_PER_DAY / interval) if interval and interval >= _MIN_DAILY_INTERVAL_SECONDS else 0
    return min(max(size, _MIN_WARM_UP_RECORDS), _MAX_WARM_UP_RECORDS)
