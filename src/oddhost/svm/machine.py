"""A fitted SVDD or SVM, and the evaluation of its decision function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from oddhost.core.arrays import Float32Array, Float64Array, FloatArray
from oddhost.svm.kernel import Kernel
from oddhost.svm.kernel_sums import (
    build_panels,
    build_product_panels,
    build_product_terms,
    compute_diagonal,
    compute_kernel_sums,
    supports_product_form,
)
from oddhost.svm.simd import LANES
from oddhost.svm.space import InputSpace
from oddhost.svm.validation import make_overflow_error

_BATCH_COORDINATES = 65_536  # a batch of this size fits in the CPU cache

# Support points, and one row of weights on them for each decision function.
Expansion = tuple[Float32Array, Float64Array]


@dataclass(frozen=True, slots=True, eq=False)
class Machine:
    """A fitted SVDD or SVM, with decision(x) = scale * sum_i coefficients[i] k(rows[i], x) + offset.

    The decision is positive inside the sphere, or for the class +1. An SVDD's decision is the squared radius minus the
    squared distance from the centre of the sphere, so under a dot-product kernel it also subtracts k(x, x).

    Attributes
    ----------
    coefficients : ndarray of shape (n_rows,)
        The signed dual coefficient of each training row. They sum to 1 for an SVDD, and to 0 for an SVM.
    offset : float
        The constant term of the decision function.
    scale : float
        2 for an SVDD, and 1 for an SVM.
    fitted : ndarray of shape (n_rows,)
        The decision values of the training rows.
    iterations : int
        The number of SMO steps.
    gap : float
        The largest remaining violation of the KKT conditions, in the units of `tolerance`.
    converged : bool
        Whether `gap` is at most `tolerance`.
    space : InputSpace
        The kernel and the centre. The linear kernel measures rows from `space.centre`.
    support : ndarray of shape (n_support, n_columns), dtype float32
        The rows with a non-zero coefficient, transformed by `space`.
    subtracts_diagonal : bool
        Whether the decision function subtracts k(x, x).
    """

    coefficients: Float64Array
    offset: float
    scale: float
    fitted: Float64Array
    iterations: int
    gap: float
    converged: bool
    space: InputSpace
    support: Float32Array
    subtracts_diagonal: bool

    @property
    def kernel(self) -> Kernel:
        """The kernel of the fit."""
        return self.space.kernel

    @property
    def direction(self) -> Float64Array:
        """The weight vector under the linear kernel: the weighted sum of the centred support vectors."""
        return np.asarray(self.scale * self.coefficients[self.coefficients != 0] @ self.support)

    @property
    def intercept(self) -> float:
        """The offset for rows measured from the origin. It differs from `offset` only under the linear kernel."""
        if self.kernel.name != "linear":
            return self.offset
        centre = self.space.centre
        return float(self.offset - (self.direction + self.subtracts_diagonal * centre) @ centre)

    def decision(self, rows: ArrayLike, *, quick: bool = False) -> Float64Array:
        """Evaluate the decision function. A row's value is bit-identical in any batch.

        Parameters
        ----------
        rows : array-like of shape (n_rows, n_columns)
            The rows to score.
        quick : bool, default=False
            Whether to evaluate the Gaussian kernel from dot products when there are at least ten columns. That halves
            the arithmetic, with an error of about 1e-5 in each kernel value.

        Returns
        -------
        ndarray of shape (n_rows,)
            Positive inside the sphere, or for the class +1.
        """
        array = self.space.validate_rows(rows)
        weights = self.scale * self.coefficients[self.coefficients != 0]
        expansion = build_expansion(self.kernel, self.support, weights[None])
        values = np.empty(len(array))
        for batch, points, sums in evaluate_expansions(self.space, array, [expansion], quick):
            values[batch] = sums[0][0]
            if self.subtracts_diagonal:
                values[batch] -= compute_diagonal(self.kernel.spec, points, len(points))
        if not self.kernel.is_distance_based and not np.isfinite(values).all():
            raise make_overflow_error()
        values += self.offset
        return values


def build_expansion(kernel: Kernel, support: Float32Array, weights: Float64Array) -> Expansion:
    """Return the points and weights to score with. The linear kernel needs only one point per row of `weights`."""
    if kernel.name == "linear":
        return (weights @ support).astype(np.float32), np.eye(len(weights))
    return support, weights


def evaluate_expansions(
    space: InputSpace, rows: FloatArray, expansions: Sequence[Expansion], quick: bool
) -> Iterator[tuple[slice, Float32Array, list[Float64Array]]]:
    """Yield, for each batch of `rows`, its slice, its points and the kernel sums of each expansion."""
    kernel, batch_size = space.kernel, 4 * LANES * max(1, _BATCH_COORDINATES // (4 * LANES * rows.shape[1]))
    uses_products = quick and supports_product_form(kernel, rows.shape[1])
    term_lists = [
        build_product_terms(kernel.spec, *expansion) if uses_products else [(kernel.spec, *expansion)]
        for expansion in expansions
    ]
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        points = space.transform(rows[batch], start)
        panels = build_product_panels(points) if uses_products else build_panels(points)
        yield batch, points, [compute_kernel_sums(panels, terms)[:, : len(points)] for terms in term_lists]
