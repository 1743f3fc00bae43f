"""SVDD and C-SVM as instances of the signed dual problem.

Both describe a row by one signed bound. Its magnitude is the row's weight or cost, and its sign is the row's class.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddhost.core.arrays import Float32Array, Float64Array, IndexArray
from oddhost.svm.dual import Dual, DualProblem, SolverResult
from oddhost.svm.machine import Machine
from oddhost.svm.space import InputSpace
from oddhost.svm.validation import validate_row_values


class ScaledProblem(NamedTuple):
    """A dual problem, and the factors that convert its solution to a `Machine`."""

    problem: DualProblem
    coefficient_scale: float  # the dual's coefficients divided by the machine's
    gap_scale: float  # the dual's gap divided by the machine's
    is_svdd: bool

    def build_machine(
        self, space: InputSpace, dual: Dual, result: SolverResult, tolerance: float, rows: IndexArray | slice
    ) -> Machine:
        """Return the machine of the solved `dual`, whose training rows are at the indices `rows`."""
        scale = 2.0 if self.is_svdd else 1.0
        coefficients = dual.coefficients[rows] / self.coefficient_scale
        sums = dual.gradient if self.is_svdd else dual.gradient - self.problem.linear
        support = coefficients.nonzero()[0]
        return Machine(
            coefficients=coefficients,
            offset=-scale / self.coefficient_scale * result.multiplier,
            scale=scale,
            fitted=scale / self.coefficient_scale * (sums[rows] - result.multiplier),
            iterations=result.iterations,
            gap=result.gap / self.gap_scale,
            converged=result.gap <= tolerance * self.gap_scale,
            space=space,
            support=dual.cache.points.take(support if isinstance(rows, slice) else rows[support], axis=0),
            subtracts_diagonal=self.is_svdd and not space.kernel.is_distance_based,
        )


@dataclass(frozen=True, slots=True)
class SVDDFormulation:
    """SVDD, scaled so that a row's upper bound is its weight.

    With this scale a new row does not change the bounds of the others, and the tolerance has scikit-learn's units.
    """

    nu: float
    negative_cost: float

    def __post_init__(self) -> None:
        if not 0 < self.nu <= 1:
            raise ValueError(f"nu must be above 0 and at most 1, got {self.nu}")
        if not 0 <= self.negative_cost < np.inf:
            raise ValueError(f"negative_cost must be finite and at least 0, got {self.negative_cost}")

    @staticmethod
    def build_bounds(row_count: int, negative: ArrayLike | None, weights: ArrayLike | None) -> Float64Array:
        """Validate `negative` and `weights`, and return the signed bounds."""
        bounds = np.ones(row_count) if weights is None else validate_row_values("weights", weights, row_count, 0)
        if negative is None:
            return bounds
        mask = np.asarray(negative)
        if mask.shape != (row_count,) or (row_count and mask.dtype != bool):
            raise ValueError(
                f"negative must hold one boolean for each of {row_count} rows, got {mask.dtype} of shape {mask.shape}"
            )
        return np.where(mask, -bounds, bounds)

    @staticmethod
    def check_feasible(bounds: Float64Array) -> None:
        """Raise `ValueError` if no bound is positive."""
        if not np.count_nonzero(bounds > 0):
            raise ValueError("an SVDD needs a row that is not negative and has a weight above 0")

    def get_coefficient_scale(self, bounds: Float64Array) -> float:
        """Return the sum of the dual's coefficients: `nu` times the total weight of the non-negative rows."""
        return self.nu * float(np.maximum(bounds, 0.0).sum())

    def build_problem(self, bounds: Float64Array, space: InputSpace, diagonal: Float32Array) -> ScaledProblem:
        """Return the dual problem for rows with the signed `bounds` and the values k(x, x) in `diagonal`."""
        upper = np.maximum(bounds, 0.0)
        total = self.nu * float(upper.sum())
        lower = (bounds - upper) * (self.negative_cost * total)
        linear, gap_scale = np.zeros(len(bounds)), min(1.0, total)
        if not space.kernel.is_distance_based:
            # Dot-product kernels carry the rows' units. The sphere's shape does not, so the tolerance should not.
            linear += diagonal[: len(bounds)]
            gap_scale *= float(np.median(np.abs(linear[bounds > 0]))) or 1.0
            linear *= -total / 2
        return ScaledProblem(DualProblem(linear, lower, upper, total), total, gap_scale, is_svdd=True)


@dataclass(frozen=True, slots=True)
class SVMFormulation:
    """C-SVM with signed coefficients, and a factor on the costs of each class."""

    positive_weight: float = 1.0
    negative_weight: float = 1.0

    @staticmethod
    def build_bounds(row_count: int, signs: ArrayLike, costs: ArrayLike) -> Float64Array:
        """Validate `signs` and `costs`, and return the signed bounds."""
        row_signs = validate_row_values("signs", signs, row_count)
        is_invalid = np.abs(row_signs) != 1
        if np.count_nonzero(is_invalid):
            raise ValueError(f"signs must be +1 or -1, got {row_signs[is_invalid][0]:g}")
        return row_signs * validate_row_values("costs", costs, row_count, minimum=0)

    @staticmethod
    def check_feasible(bounds: Float64Array) -> None:
        """Raise `ValueError` unless there are both positive and negative bounds."""
        if not (np.count_nonzero(bounds > 0) and np.count_nonzero(bounds < 0)):
            raise ValueError("an SVM needs a row of each sign with a cost above 0")

    def get_coefficient_scale(self, bounds: Float64Array) -> float:
        """Return 1: the dual's coefficients are the machine's."""
        return 1.0

    def get_row_terms(self, bound: float) -> tuple[float, float, float]:
        """Return the linear term and the lower and upper bound that `build_problem` gives a row with `bound`."""
        linear = float(bound < 0) - float(bound > 0)
        return linear, self.negative_weight * min(bound, 0.0), self.positive_weight * max(bound, 0.0)

    def build_problem(self, bounds: Float64Array, space: InputSpace, diagonal: Float32Array) -> ScaledProblem:
        """Return the dual problem for rows with the signed `bounds`."""
        lower, upper = self.negative_weight * np.minimum(bounds, 0.0), self.positive_weight * np.maximum(bounds, 0.0)
        return ScaledProblem(DualProblem(-np.sign(bounds), lower, upper, 0.0), 1.0, 1.0, is_svdd=False)


Formulation = SVDDFormulation | SVMFormulation
