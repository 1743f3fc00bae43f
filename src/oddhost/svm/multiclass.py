"""One-vs-one classification: an SVM for each pair of classes, and a majority vote."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oddhost.core.arrays import Float64Array, IndexArray
from oddhost.svm.dual import MAX_ITERATIONS, TOLERANCE
from oddhost.svm.fit import fit_machine
from oddhost.svm.formulations import SVMFormulation
from oddhost.svm.kernel import Kernel
from oddhost.svm.kernel_cache import CACHE_BYTES
from oddhost.svm.machine import Expansion, Machine, build_expansion, evaluate_expansions
from oddhost.svm.space import InputSpace
from oddhost.svm.validation import make_overflow_error, require_finite, validate_row_values, validate_rows


@dataclass(frozen=True, slots=True, eq=False)
class OneVsOneModel:
    """A multiclass model with one SVM for each pair of classes.

    Attributes
    ----------
    classes : ndarray of shape (n_classes,)
        The sorted class labels.
    machines : tuple of Machine
        The machines of the pairs (0, 1), (0, 2), ... (1, 2), ..., each positive for its first class. Each is fitted
        on the rows of its two classes, in their input order.
    space : InputSpace
        The space that all machines share.
    pair_indices : tuple of ndarray
        For each class, the indices of the machines that involve it.
    expansions : tuple of Expansion
        For each class, its support points and their weights in those machines, so that each kernel value is computed
        once for all of them.
    """

    classes: NDArray[Any]
    machines: tuple[Machine, ...]
    space: InputSpace
    pair_indices: tuple[IndexArray, ...]
    expansions: tuple[Expansion, ...]

    def decisions(self, rows: ArrayLike, *, quick: bool = False) -> Float64Array:
        """Evaluate the decision function of every machine.

        Parameters
        ----------
        rows : array-like of shape (n_rows, n_columns)
            The rows to score.
        quick : bool, default=False
            As in `Machine.decision`.

        Returns
        -------
        ndarray of shape (n_rows, n_machines)
            Positive for the first class of each pair.
        """
        array = self.space.validate_rows(rows)
        values = np.zeros((len(self.machines), len(array)))
        for batch, _, sums in evaluate_expansions(self.space, array, self.expansions, quick):
            for indices, class_sums in zip(self.pair_indices, sums, strict=True):
                values[indices, batch] += class_sums
        if not self.space.kernel.is_distance_based and not np.isfinite(values).all():
            raise make_overflow_error()
        values += np.array([machine.offset for machine in self.machines])[:, None]
        return values.T

    def votes(self, rows: ArrayLike) -> IndexArray:
        """Count the pairs that each class wins.

        Parameters
        ----------
        rows : array-like of shape (n_rows, n_columns)
            The rows to classify.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The vote counts, in the order of `classes`.
        """
        return count_votes(self.decisions(rows).T, len(self.classes)).T

    def predict(self, rows: ArrayLike) -> NDArray[Any]:
        """Classify rows by majority vote.

        Parameters
        ----------
        rows : array-like of shape (n_rows, n_columns)
            The rows to classify.

        Returns
        -------
        ndarray of shape (n_rows,)
            The class with the most votes, and the first such class in a tie.
        """
        return np.asarray(self.classes[self.votes(rows).argmax(axis=1)])


def find_unique_labels(labels: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted distinct labels. With few classes this is several times faster than `np.unique`."""
    ordered = np.sort(labels)
    return np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))


def count_votes(decisions: Float64Array, class_count: int) -> IndexArray:
    """Convert `decisions` of shape (n_pairs, n_rows) to vote counts of shape (class_count, n_rows)."""
    votes = np.zeros((class_count, decisions.shape[1]), np.intp)
    for first_wins, (first, second) in zip(decisions > 0, combinations(range(class_count), 2), strict=True):
        votes[first] += first_wins
        votes[second] += ~first_wins
    return votes


def fit_one_against_one(
    rows: ArrayLike,
    labels: ArrayLike,
    kernel: Kernel,
    costs: ArrayLike,
    *,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    cache_bytes: int = CACHE_BYTES,
) -> OneVsOneModel:
    """Fit an SVM for each pair of classes.

    Parameters
    ----------
    rows : array-like of shape (n_rows, n_columns)
        The training rows, finite.
    labels : array-like of shape (n_rows,)
        The class of each row, as numbers or strings.
    kernel : Kernel
        The kernel function.
    costs : float or array-like of shape (n_rows,)
        The non-negative regularisation parameter C, for all rows or for each.
    tolerance : float, default=1e-3
        The largest acceptable violation of the KKT conditions.
    max_iterations : int, default=10_000_000
        The maximum number of SMO steps in one solve. Reaching it raises no error: check `converged`.
    cache_bytes : int, default=200 MiB
        The maximum size of the cache of kernel rows.

    Returns
    -------
    OneVsOneModel
        It omits any class that has no cost above 0. If one class remains, it is always predicted.
    """
    array, row_labels = validate_rows(rows), np.asarray(labels)
    if row_labels.shape != (len(array),):
        raise ValueError(f"labels must hold one value for each of {len(array)} rows, got shape {row_labels.shape}")
    if np.count_nonzero(row_labels != row_labels):
        raise ValueError("labels must not contain NaN")
    row_costs = validate_row_values("costs", costs, len(array), minimum=0)
    space = InputSpace.from_rows(array, kernel)
    require_finite(array)
    classes = find_unique_labels(row_labels[row_costs > 0])
    if not len(classes):
        raise ValueError("no row has a cost above 0")

    class_masks = [row_labels == label for label in classes]
    pairs = list(combinations(range(len(classes)), 2))
    machines = []
    weights = np.zeros((len(classes) - 1, len(array)))  # each row's coefficient against each other class
    for first, second in pairs:
        indices = (class_masks[first] | class_masks[second]).nonzero()[0]
        is_first = class_masks[first][indices]
        bounds = np.where(is_first, row_costs[indices], -row_costs[indices])
        pair_rows = array if len(indices) == len(array) else array.take(indices, axis=0)
        machine = fit_machine(SVMFormulation(), space, pair_rows, bounds, None, tolerance, max_iterations, cache_bytes)
        machines.append(machine)
        weights[np.where(is_first, second - 1, first), indices] = machine.coefficients

    pair_indices, expansions = [], []
    for class_index, mask in enumerate(class_masks):
        support = (mask & weights.any(axis=0)).nonzero()[0]
        pair_indices.append(np.array([index for index, pair in enumerate(pairs) if class_index in pair], np.intp))
        expansions.append(build_expansion(kernel, space.transform(array[support]), weights.take(support, axis=1)))
    return OneVsOneModel(classes, tuple(machines), space, tuple(pair_indices), tuple(expansions))
