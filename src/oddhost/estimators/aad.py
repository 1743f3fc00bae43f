"""Adaptive anomaly detection (Pannu 2012, Algorithm 1): an SVDD whose gamma and nu adapt to labels."""

from itertools import product
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from oddhost.core.arrays import BoolArray, Float64Array
from oddhost.estimators.distances import Gamma
from oddhost.estimators.streaming import GammaTracker, Rule, StreamBatch, StreamingDetector, fit_window_svdd
from oddhost.estimators.validation import (
    check_fractions,
    check_positive_integers,
    check_positive_numbers,
    warn_if_not_converged,
)

_SEARCH_FACTORS = (1.0, 0.5, 2.0)  # The current value is first, so it wins ties.
_MAX_GAMMA_FACTOR = 64.0
_MAX_NU = 0.9
_PUBLISHED_EXTRA_COST = 0.001


class AAD(StreamingDetector):
    """Adaptive anomaly detection: a streaming Gaussian SVDD that tunes its gamma and nu from labels.

    The SVDD is fitted to the latest rows, with labelled anomalies outside it. After `patience` misclassifications, a
    search tries half and double the current gamma and nu, and keeps the pair with the highest sensitivity plus
    specificity on held-out labelled rows. Features should be on a common scale.

    Parameters
    ----------
    nu : float, default=0.05
        Initial upper bound on the fraction of rows outside the sphere, in (0, 1]. The published rule ignores it.
    gamma : float or {"median", "scale", "auto"}, default="median"
        Initial kernel coefficient, which adapts by a factor of at most 64. "median" makes the kernel's width the
        median distance between rows. "scale" and "auto" are as in scikit-learn.
    rule : {"default", "published"}, default="default"
        "published" is the dissertation's rule: the first rows remain the training set, and each misclassification
        widens the kernel and raises the cost.
    patience : int, default=10
        Number of misclassifications between searches.
    audit_rate : float, default=0.05
        Fraction of the rows without an alarm that `wants_audit` selects.
    gamma_step : float, default=0.001
        With the published rule, the fraction by which each misclassification lowers gamma.
    cost_step : float, default=1e-5
        With the published rule, the amount by which each misclassification raises the cost 1 / (nu n).
    window : int, default=1000
        Number of latest rows kept that are not labelled as anomalies.
    max_size : int, default=300
        Number of latest anomalies kept.
    refit_every : int, default=256
        `partial_fit` refits after this many rows, and at the end of each call.
    random_state : int, RandomState instance or None, default=None
        Controls which rows `wants_audit` selects.

    Attributes
    ----------
    gamma_ : float
        Current kernel coefficient.
    nu_ : float
        Current nu.
    n_searches_ : int
        Number of searches so far.
    machine_ : oddhost.svm.Machine
        The fitted SVDD.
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
    >>> from oddhost.estimators import AAD
    >>> first, second = np.random.default_rng(0).normal(size=(2, 500, 2))
    >>> detector = AAD(nu=0.4).fit(first).partial_fit(second, labels=np.ones(500))
    >>> detector.nu_ < 0.4
    True
    """

    def __init__(
        self,
        *,
        nu: float = 0.05,
        gamma: Gamma = "median",
        rule: Rule = "default",
        patience: int = 10,
        audit_rate: float = 0.05,
        gamma_step: float = 0.001,
        cost_step: float = 1e-5,
        window: int = 1000,
        max_size: int = 300,
        refit_every: int = 256,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.nu = nu
        self.gamma = gamma
        self.rule = rule
        self.patience = patience
        self.audit_rate = audit_rate
        self.gamma_step = gamma_step
        self.cost_step = cost_step
        self.window = window
        self.max_size = max_size
        self.refit_every = refit_every
        self.random_state = random_state

    def wants_audit(self, X: ArrayLike) -> BoolArray:
        """Select rows without an alarm that should be labelled too, since labels on alarms reveal no misses.

        The selection is a hash of the row, so it is the same in every call.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            True for about `audit_rate` of the rows that are predicted to be normal.
        """
        rows = self._validate_prediction_rows(X)
        uniform_hashes = np.array([crc32(row.tobytes(), self._audit_seed) for row in rows]) / 2**32
        return np.asarray((uniform_hashes < self.audit_rate) & ~self._predict_alarms(rows))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive_integers(patience=self.patience)
        check_fractions(nu=self.nu, audit_rate=self.audit_rate, gamma_step=self.gamma_step, cost_step=self.cost_step)
        check_positive_numbers(nu=self.nu)

    def _fit_initial(self, batch: StreamBatch) -> None:
        self.offset_, self.n_searches_ = 0.0, 0
        self._audit_seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self._gamma_tracker, self._gamma_factor, self._error_count = GammaTracker(), 1.0, 0
        training_rows = batch[~batch.is_anomaly] if self._uses_published_rule else batch
        self._window = training_rows.sample_rows(self.window, self.max_size)
        self._labelled_rows = batch[:0]
        # Indexed by alarm: the rows not labelled as anomalies, and those of them that are labelled as normal.
        self._non_anomaly_counts, self._labelled_normal_counts = np.zeros(2), np.zeros(2)
        self.nu_ = 1 / (1 + _PUBLISHED_EXTRA_COST * len(self._window)) if self._uses_published_rule else self.nu
        self._gamma_tracker.update(self.gamma, self._window, len(batch))
        self._refit_svdd()

    def _update_model(self, batch: StreamBatch) -> None:
        error_count = int(batch.is_misclassified.sum())
        if self._uses_published_rule:
            self._apply_published_step(error_count)
            return
        self._window = (self._window + batch).keep_newest(self.window, self.max_size)
        self._labelled_rows = (self._labelled_rows + batch[batch.labels != 0]).keep_newest(self.window, self.max_size)
        self._non_anomaly_counts += np.bincount(batch.alarms[~batch.is_anomaly], minlength=2)
        self._labelled_normal_counts += np.bincount(batch.alarms[batch.labels > 0], minlength=2)
        self._gamma_tracker.update(self.gamma, self._window, len(batch))
        self._error_count += error_count
        if self._error_count >= self.patience:
            self._search_parameters()
        self._refit_svdd()

    def _apply_published_step(self, error_count: int) -> None:
        """Raise the dissertation's A, which is the cost 1 / (nu n), and its q, which is -gamma.

        The step in q is relative, because an absolute one would soon make it positive.
        """
        if error_count:
            row_count = len(self._window)
            self.nu_ = 1 / (row_count * min(1 / (self.nu_ * row_count) + error_count * self.cost_step, 1))
            self._gamma_factor = max(self._gamma_factor * (1 - self.gamma_step) ** error_count, 1 / _MAX_GAMMA_FACTOR)
            self._refit_svdd()

    def _search_parameters(self) -> None:
        """Move to the best neighbouring gamma and nu, validated on every second labelled row of each class."""
        normal, anomalies = (self._labelled_rows[self._labelled_rows.labels == label][::-2] for label in (1, -1))
        validation = normal + anomalies
        training = self._window.exclude_rows(validation)
        if training.is_anomaly.all():
            return
        factors = np.clip(np.multiply(_SEARCH_FACTORS, self._gamma_factor), 1 / _MAX_GAMMA_FACTOR, _MAX_GAMMA_FACTOR)
        min_nu = min(1 / np.count_nonzero(~training.is_anomaly), self.nu_)
        nu_values = np.clip(np.multiply(_SEARCH_FACTORS, self.nu_), min_nu, max(_MAX_NU, self.nu_))
        candidates = dict.fromkeys(product(factors.tolist(), nu_values.tolist()))
        self._gamma_factor, self.nu_ = max(
            candidates, key=lambda candidate: self._evaluate_candidate(training, validation, *candidate)
        )
        self._error_count = 0
        self.n_searches_ += 1

    def _evaluate_candidate(
        self, training: StreamBatch, validation: StreamBatch, gamma_factor: float, nu: float
    ) -> float:
        """Return the sensitivity plus the specificity on `validation` of an SVDD fitted to `training`.

        Alarms are labelled more often than other rows, so normal rows are weighted by their inverse labelling rate.
        """
        machine = fit_window_svdd(training, self._gamma_tracker.gamma * gamma_factor, nu)
        is_correct = (machine.decision(validation.rows) < 0) == validation.is_anomaly
        inverse_rates = self._non_anomaly_counts / np.maximum(self._labelled_normal_counts, 1)
        weights = np.where(validation.is_anomaly, 1.0, inverse_rates[validation.alarms.astype(int)])
        class_masks = (validation.is_anomaly, ~validation.is_anomaly)
        return sum(float(np.average(is_correct[mask], weights=weights[mask])) for mask in class_masks if mask.any())

    def _refit_svdd(self) -> None:
        self.gamma_ = self._gamma_tracker.gamma * self._gamma_factor
        self.machine_ = fit_window_svdd(self._window, self.gamma_, self.nu_)
        warn_if_not_converged(self.machine_)

    def _compute_scores(self, rows: Float64Array) -> Float64Array:
        return self.machine_.decision(rows)
