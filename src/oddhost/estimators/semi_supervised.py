"""The semi-supervised SVDD of Görnitz et al., with its active-learning query."""

from dataclasses import replace
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from oddhost.core.arrays import Float64Array, IndexArray, Int8Array
from oddhost.estimators.distances import Gamma, find_nearest_neighbors, resolve_gamma
from oddhost.estimators.sampling import sample_indices
from oddhost.estimators.validation import (
    check_choice,
    check_fractions,
    check_positive_integers,
    check_positive_numbers,
    check_row_count,
    validate_labels,
    warn_if_not_converged,
)
from oddhost.svm import Kernel, Machine
from oddhost.svm.dual import MAX_ITERATIONS, Dual, DualProblem
from oddhost.svm.formulations import ScaledProblem
from oddhost.svm.learning_rules import compute_query_costs
from oddhost.svm.space import InputSpace

_MAX_QUERY_CANDIDATES = 2500
_INITIAL_MARGIN = 1 / 16
_MAX_MARGIN_TRIALS = 100


class SemiSupervisedSVDD(OutlierMixin, BaseEstimator):
    """An SVDD that also learns from a few labels, and selects the rows to label next.

    The sphere encloses the unlabelled rows, with labelled normal rows a margin inside it and labelled anomalies the
    same margin outside. Without labels it is the plain SVDD. Features should be on a common scale.

    Parameters
    ----------
    nu : float, default=0.05
        An unlabelled row outside the sphere costs 1 / (nu n), where n counts the rows not labelled as anomalies.
    kernel : {"rbf", "laplacian"}, default="rbf"
        Kernel function. "laplacian" is exp(-gamma d) with the Euclidean distance d.
    gamma : float or {"median", "scale", "auto"}, default="median"
        Kernel coefficient. "median" makes the kernel's width the median distance between rows. "scale" and "auto"
        are as in scikit-learn.
    label_cost : float, default=1.0
        Cost of a labelled row within the margin.
    margin_weight : float or "auto", default="auto"
        Reward for a wide margin. The labels set an upper limit, above which the margin would be unbounded. "auto" is
        half of that limit.
    tol : float, default=1e-3
        Optimality gap at which the solver stops.
    max_iter : int, default=10_000_000
        Maximum number of solver iterations over the whole search for the margin.

    Attributes
    ----------
    margin_ : float
        The fitted margin, in units of the decision function.
    support_ : ndarray of shape (n_SV,)
        Indices of the support vectors in the training rows.
    dual_coef_ : ndarray of shape (1, n_SV)
        Their coefficients, which sum to 1.
    offset_ : float
        Threshold on `score_samples`.
    gamma_ : float
        The kernel coefficient in use.
    n_iter_ : int
        Total number of solver iterations.
    machine_ : oddhost.svm.Machine
        The solver's result.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from oddhost.estimators import SemiSupervisedSVDD
    >>> X, labels = [[0], [0.1], [0.2], [5], [5.1]], [0, 1, 0, -1, 0]
    >>> detector = SemiSupervisedSVDD(nu=0.5).fit(X, labels=labels)
    >>> detector.query(X, labels=labels, strategy="anomalies").tolist()
    [4]
    """

    def __init__(
        self,
        *,
        nu: float = 0.05,
        kernel: Literal["rbf", "laplacian"] = "rbf",
        gamma: Gamma = "median",
        label_cost: float = 1.0,
        margin_weight: float | Literal["auto"] = "auto",
        tol: float = 1e-3,
        max_iter: int = MAX_ITERATIONS,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.gamma = gamma
        self.label_cost = label_cost
        self.margin_weight = margin_weight
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: ArrayLike, y: object = None, *, labels: ArrayLike | None = None) -> Self:
        """Fit the sphere and its margin.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : ignored
            Present for compatibility with scikit-learn.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        rows = validate_data(self, X, dtype=np.float64, order="C")
        check_row_count(len(rows))
        signs = validate_labels(labels, len(rows)).astype(float)
        costs = _compute_row_costs(signs, self.nu, self.label_cost)
        self.gamma_ = resolve_gamma(self.gamma, rows, self.kernel)
        search = _MarginSearch(rows, signs, costs, Kernel(self.kernel, self.gamma_), self.tol, self.max_iter)
        self.machine_, self.margin_ = search.fit(self._resolve_margin_weight(_compute_max_labelled_mass(signs, costs)))
        warn_if_not_converged(self.machine_)
        self.support_ = np.flatnonzero(self.machine_.coefficients)
        self.dual_coef_ = self.machine_.coefficients[None, self.support_]
        self.offset_ = -self.machine_.offset
        self.n_iter_ = max(self.machine_.iterations, 1)
        return self

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Compute the squared radius minus each row's squared distance from the centre.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            Positive inside the sphere and negative outside.
        """
        check_is_fitted(self)
        return self.machine_.decision(validate_data(self, X, dtype=np.float64, reset=False))

    def score_samples(self, X: ArrayLike) -> Float64Array:
        """Compute each row's normality score.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            `decision_function(X) + offset_`. Lower is more anomalous.
        """
        return self.decision_function(X) + self.offset_

    def predict(self, X: ArrayLike) -> IndexArray:
        """Predict whether each row lies outside the sphere.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            -1 for an anomaly and +1 for a normal row.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def query(
        self,
        X: ArrayLike,
        *,
        labels: ArrayLike | None = None,
        count: int = 1,
        strategy: Literal["boundary", "anomalies"] = "boundary",
        closeness_weight: float = 0.5,
        n_neighbors: int = 10,
    ) -> IndexArray:
        """Select the unlabelled rows to label next.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to select from.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.
        count : int, default=1
            Maximum number of rows to select.
        strategy : {"boundary", "anomalies"}, default="boundary"
            "boundary" is the paper's rule: rows near the sphere's surface and with few labelled normal neighbours.
            "anomalies" selects the most anomalous rows.
        closeness_weight : float, default=0.5
            For "boundary", the weight from 0 to 1 of closeness to the surface. The neighbours' labels get the rest.
        n_neighbors : int, default=10
            For "boundary", the number of neighbours whose labels count.

        Returns
        -------
        ndarray of shape (n_selected,)
            Indices into `X`, best first.
        """
        check_positive_integers(count=count, n_neighbors=n_neighbors)
        check_fractions(closeness_weight=closeness_weight)
        check_choice("strategy", strategy, ("boundary", "anomalies"))
        decisions = self.decision_function(X)
        signs = validate_labels(labels, len(decisions))
        candidates = np.flatnonzero(signs == 0)
        costs = decisions[candidates]
        if strategy == "boundary" and len(candidates) > 1:
            rows = np.asarray(X, np.float64)
            candidates = _select_candidates(rows, signs, np.abs(decisions), max(count, _MAX_QUERY_CANDIDATES))
            neighbors = _find_other_neighbors(rows, candidates, min(n_neighbors, len(rows) - 1))
            costs = compute_query_costs(decisions[candidates], signs[neighbors], closeness_weight)
        return candidates[costs.argsort(kind="stable")[:count]]

    def _check_parameters(self) -> None:
        check_positive_numbers(nu=self.nu, label_cost=self.label_cost, tol=self.tol)
        check_fractions(nu=self.nu)
        check_positive_integers(max_iter=self.max_iter)
        if self.margin_weight not in ("auto", 0):
            check_positive_numbers(margin_weight=self.margin_weight)
        check_choice("kernel", self.kernel, ("rbf", "laplacian"))

    def _resolve_margin_weight(self, max_weight: float) -> float:
        if self.margin_weight == "auto" or not max_weight:
            return max_weight / 2
        if self.margin_weight > max_weight * (1 + 1e-12):
            raise ValueError(
                f"margin_weight is {self.margin_weight}, but these labels allow at most {max_weight:.6g}; "
                "lower it, or raise label_cost"
            )
        return self.margin_weight


def _select_candidates(
    rows: Float64Array, labels: Int8Array, surface_distances: Float64Array, max_count: int
) -> IndexArray:
    """Return the `max_count` unlabelled rows nearest to the surface, and as many nearest to a labelled anomaly.

    Finding the neighbours of all rows would take quadratic time.
    """
    unlabelled, anomalies = np.flatnonzero(labels == 0), rows[labels < 0]
    if len(unlabelled) <= 2 * max_count:
        return unlabelled
    order = surface_distances[unlabelled].argsort(kind="stable")
    selections = [order[:max_count], order[-1:]]  # The farthest row sets the scale of closeness.
    if len(anomalies):
        anomalies = anomalies[sample_indices(len(anomalies), _MAX_QUERY_CANDIDATES)]
        distances = find_nearest_neighbors(anomalies, rows[unlabelled])[0][:, 0]
        selections.append(distances.argsort(kind="stable")[:max_count])
    return np.asarray(unlabelled[np.unique(np.concatenate(selections))])


def _find_other_neighbors(rows: Float64Array, indices: IndexArray, neighbor_count: int) -> IndexArray:
    """Return the nearest other rows of each of `rows[indices]`.

    Among duplicates, a row need not be its own nearest neighbour, nor be found at all.
    """
    neighbors = find_nearest_neighbors(rows, rows[indices], neighbor_count + 1)[1]
    self_last_order = (neighbors == indices[:, None]).argsort(axis=1, kind="stable")
    return np.take_along_axis(neighbors, self_last_order[:, :neighbor_count], axis=1)


def _compute_row_costs(labels: Float64Array, nu: float, label_cost: float) -> Float64Array:
    """Return the upper bound on the magnitude of each row's coefficient."""
    non_anomaly_count = np.count_nonzero(labels >= 0)
    if not non_anomaly_count:
        raise ValueError("an SVDD needs a row that is not labelled as an anomaly")
    costs = np.where(labels == 0, 1 / (nu * non_anomaly_count), label_cost)
    if (total_cost := costs[labels >= 0].sum()) < 1 - 1e-9:
        raise ValueError(
            f"the costs of the normal and unlabelled rows must total at least 1, got {total_cost:.6g}; "
            "raise label_cost or lower nu"
        )
    return costs


def _compute_max_labelled_mass(labels: Float64Array, costs: Float64Array) -> float:
    """Return the maximum of y'b over coefficients b that sum to 1. With a larger weight the margin is unbounded."""
    anomaly_mass = min(costs[labels < 0].sum(), max(costs[labels >= 0].sum() - 1, 0))
    return float(anomaly_mass + min(costs[labels > 0].sum(), 1 + anomaly_mass))


class _MarginTrial(NamedTuple):
    margin: float
    labelled_mass: float
    coefficients: Float64Array


class _MarginSearch:
    """Finds the optimal margin by bisection, warm-starting one dual problem. The kernel must depend only on distance.

    For a fixed margin g, the dual is an SVDD's with the linear term -g y'b, for labels y and coefficients b. The
    labelled mass y'b increases with g, and the optimal margin is the smallest at which it reaches the margin's weight.
    """

    def __init__(
        self,
        rows: Float64Array,
        labels: Float64Array,
        costs: Float64Array,
        kernel: Kernel,
        tolerance: float,
        max_iterations: int,
    ) -> None:
        self._space = InputSpace.from_rows(rows, kernel)
        self._dual = Dual(kernel.spec, self._space.transform(rows))
        self._labels, self._tolerance, self._max_iterations = labels, tolerance, max_iterations
        self._iteration_count = 0
        # As in `fit_svdd`, an unlabelled row's bound is scaled to 1, which gives the tolerance scikit-learn's meaning.
        scale = 1 / float(costs.min())
        upper = np.where(labels < 0, 0.0, scale * costs)
        problem = DualProblem(np.zeros(len(rows)), upper - scale * costs, upper, scale)
        self._scaled = ScaledProblem(problem, scale, min(1.0, scale), is_svdd=True)

    def fit(self, margin_weight: float) -> tuple[Machine, float]:
        """Return the machine and its margin. `margin_weight` must not exceed the maximum labelled mass."""
        trial = self._solve(0.0)
        if trial.labelled_mass < margin_weight:
            trial = self._bisect(trial, margin_weight)
        machine = self._scaled.build_machine(self._space, self._dual, self._result, self._tolerance, slice(None))
        fitted = machine.fitted + trial.margin * self._labels
        return replace(machine, fitted=fitted, iterations=self._iteration_count), trial.margin

    def _bisect(self, low: _MarginTrial, margin_weight: float) -> _MarginTrial:
        target_mass = margin_weight * (1 - 1e-9)  # Rounding may leave the maximum mass just below the weight.
        resolution = self._tolerance * self._scaled.gap_scale / self._scaled.coefficient_scale
        high: _MarginTrial | None = None
        for _ in range(_MAX_MARGIN_TRIALS):
            trial = self._solve((low.margin + high.margin) / 2 if high else max(4 * low.margin, _INITIAL_MARGIN))
            if self._iteration_count >= self._max_iterations:
                return trial
            if trial.labelled_mass < target_mass:
                low = trial
            else:
                high = trial
            if high and high.margin - low.margin <= resolution:
                break
        return self._interpolate(low, high, margin_weight) if high else low

    def _interpolate(self, low: _MarginTrial, high: _MarginTrial, margin_weight: float) -> _MarginTrial:
        """Solve from a mixture of both solutions, since duplicate rows make the mass discontinuous in the margin."""
        fraction = min(1.0, (margin_weight - low.labelled_mass) / (high.labelled_mass - low.labelled_mass))
        start = low.coefficients + fraction * (high.coefficients - low.coefficients)
        return self._solve(low.margin + fraction * (high.margin - low.margin), start)

    def _solve(self, margin: float, start: Float64Array | None = None) -> _MarginTrial:
        scaled, dual = self._scaled, self._dual
        dual.set_problem(scaled.problem._replace(linear=-scaled.coefficient_scale * margin / 2 * self._labels), start)
        remaining_iterations = self._max_iterations - self._iteration_count
        self._result = dual.solve(self._tolerance * scaled.gap_scale, remaining_iterations, warm=margin > 0)
        self._iteration_count += self._result.iterations
        labelled_mass = float(self._labels @ dual.coefficients) / scaled.coefficient_scale
        return _MarginTrial(margin, labelled_mass, dual.coefficients.copy())
