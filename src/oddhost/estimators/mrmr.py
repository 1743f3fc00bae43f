"""Feature selection by maximum relevance and minimum redundancy, and the binned mutual information that it uses."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import xlogy
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from oddhost.core.arrays import BoolArray, Float64Array, IndexArray, UInt8Array
from oddhost.core.jit import compile_kernel
from oddhost.estimators.validation import check_fractions, check_integer

_MAX_BINS = 256
_TIE_TOLERANCE = 1e-12
_CHUNK_COLUMNS = 16  # Few enough to stay in the CPU cache between transposing and sorting.
_ROW_ALIGNMENT = 128  # Rows of bin indices are padded to a multiple, so that SIMD loops have no scalar remainder.
_MAX_UINT8_COUNT = 255


class MRMR(SelectorMixin, BaseEstimator):
    """Feature selection by maximum relevance and minimum redundancy.

    Bins each feature by quantiles, then repeatedly selects the one with the highest mutual information with the class
    minus its mean mutual information with the features already selected. Constant features are never selected.

    Without two classes in `y`, relevance is undefined. Only constant features and near-duplicates are then removed,
    however many features that leaves.

    Parameters
    ----------
    n_features_to_select : int, default=14
        Maximum number of features that the greedy rule selects.
    n_bins : int, default=10
        Number of quantile bins, from 2 to 256. Equal values get the bin of their middle rank.
    max_cost : float or None, default=None
        If given, replaces the greedy rule with the dissertation's, whose value is 0.15: select every feature whose mean
        redundancy minus relevance, scaled to the range 0 to 1, is at most this.
    duplicate_correlation : float, default=0.999
        Without classes, a feature whose absolute correlation with an earlier one reaches this is removed.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        Indices of the selected features, in the order of selection.
    relevance_ : ndarray of shape (n_features,) or None
        Each feature's mutual information with the class, in nats, or None without classes.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from oddhost.estimators import MRMR
    >>> MRMR(2).fit(*load_iris(return_X_y=True)).get_support().tolist()
    [False, False, True, True]
    """

    def __init__(
        self,
        n_features_to_select: int = 14,
        *,
        n_bins: int = 10,
        max_cost: float | None = None,
        duplicate_correlation: float = 0.999,
    ) -> None:
        self.n_features_to_select = n_features_to_select
        self.n_bins = n_bins
        self.max_cost = max_cost
        self.duplicate_correlation = duplicate_correlation

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Select the features.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,), default=None
            Class of each row.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        if y is None:
            rows, class_indices = validate_data(self, X, dtype=np.float64), None
        else:
            rows, y = validate_data(self, X, y, dtype=np.float64)
            check_classification_targets(y)
            class_indices = np.unique(y, return_inverse=True)[1]
        self.relevance_: Float64Array | None = None
        if class_indices is None or not class_indices.any():
            self.selected_ = _select_distinct_columns(rows, self.duplicate_correlation)
            return self
        information = MutualInformation(bin_by_quantiles(rows, self.n_bins))
        candidates = np.flatnonzero(np.ptp(information.bins, axis=0))
        self.relevance_ = information.compute_with(class_indices)
        if self.max_cost is None or len(candidates) == 0:
            self.selected_ = _select_greedily(information, self.relevance_, candidates, self.n_features_to_select)
        else:
            self.selected_ = _select_by_cost(information, self.relevance_, candidates, self.max_cost)
        return self

    def _check_parameters(self) -> None:
        check_integer("n_features_to_select", self.n_features_to_select)
        check_integer("n_bins", self.n_bins, minimum=2, maximum=_MAX_BINS)
        check_fractions(duplicate_correlation=self.duplicate_correlation)
        if self.max_cost is not None:
            check_fractions(max_cost=self.max_cost)

    def _get_support_mask(self) -> BoolArray:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.selected_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class MutualInformation:
    """Computes the mutual information, in nats, between every column of `bins` and one discrete target at a time."""

    def __init__(self, bins: UInt8Array) -> None:
        self.bins = bins
        row_count, self._column_count = bins.shape
        padded_count = -(-self._column_count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self._padded_bins = np.zeros((row_count, padded_count), np.uint8)
        self._padded_bins[:, : self._column_count] = bins
        self._chunk_counts = np.empty((int(bins.max()) + 1, padded_count), np.uint8)
        self._x_log_x = xlogy(np.arange(row_count + 1), np.arange(row_count + 1))
        self._entropies = self._compute_joint_entropies(np.zeros(row_count, np.uint8))

    def compute_with(self, target: UInt8Array | IndexArray) -> Float64Array:
        """Return I(column; target) for each column."""
        target_entropy = np.log(len(target)) - self._x_log_x[np.bincount(target)].sum() / len(target)
        information: Float64Array = np.maximum(
            self._entropies + target_entropy - self._compute_joint_entropies(target), 0
        )
        return information

    def _compute_joint_entropies(self, target: UInt8Array | IndexArray) -> Float64Array:
        x_log_x_sums = np.zeros(self._column_count)
        for row_indices in np.split(np.argsort(target, kind="stable"), np.bincount(target).cumsum()[:-1]):
            counts = np.zeros(self._chunk_counts.shape, np.intp)
            for start in range(0, len(row_indices), _MAX_UINT8_COUNT):
                _count_bins(self._padded_bins, row_indices[start : start + _MAX_UINT8_COUNT], self._chunk_counts)
                counts += self._chunk_counts
            x_log_x_sums += self._x_log_x[counts[:, : self._column_count]].sum(axis=0)
        entropies: Float64Array = np.log(len(target)) - x_log_x_sums / len(target)
        return entropies


def _select_greedily(
    information: MutualInformation, relevance: Float64Array, candidates: IndexArray, max_count: int
) -> IndexArray:
    """Repeatedly select the column with the highest relevance minus mean redundancy with those already selected."""
    selected: list[int] = []
    redundancy = np.zeros(len(relevance))
    while len(candidates) and len(selected) < max_count:
        if selected:
            redundancy += information.compute_with(information.bins[:, selected[-1]])
        scores = (relevance - redundancy / max(len(selected), 1))[candidates]
        best_index = np.argmax(scores >= scores.max() - _TIE_TOLERANCE)
        selected.append(int(candidates[best_index]))
        candidates = np.delete(candidates, best_index)
    return np.array(selected, np.intp)


def _select_by_cost(
    information: MutualInformation, relevance: Float64Array, candidates: IndexArray, max_cost: float
) -> IndexArray:
    """Select the columns whose mean redundancy minus relevance, scaled to 0..1, is at most `max_cost`, lowest first."""
    redundancy = sum(information.compute_with(information.bins[:, column]) for column in candidates) / len(candidates)
    costs = (redundancy - relevance)[candidates]
    order = np.argsort(costs, kind="stable")
    return candidates[order][: np.count_nonzero(costs - costs.min() <= max_cost * np.ptp(costs))]


def _select_distinct_columns(rows: Float64Array, duplicate_correlation: float) -> IndexArray:
    """Select the non-constant columns that do not duplicate an earlier one.

    This compares correlations and not bins, because two metrics that differ only in a rare spike have the same bins.
    """
    ranges = np.ptp(rows, axis=0)
    candidates = np.flatnonzero(ranges)
    if len(candidates) < 2:
        return candidates
    correlations = np.abs(np.corrcoef(rows[:, candidates] / ranges[candidates], rowvar=False))
    is_duplicate = correlations >= duplicate_correlation - _TIE_TOLERANCE
    is_selected = np.zeros(len(candidates), bool)
    for column in range(len(candidates)):
        is_selected[column] = not (is_duplicate[column] & is_selected).any()
    return candidates[is_selected]


def bin_by_quantiles(rows: Float64Array, bin_count: int) -> UInt8Array:
    """Return the index of each value's quantile bin within its column.

    Equal values get the bin of their middle rank, so a metric that rarely leaves its minimum or maximum has two bins.
    """
    rows = np.require(rows, requirements=["C", "W"])  # Numba compiles once for each memory layout.
    bins = np.empty(rows.shape[::-1], np.uint8)
    buffer = np.empty((_CHUNK_COLUMNS, len(rows)))
    for start in range(0, rows.shape[1], _CHUNK_COLUMNS):
        columns = buffer[: rows.shape[1] - start]
        _transpose_columns(rows, start, columns)
        _assign_bins(columns, np.sort(columns), bin_count, bins[start:])
    return bins.T


@compile_kernel
def _transpose_columns(rows: Float64Array, start: int, columns: Float64Array) -> None:
    """Fill `columns` with the columns of `rows` from the index `start`."""
    for row in range(len(rows)):
        values = rows[row, start:]
        for column in range(len(columns)):
            columns[column, row] = values[column]


@compile_kernel
def _assign_bins(columns: Float64Array, sorted_columns: Float64Array, bin_count: int, bins: UInt8Array) -> None:
    """Fill `bins` with the number of bin edges that each value reaches."""
    row_count = columns.shape[1]
    for column in range(len(columns)):
        values, sorted_values, column_bins = columns[column], sorted_columns[column], bins[column]
        column_bins.fill(0)
        run_start = run_end = 0
        for bin_index in range(1, bin_count):
            rank = bin_index * row_count // bin_count
            if rank >= run_end:  # Find the run of equal values around this rank.
                run_start = run_end = rank
                while run_start > 0 and sorted_values[run_start - 1] == sorted_values[rank]:
                    run_start -= 1
                while run_end < row_count and sorted_values[run_end] == sorted_values[rank]:
                    run_end += 1
            edge_rank = run_start if bin_count * (run_start + run_end) >= 2 * row_count * bin_index else run_end
            if edge_rank < row_count:
                edge = sorted_values[edge_rank]
                for row in range(row_count):
                    column_bins[row] += np.uint8(values[row] >= edge)


@compile_kernel
def _count_bins(bins: UInt8Array, row_indices: IndexArray, counts: UInt8Array) -> None:
    """Fill `counts[bin, column]` for the given rows, by comparing bytes: that vectorises, and indexing does not."""
    counts.fill(0)
    unrolled_count = len(row_indices) // 4 * 4
    for start in range(0, unrolled_count, 4):
        a, b = bins[row_indices[start]], bins[row_indices[start + 1]]
        c, d = bins[row_indices[start + 2]], bins[row_indices[start + 3]]
        for bin_index in range(len(counts)):
            bin_counts, value = counts[bin_index], np.uint8(bin_index)
            for i in range(len(bin_counts)):
                bin_counts[i] += np.uint8((a[i] == value) + (b[i] == value) + (c[i] == value) + (d[i] == value))
    for row in row_indices[unrolled_count:]:
        for column in range(bins.shape[1]):
            counts[bins[row, column], column] += 1
