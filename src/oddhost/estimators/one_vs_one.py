"""The binary SVMs of a multi-class `SVM`, one for each pair of classes, fitted cold and then updated warm."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, FloatArray, IndexArray
from oddhost.estimators.training_window import TrainingBatch, TrainingWindow, delete_sorted
from oddhost.svm import Kernel, Machine, OneVsOneModel, WarmSVM, fit_one_against_one
from oddhost.svm.formulations import SVMFormulation

ClassPair = tuple[int, int]


class IncrementalOneVsOne:
    """One SVM for each pair of classes, whose decision is positive for the pair's first class.

    A class with no positive weight has no SVMs, and loses every pair.

    Parameters
    ----------
    batch : TrainingBatch
        The initial training rows.
    kernel : Kernel
        The kernel of all the SVMs.
    class_costs : ndarray of shape (n_classes,)
        C for each class.
    is_balanced : bool
        Whether to scale `class_costs` inversely to the current class frequencies.
    solver_options : dict
        Keyword arguments for the solver.
    """

    def __init__(
        self,
        batch: TrainingBatch,
        kernel: Kernel,
        class_costs: Float64Array,
        is_balanced: bool,
        solver_options: dict[str, Any],
    ) -> None:
        self.class_indices = batch.class_indices
        self._kernel = kernel
        self._base_costs = class_costs
        self._class_count = len(class_costs)
        self._is_balanced = is_balanced
        self._solver_options = solver_options
        # For each warm pair, the sign of each class: +1, -1, or 0 if it is not in the pair.
        self._signs_by_pair: dict[ClassPair, Float64Array] = {}
        row_costs = batch.weights * self._compute_class_costs()[batch.class_indices]
        if not np.count_nonzero(row_costs):
            raise ValueError("no row has both a sample_weight and a class_weight above zero")
        model = fit_one_against_one(batch.rows, batch.class_indices, kernel, row_costs, **solver_options)
        self._present_classes: list[int] = model.classes.tolist()
        self._cold_model: OneVsOneModel | None = model  # None after the first warm update.
        self._solution_by_pair: dict[ClassPair, Machine | WarmSVM] = dict(
            zip(combinations(self._present_classes, 2), model.machines, strict=True)
        )

    @property
    def solutions(self) -> list[Machine | WarmSVM]:
        """The solution of each pair that has an SVM."""
        return list(self._solution_by_pair.values())

    def try_update(self, window: TrainingWindow, batch: TrainingBatch, retired: IndexArray) -> bool:
        """Remove the rows of `window` at `retired` and append `batch`.

        Returns False, and changes nothing, if a class would appear or disappear. That needs a cold fit.
        """
        if not self._preserves_classes(window, batch, retired):
            return False
        if self._cold_model is not None:
            self._create_warm_solvers(window.to_batch())
        old_classes = self.class_indices
        self.class_indices = np.concatenate((delete_sorted(old_classes, retired), batch.class_indices))
        leading_classes = old_classes[: retired[-1] + 1 if len(retired) else 0]  # up to the last retired row
        costs = self._compute_class_costs().tolist()
        is_binary = self._class_count == 2
        changed_classes = {0, 1} if is_binary else {*batch.class_indices.tolist(), *old_classes[retired].tolist()}
        for pair, solution in self._solution_by_pair.items():
            if isinstance(solution, WarmSVM) and (self._is_balanced or changed_classes.intersection(pair)):
                formulation = SVMFormulation(costs[pair[0]], costs[pair[1]]) if self._is_balanced else None
                signs = self._signs_by_pair[pair]
                bounds = batch.weights * signs[batch.class_indices]
                if is_binary:
                    solution.apply_update(batch.rows, bounds, retired, formulation)
                else:
                    added = signs[batch.class_indices].nonzero()[0]
                    members = signs[leading_classes].nonzero()[0]
                    retired_in_pair = members.searchsorted(retired[signs[leading_classes[retired]].nonzero()[0]])
                    solution.apply_update(batch.rows.take(added, axis=0), bounds[added], retired_in_pair, formulation)
        return True

    def compute_decisions(self, rows: FloatArray) -> Float64Array:
        """Return the decision values, in shape (n_pairs, n_rows)."""
        if self._class_count == 2 and self._solution_by_pair:
            return _get_machine(self._solution_by_pair[0, 1]).decision(rows, quick=True)[None]
        if self._cold_model is not None and len(self._present_classes) == self._class_count:
            return self._cold_model.decisions(rows, quick=True).T
        defaults = self.get_default_decisions()[:, None].repeat(len(rows), 1)
        return self.map_machines(lambda machine: machine.decision(rows, quick=True), defaults)

    def get_default_decisions(self) -> Float64Array:
        """Return the decision of each pair in case it has no SVM: +1 or -1 for its present class, if any."""
        present = self._present_classes
        return np.array([float((first in present) - (second in present)) for first, second in self._list_pairs()])

    def map_machines(self, function: Callable[[Machine], Any], defaults: Float64Array) -> Float64Array:
        """Overwrite `defaults[i]` with `function(machine)` for each pair i that has an SVM, and return it."""
        for index, pair in enumerate(self._list_pairs()):
            if pair in self._solution_by_pair:
                defaults[index] = function(_get_machine(self._solution_by_pair[pair]))
        return defaults

    def collect_coefficients(self) -> Float64Array:
        """Return each training row's coefficient against each other class, in shape (n_classes - 1, n_rows)."""
        coefficients = np.zeros((self._class_count - 1, len(self.class_indices)))
        for (first, second), solution in self._solution_by_pair.items():
            members = _is_in_pair(self.class_indices, (first, second)).nonzero()[0]
            opponents = np.where(self.class_indices[members] == first, second - 1, first)
            coefficients[opponents, members] = _get_machine(solution).coefficients
        return coefficients

    def _list_pairs(self) -> list[ClassPair]:
        return list(combinations(range(self._class_count), 2))

    def _compute_class_costs(self) -> Float64Array:
        if not self._is_balanced:
            return self._base_costs
        counts, row_count = np.bincount(self.class_indices, minlength=self._class_count), len(self.class_indices)
        return np.asarray(self._base_costs * row_count / (np.count_nonzero(counts) * np.maximum(counts, 1)))

    def _preserves_classes(self, window: TrainingWindow, batch: TrainingBatch, retired: IndexArray) -> bool:
        added_classes = batch.class_indices.tolist()
        if not set(added_classes).issubset(self._present_classes):
            return False
        growing = {index for index, weight in zip(added_classes, batch.weights.tolist(), strict=True) if weight}
        shrinking = set(self.class_indices[retired].tolist()).intersection(self._present_classes) - growing
        if not shrinking:
            return True
        remaining = delete_sorted(window.buffer_indices, retired)
        class_indices, weights = window.buffer.class_indices[remaining], window.buffer.weights[remaining]
        return all(np.count_nonzero(weights[class_indices == index]) for index in shrinking)

    def _create_warm_solvers(self, current: TrainingBatch) -> None:
        """Replace each cold solution with a warm solver that starts from its coefficients."""
        costs = self._compute_class_costs()
        for pair, solution in self._solution_by_pair.items():
            is_member = _is_in_pair(current.class_indices, pair)
            signs = self._signs_by_pair[pair] = np.zeros(self._class_count)
            signs[list(pair)] = 1, -1
            self._solution_by_pair[pair] = WarmSVM(
                current.rows[is_member],
                signs[current.class_indices[is_member]],
                self._kernel,
                current.weights[is_member],
                formulation=SVMFormulation(costs[pair[0]], costs[pair[1]]),
                start=_get_machine(solution).coefficients,
                **self._solver_options,
            )
        self._cold_model = None


def _get_machine(solution: Machine | WarmSVM) -> Machine:
    return solution.machine if isinstance(solution, WarmSVM) else solution


def _is_in_pair(class_indices: IndexArray, pair: ClassPair) -> BoolArray:
    return np.asarray((class_indices == pair[0]) | (class_indices == pair[1]))
