"""Validation of the estimators' parameters, labels and input sizes, and the solver's convergence warning."""

import warnings
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from oddhost.core.arrays import Int8Array
from oddhost.svm import Machine, WarmSVDD, WarmSVM

MAX_ROWS = 1_000_000
MAX_CLASSES = 300


def check_row_count(row_count: int) -> None:
    """Raise ValueError above `MAX_ROWS`.

    An exact kernel machine evaluates the kernel between every row and every support vector, and the support vectors
    are a fraction of the rows.
    """
    if row_count > MAX_ROWS:
        raise ValueError(
            f"{row_count:,} rows exceed the limit of {MAX_ROWS:,}, since the cost is quadratic in the rows; "
            "fit a sample"
        )


def check_class_count(class_count: int) -> None:
    """Raise ValueError above `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise ValueError(f"{class_count:,} classes exceed the limit of {MAX_CLASSES}, since each pair needs an SVM")


def check_integer(name: str, value: float, minimum: int = 1, maximum: float = np.inf) -> None:
    """Raise ValueError unless the parameter `name` is an integer from `minimum` to `maximum`."""
    if not (isinstance(value, Integral) and minimum <= value <= maximum):
        limits = f"of at least {minimum}" if maximum == np.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be an integer {limits}, got {value!r}")


def check_positive_integers(**parameters: float) -> None:
    """Raise ValueError unless each parameter is an integer of at least 1."""
    for name, value in parameters.items():
        check_integer(name, value)


def check_numbers(**parameters: object) -> None:
    """Raise ValueError unless each parameter is a real number."""
    for name, value in parameters.items():
        if not isinstance(value, Real):
            raise ValueError(f"{name} must be a number, got {value!r}")


def check_positive_numbers(**parameters: object) -> None:
    """Raise ValueError unless each parameter is a finite number above 0."""
    for name, value in parameters.items():
        if not (isinstance(value, int | float | np.integer | np.floating) and 0 < value < np.inf):
            raise ValueError(f"{name} must be a positive number, got {value!r}")


def check_fractions(**parameters: float) -> None:
    """Raise ValueError unless each parameter is a number from 0 to 1."""
    for name, value in parameters.items():
        if not (isinstance(value, Real) and 0 <= value <= 1):
            raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise ValueError unless the parameter `name` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def validate_labels(labels: ArrayLike | None, row_count: int) -> Int8Array:
    """Return `labels` as an array of +1 (normal), -1 (anomaly) and 0 (unknown). None means all unknown.

    Booleans are rejected, since True could mean either class.
    """
    if labels is None:
        return np.zeros(row_count, np.int8)
    array = np.asarray(labels)
    if array.shape != (row_count,):
        actual = f"shape {array.shape}"
    elif array.dtype.kind not in "iuf":
        actual = f"dtype {array.dtype}"
    elif np.count_nonzero(is_invalid := array != np.sign(array)):
        actual = str(array[is_invalid][0])
    else:
        return array.astype(np.int8)
    raise ValueError(
        f"labels must be +1 (normal), -1 (anomaly) or 0 (unknown), one for each of {row_count} rows, got {actual}"
    )


def warn_if_not_converged(*machines: Machine | WarmSVDD | WarmSVM) -> None:
    """Issue one ConvergenceWarning if the solver stopped early for any of `machines`."""
    if gaps := [machine.gap for machine in machines if not machine.converged]:
        message = (
            f"the solver stopped at an optimality gap of {max(gaps):.3g}; scale the data, or raise max_iter or tol"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
