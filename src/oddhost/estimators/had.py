"""Hybrid anomaly detection (Pannu 2012, Algorithm 2): an SVDD and an SVM, blended by their credibility."""

from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from oddhost.core.arrays import Float64Array, ObjectArray
from oddhost.estimators.distances import Gamma, compute_median_distance
from oddhost.estimators.streaming import GammaTracker, Rule, StreamBatch, StreamingDetector, fit_window_svdd
from oddhost.estimators.validation import check_fractions, check_positive_numbers, warn_if_not_converged
from oddhost.svm import Kernel, Machine, fit_one_against_one, fit_svm
from oddhost.svm.learning_rules import (
    DEFAULT_FULL_SHARE,
    DEFAULT_ZERO_TRUST,
    Credibility,
    compute_blend_weights,
    select_new_samples,
    select_retained_samples,
)

MAX_FAULT_NAMES = 32
MAX_EXAMPLES_PER_FAULT = 100

# How far outside the sphere the SVM may still call a row normal, in standard deviations of the SVDD's decisions.
_MAX_SVM_OVERRIDE = 2.0
_MIN_SVDD_SCALE = 1e-3  # That standard deviation is 0 if all rows are equal.


class HAD(StreamingDetector):
    """Hybrid anomaly detection: a streaming blend of a one-class SVDD and a two-class SVM.

    The detector starts as an SVDD on the latest rows. Labelled anomalies, misclassified rows and rows within the margin
    enter a bounded working set, to which the SVM is fitted. Each model is weighted by its credibility, which is its
    accuracy on labelled rows before it learned them. Features should be on a common scale.

    Parameters
    ----------
    nu : float, default=0.05
        Upper bound on the fraction of rows outside the SVDD's sphere, in (0, 1].
    gamma : float or {"median", "scale", "auto"}, default="median"
        Coefficient of the Gaussian kernel. "median" makes its width the median distance between rows, and "scale"
        and "auto" are as in scikit-learn. These three are re-estimated as the window changes.
    C : float, default=1.0
        The SVM's penalty for a row within the margin.
    rule : {"default", "published"}, default="default"
        "published" is the dissertation's rule. With it both credibilities start at 0, so there is no alarm until
        `partial_fit` has received labels.
    zero_trust : float, default=0.5
        Accuracy at or below which the SVM's credibility is 0. With the published rule, the SVDD's too.
    full_share : float, default=0.1
        Fraction of anomalies in the working set at which the SVM gets its full weight.
    depth : float, default=0.5
        When a class of the working set exceeds `max_size`, rows whose margin is above this fraction of the largest
        are removed, then the oldest.
    min_similarity : float, default=0.5
        Gaussian similarity to a fault's nearest example that `predict_fault` requires.
    window : int, default=1000
        Number of latest rows kept that are not labelled as anomalies.
    max_size : int, default=300
        Number of latest anomalies kept, and the maximum size of each class of the working set.
    refit_every : int, default=256
        `partial_fit` refits after this many rows, and at the end of each call.

    Attributes
    ----------
    svdd_ : oddhost.svm.Machine
        The fitted SVDD.
    svm_ : oddhost.svm.Machine or None
        The fitted SVM, or None until the working set has both classes.
    credibilities_ : ndarray of shape (2,)
        Credibility of the SVDD and of the SVM.
    weights_ : ndarray of shape (2,)
        Weight of the SVDD and of the SVM in the score.
    working_set_size_ : int
        Number of rows in the working set.
    anomaly_share_ : float
        Fraction of anomalies in the working set.
    gamma_ : float
        Current kernel coefficient.
    offset_ : float
        Threshold on `score_samples`, which is 0.
    n_samples_seen_ : int
        Number of rows processed.
    confusion_ : ndarray of shape (2, 2)
        `[[TN, FP], [FN, TP]]` over the labelled rows since the first call, each predicted before it was learned.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> import numpy as np
    >>> from oddhost.estimators import HAD
    >>> rng = np.random.default_rng(0)
    >>> detector = HAD().fit(rng.normal(size=(500, 2)))
    >>> detector = detector.partial_fit(rng.normal([8, 0], size=(20, 2)), faults=["disk"] * 20)
    >>> detector.predict_fault([[8, 0], [0, 0]]).tolist()
    ['disk', None]
    """

    def __init__(
        self,
        *,
        nu: float = 0.05,
        gamma: Gamma = "median",
        C: float = 1.0,
        rule: Rule = "default",
        zero_trust: float = DEFAULT_ZERO_TRUST,
        full_share: float = DEFAULT_FULL_SHARE,
        depth: float = 0.5,
        min_similarity: float = 0.5,
        window: int = 1000,
        max_size: int = 300,
        refit_every: int = 256,
    ) -> None:
        self.nu = nu
        self.gamma = gamma
        self.C = C
        self.rule = rule
        self.zero_trust = zero_trust
        self.full_share = full_share
        self.depth = depth
        self.min_similarity = min_similarity
        self.window = window
        self.max_size = max_size
        self.refit_every = refit_every

    def fit(
        self, X: ArrayLike, y: object = None, *, labels: ArrayLike | None = None, faults: ArrayLike | None = None
    ) -> Self:
        """Fit the detector from scratch, on a fixed random sample if `X` exceeds `window` or `max_size`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows, of which at least one must not be an anomaly.
        y : ignored
            Present for compatibility with scikit-learn.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.
        faults : array-like of shape (n_samples,), default=None
            Fault name of each row, or None. A row with a name is an anomaly and needs no label.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._process_with_faults(X, labels, faults, reset=True)

    def partial_fit(
        self, X: ArrayLike, y: object = None, *, labels: ArrayLike | None = None, faults: ArrayLike | None = None
    ) -> Self:
        """Predict new rows, then learn from them and their labels. The first call is equivalent to `fit`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            New rows, oldest first.
        y : ignored
            Present for compatibility with scikit-learn.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.
        faults : array-like of shape (n_samples,), default=None
            Fault name of each row, or None. A row with a name is an anomaly and needs no label.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._process_with_faults(X, labels, faults, reset=not self.__sklearn_is_fitted__())

    def predict_fault(self, X: ArrayLike) -> ObjectArray:
        """Predict each anomaly's fault name, from the latest 100 examples of each of the latest 32 names.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            The name, or None for a row that is predicted to be normal or resembles no example.
        """
        rows = self._validate_prediction_rows(X)
        names, alarms = np.full(len(rows), None), self._predict_alarms(rows)
        names[alarms] = self._fault_classifier.predict(rows[alarms], self.gamma_, self.min_similarity)
        return names

    def _process_with_faults(
        self, X: ArrayLike, labels: ArrayLike | None, faults: ArrayLike | None, reset: bool
    ) -> Self:
        batch = self._validate_batch(X, labels, reset)
        names = _validate_faults(faults, len(batch))
        if len(conflicts := np.flatnonzero((names != "") & (batch.labels > 0))):
            raise ValueError(f"row {conflicts[0]} is labelled normal but has the fault {names[conflicts[0]]!r}")
        batch.labels[names != ""] = -1
        self._process_batch(batch, reset)
        self._fault_classifier.add_examples(batch.rows, names, self.C)
        return self

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_fractions(
            nu=self.nu,
            full_share=self.full_share,
            depth=self.depth,
            zero_trust=self.zero_trust,
            min_similarity=self.min_similarity,
        )
        check_positive_numbers(C=self.C, nu=self.nu, full_share=self.full_share)

    def _fit_initial(self, batch: StreamBatch) -> None:
        self.offset_, self._fault_classifier, self._gamma_tracker = 0.0, FaultClassifier(), GammaTracker()
        self._svdd_credibility, self._svm_credibility = Credibility(), Credibility()
        if batch.labels.any() and not self._uses_published_rule:
            # A model without credibility has no weight, so estimate it on a held-out half of the labelled rows.
            is_held_out = np.zeros(len(batch), bool)
            for label in (-1, 1):
                is_held_out[np.flatnonzero(batch.labels == label)[1::2]] = True
            self._initialize_models(batch[~is_held_out])
            held_out = batch[is_held_out]
            self._update_credibilities(held_out, *self._compute_decisions(held_out.rows))
        self._initialize_models(batch)

    def _initialize_models(self, batch: StreamBatch) -> None:
        self._window = batch.sample_rows(self.window, self.max_size)
        self._working_set = batch.sample_rows(self.max_size, self.max_size)
        self._normal_count = int(np.count_nonzero(~batch.is_anomaly))
        self._refit_models(len(batch), working_set_changed=True)

    def _update_model(self, batch: StreamBatch) -> None:
        svdd_decisions, svm_decisions = self._compute_decisions(batch.rows)
        self._update_credibilities(batch, svdd_decisions, svm_decisions)
        is_misclassified = batch.is_misclassified | replace(batch, alarms=svdd_decisions < 0).is_misclassified
        if self.svm_ is not None:
            is_misclassified |= replace(batch, alarms=svm_decisions < 0).is_misclassified
        is_warm_up = self._normal_count + np.cumsum(~batch.is_anomaly) <= self.max_size
        is_informative = select_new_samples(batch.is_anomaly, is_misclassified, svm_decisions, self.anomaly_share_)
        is_added = is_warm_up | ((batch.labels != 0) & is_informative)
        self._normal_count += int(np.count_nonzero(~batch.is_anomaly))
        self._working_set += batch[is_added]
        self._window = (self._window + batch).keep_newest(self.window, self.max_size)
        self._refit_models(len(batch), working_set_changed=bool(is_added.any()))

    def _update_credibilities(
        self, batch: StreamBatch, svdd_decisions: Float64Array, svm_decisions: Float64Array
    ) -> None:
        """Record whether each existing model classified each labelled row of `batch` correctly."""
        is_labelled = batch.labels != 0
        predictions = [(self._svdd_credibility, svdd_decisions[is_labelled] < 0)]
        if self.svm_ is not None:
            predictions.append((self._svm_credibility, svm_decisions[is_labelled] < 0))
        for credibility, alarms in predictions:
            for is_anomaly, is_alarm in zip(batch.is_anomaly[is_labelled].tolist(), alarms.tolist(), strict=True):
                credibility.record_prediction(is_anomaly, is_alarm == is_anomaly)

    def _refit_models(self, new_row_count: int, working_set_changed: bool) -> None:
        if working_set_changed or not self._uses_published_rule:
            training = self._working_set[~self._working_set.is_anomaly] if self._uses_published_rule else self._window
            self.gamma_ = self._gamma_tracker.update(self.gamma, self._window, new_row_count)
            self.svdd_ = fit_window_svdd(training, self.gamma_, self.nu)
            self._svdd_scale = max(float(self.svdd_.fitted[~training.is_anomaly].std()), _MIN_SVDD_SCALE)
            warn_if_not_converged(self.svdd_)
        if working_set_changed:
            self.svm_ = self._fit_svm()
            self._prune_working_set()
        self._update_weights()

    def _fit_svm(self) -> Machine | None:
        is_anomaly = self._working_set.is_anomaly
        anomaly_fraction = float(is_anomaly.mean())
        if anomaly_fraction == 0 or (self._uses_published_rule and anomaly_fraction < self.full_share):
            return None
        class_fractions = np.where(is_anomaly, anomaly_fraction, 1 - anomaly_fraction)
        costs = self.C if self._uses_published_rule else self.C / (2 * class_fractions)
        machine = fit_svm(self._working_set.rows, np.where(is_anomaly, -1, 1), Kernel("rbf", self.gamma_), costs)
        warn_if_not_converged(machine)
        return machine

    def _prune_working_set(self) -> None:
        """Apply equation 59 to each class, with the SVDD's margins for normal rows and the SVM's for anomalies."""
        is_anomaly = self._working_set.is_anomaly
        svdd_decisions, svm_decisions = self._compute_decisions(self._working_set.rows)
        margins = np.where(is_anomaly, -(svdd_decisions if self.svm_ is None else svm_decisions), svdd_decisions)
        is_support = np.zeros(len(margins), bool) if self.svm_ is None else self.svm_.coefficients != 0
        is_retained = np.empty(len(margins), bool)
        for mask in (is_anomaly, ~is_anomaly):
            is_retained[mask] = select_retained_samples(margins[mask], is_support[mask], self.max_size, self.depth)
        # Equal rows have equal margins and would all be removed, so keep the newest normal row in that case.
        is_retained[np.flatnonzero(~is_anomaly)[-1]] |= not is_retained[~is_anomaly].any()
        self._working_set = self._working_set[is_retained]

    def _update_weights(self) -> None:
        self.working_set_size_ = len(self._working_set)
        self.anomaly_share_ = float(self._working_set.is_anomaly.mean())
        is_published = self._uses_published_rule
        # Labels are given mostly on the SVDD's errors, which understates its accuracy. If that took away its weight,
        # an SVM no better than chance would decide alone.
        svdd_zero_trust = self.zero_trust if is_published else 0.0
        svdd_score = self._svdd_credibility.compute_score(balanced=not is_published, zero_trust=svdd_zero_trust)
        svm_score = self._svm_credibility.compute_score(balanced=not is_published, zero_trust=self.zero_trust)
        self.credibilities_ = np.array([svdd_score, svm_score])
        self.weights_ = np.array(
            compute_blend_weights(
                svdd_score, 0.0 if self.svm_ is None else svm_score, self.anomaly_share_, self.full_share
            )
        )

    def _compute_decisions(self, rows: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the SVDD's decisions and the SVM's, which are 0 while there is no SVM."""
        return self.svdd_.decision(rows), np.zeros(len(rows)) if self.svm_ is None else self.svm_.decision(rows)

    def _compute_scores(self, rows: Float64Array) -> Float64Array:
        svdd_decisions, svm_decisions = self._compute_decisions(rows)
        if self._uses_published_rule:
            svdd_votes, svm_votes = np.sign(svdd_decisions), np.sign(svm_decisions)
        else:
            # Far from its training rows an SVM's decision is its offset, which could hide every new kind of fault.
            standardized = svdd_decisions / self._svdd_scale
            svdd_votes = np.tanh(standardized)
            svm_votes = np.tanh(np.minimum(svm_decisions, standardized + _MAX_SVM_OVERRIDE))
        return np.asarray(self.weights_[0] * svdd_votes + self.weights_[1] * svm_votes)


class FaultClassifier:
    """A multi-class SVM on the latest examples of the latest fault names, which rejects rows unlike all of them."""

    def __init__(self) -> None:
        self.examples_by_name: dict[str, Float64Array] = {}  # least recently used first
        self._median_distance_by_name: dict[str, float] = {}

    def add_examples(self, rows: Float64Array, names: ObjectArray, cost: float) -> None:
        """Store the rows whose name is not empty, and refit with balanced classes and C of at least `cost`."""
        newest_names = [name for name in dict.fromkeys(names[::-1]) if name][:MAX_FAULT_NAMES]
        if not newest_names:
            return
        for name in reversed(newest_names):
            examples = np.concatenate([self.examples_by_name.pop(name, rows[:0]), rows[names == name]])
            examples = self.examples_by_name[name] = examples[-MAX_EXAMPLES_PER_FAULT:].copy()
            is_constant = not np.ptp(examples, axis=0).any()
            self._median_distance_by_name[name] = 0.0 if is_constant else compute_median_distance(examples)
        for name in list(self.examples_by_name)[:-MAX_FAULT_NAMES]:
            del self.examples_by_name[name], self._median_distance_by_name[name]
        training_rows = np.concatenate(list(self.examples_by_name.values()))
        counts = [len(examples) for examples in self.examples_by_name.values()]
        costs = np.repeat(cost * max(counts) / np.array(counts), counts)
        kernel = Kernel.from_width("rbf", compute_median_distance(training_rows))
        self._model = fit_one_against_one(training_rows, np.repeat(list(self.examples_by_name), counts), kernel, costs)

    def predict(self, rows: Float64Array, gamma: float, min_similarity: float) -> ObjectArray:
        """Return each row's predicted name, or None if its similarity to that name's nearest example is too low.

        The similarity is a Gaussian kernel with `gamma`, widened to the examples' median distance if that is larger.
        """
        names = np.full(len(rows), None)
        if not self.examples_by_name or not len(rows):
            return names
        predictions = self._model.predict(rows)
        for name, examples in self.examples_by_name.items():
            indices = np.flatnonzero(predictions == name)
            distances, _ = KDTree(examples).query(rows[indices])
            variance = max(0.5 / gamma, self._median_distance_by_name[name] ** 2)
            names[indices[np.exp(-0.5 * distances**2 / variance) >= min_similarity]] = name
        return names


def _validate_faults(faults: ArrayLike | None, row_count: int) -> ObjectArray:
    """Return a string for each row, which is empty where `faults` has None, NaN or an empty string."""
    values = np.full(row_count, None) if faults is None else np.asarray(faults, object)
    requirement = f"faults must contain a name or None for each of {row_count} rows"
    if values.shape != (row_count,):
        raise ValueError(f"{requirement}, got shape {values.shape}")
    for value in values:
        if not (isinstance(value, str) or value is None or value != value):
            raise ValueError(f"{requirement}, got {value!r}")
    return np.array([value if isinstance(value, str) else "" for value in values], object)
