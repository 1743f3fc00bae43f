"""One host's pipeline, as a function of its training set and its verdicts.

The estimators are deterministic, so a saved state holds only those inputs, and a withdrawn verdict has no effect.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from oddhost.core.arrays import Float64Array, Int8Array, Int64Array
from oddhost.core.incident import Verdict
from oddhost.core.time import to_us
from oddhost.knowledge import MetricMetadata
from oddhost.pipelines.drift import RESIDUALS_PER_METRIC, ResidualScaler
from oddhost.pipelines.methods import PipelineMethod

ALARM_SCORE = 2.0  # the score on the model's decision boundary
MAX_ROWS_PER_VERDICT = 30

_MAX_LABELLED_ROWS = 1_500


class TrainingSet(NamedTuple):
    """The unlabelled records that a pipeline is fitted to.

    Attributes
    ----------
    times_us : ndarray of shape (n_records,)
    rows : ndarray of shape (n_records, n_columns)
        The residuals of `DriftCorrector`, or raw values in the published reading.
    levels : ndarray of shape (n_metrics,)
        The median value of each metric in the warm-up.
    trained_us : int
        The time of the host's last record when the set was chosen.
    """

    times_us: Int64Array
    rows: Float64Array
    levels: Float64Array
    trained_us: int


class LabelledSample(NamedTuple):
    """A verdict, up to `MAX_ROWS_PER_VERDICT` rows of its range, and the time of the host's last record by then."""

    verdict: Verdict
    rows: Float64Array
    given_us: int

    def get_labels(self) -> Int8Array:
        """Return the estimators' label for each row."""
        return np.full(len(self.rows), -1 if self.verdict.anomalous else 1, np.int8)


class PipelineModel:
    """The stages of `method`, which are fitted to `training` and to the verdicts when they are first needed.

    `metadata` describes the metrics. It is None in the published reading, which does not scale them.
    """

    _scaler: ResidualScaler | None
    _transformer: Any
    _model: Any
    _training_rows: Float64Array
    _decision_scale: float

    def __init__(
        self, method: PipelineMethod, training: TrainingSet, metadata: Sequence[MetricMetadata] | None
    ) -> None:
        self.training, self._method, self._metadata = training, method, metadata
        self._fitted_samples: list[LabelledSample] | None = None

    def update_fit(self, samples: Sequence[LabelledSample]) -> None:
        """Bring the stages up to date with `samples`, which are all of the host's verdicts in the order given."""
        fitted = self._fitted_samples
        is_extension = fitted is not None and len(fitted) <= len(samples) and all(map(is_, fitted, samples))
        fitted_count = len(fitted or ()) if is_extension else -1
        if fitted_count == len(samples):
            return
        if fitted_count < (initial_count := self._count_initial_samples(samples)):
            self._fit_transformer(samples[:initial_count])
            self._fit_model(samples[:initial_count])
            fitted_count = initial_count
        if self._method.is_incremental:
            for sample in samples[fitted_count:]:
                self._model.partial_fit(self._transform_rows(sample.rows), labels=sample.get_labels())
        elif fitted_count < len(samples):
            self._fit_model(samples)
        self._fitted_samples = list(samples)

    def score_rows(self, rows: Float64Array) -> Float64Array:
        """Return scores on the engine's scale: about 1 for a typical row, above `ALARM_SCORE` for an anomaly."""
        decisions = self._model.decision_function(self._transform_rows(rows))
        return np.asarray(ALARM_SCORE * np.exp2(np.arcsinh(-decisions / self._decision_scale)))

    def compute_distances(self, row: Float64Array) -> Float64Array:
        """Return the distance of each metric of `row` from its expected value, in the metric's scale."""
        if self._scaler:
            deviations = self._scaler.compute_deviations(row).reshape(RESIDUALS_PER_METRIC, -1)
            return np.asarray(np.abs(deviations).max(axis=0))
        return np.asarray(np.abs(row - self.training.levels) / self.training.rows.std(axis=0))

    def _count_initial_samples(self, samples: Sequence[LabelledSample]) -> int:
        """Return how many of the first `samples` the transformer is fitted to.

        It is fitted at training, and at each confirmed fault. That resets an incremental model, so for those it is
        fitted only when the fault count is a power of two.
        """
        initial_count = fault_count = 0
        for count, sample in enumerate(samples, 1):
            fault_count += sample.verdict.anomalous
            is_refitted = sample.verdict.anomalous and (fault_count.bit_count() == 1 or not self._method.is_incremental)
            if is_refitted or sample.given_us < self.training.trained_us:
                initial_count = count
        return initial_count

    def _select_training_rows(self, samples: Sequence[LabelledSample]) -> Float64Array:
        """Return the training rows outside the confirmed faults, unless those cover most of them."""
        times_us, rows = self.training.times_us, self.training.rows
        is_selected = np.ones(len(rows), bool)
        for verdict in (sample.verdict for sample in samples if sample.verdict.anomalous):
            is_selected &= (times_us < to_us(verdict.start)) | (times_us > to_us(verdict.end))
        return rows[is_selected] if is_selected.mean() > 0.5 and np.ptp(rows[is_selected], axis=0).any() else rows

    def _fit_transformer(self, samples: Sequence[LabelledSample]) -> None:
        rows, self._scaler = self.training.rows, None
        if self._metadata is not None:
            rows = self._select_training_rows(samples)
            self._scaler = ResidualScaler(rows, self.training.levels, self._metadata)
        all_rows, labels = _append_samples(rows, samples)
        self._transformer = self._method.fit_transformer(self._scale_rows(all_rows), labels)
        self._training_rows = rows

    def _fit_model(self, samples: Sequence[LabelledSample]) -> None:
        rows, labels = _append_samples(self._training_rows, samples)
        features = self._transform_rows(rows)
        self._model = self._method.fit_model(features, labels)
        self._decision_scale = float(np.median(np.abs(self._model.decision_function(features[labels == 0])))) or 1.0

    def _scale_rows(self, rows: Float64Array) -> Float64Array:
        return self._scaler.compute_deviations(rows) if self._scaler else rows

    def _transform_rows(self, rows: Float64Array) -> Float64Array:
        return np.asarray(self._transformer.transform(self._scale_rows(rows)))


def _append_samples(rows: Float64Array, samples: Sequence[LabelledSample]) -> tuple[Float64Array, Int8Array]:
    """Return the unlabelled `rows` followed by the latest labelled rows of `samples`, and the label of each."""
    labelled_rows = np.concatenate([rows[:0], *(sample.rows for sample in samples)])[-_MAX_LABELLED_ROWS:]
    labels = np.concatenate([np.zeros(0, np.int8), *(sample.get_labels() for sample in samples)])[-_MAX_LABELLED_ROWS:]
    return np.concatenate([rows, labelled_rows]), np.pad(labels, (len(rows), 0))
