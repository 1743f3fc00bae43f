"""Generators that imitate the eight artificial data sets in Wang et al. (2019), by L. Kuncheva and A. Topchy."""

from collections.abc import Callable

import numpy as np
from numpy.random import RandomState
from sklearn.utils import check_random_state

from oddhost.core.arrays import Float64Array, IndexArray
from oddhost.estimators.validation import check_integer

# Draws a number of two-dimensional points of one class.
_Sampler = Callable[[int, RandomState], Float64Array]
_FloatPair = tuple[float, float]

_NOISE_COLUMN_COUNT = 10


def _make_gaussian(center: _FloatPair, deviation: float) -> _Sampler:
    return lambda count, rng: rng.normal(center, deviation, (count, 2))


def _make_ellipse(center: _FloatPair, radii: _FloatPair, hole: float = 0.0, turns: _FloatPair = (0, 1)) -> _Sampler:
    """Sample uniformly in an ellipse, outside the fraction `hole` of its radii and between two angles in turns."""

    def draw_points(count: int, rng: RandomState) -> Float64Array:
        distances = np.sqrt(rng.uniform(hole**2, 1, count))
        return _convert_polar(distances, rng.uniform(*turns, count)) * radii + center

    return draw_points


def _make_spiral(phase: float) -> _Sampler:
    def draw_points(count: int, rng: RandomState) -> Float64Array:
        turns = np.sqrt(rng.uniform(0.15**2, 1.65**2, count))  # Uniform in arc length.
        return _convert_polar(4 * turns, phase - turns)

    return draw_points


def _convert_polar(distances: Float64Array, turns: Float64Array) -> Float64Array:
    return np.column_stack([distances * np.cos(2 * np.pi * turns), distances * np.sin(2 * np.pi * turns)])


_SAMPLERS_BY_NAME: dict[str, list[_Sampler]] = {
    "four_gauss": [
        _make_gaussian((0, 0), 0.3),
        _make_gaussian((4, 4), 1),
        _make_gaussian((-2, 5), 1),
        _make_gaussian((4, -4), 1),
    ],
    "easy_doughnut": [_make_gaussian((0, 0), 0.3), _make_ellipse((0, 0), (6, 6), 0.65)],
    "difficult_doughnut": [_make_gaussian((0, 0), 0.6), _make_ellipse((0, 0), (6.5, 6.5), 0.4)],
    "boat": [_make_ellipse((-1.5, 0), (1, 1)), _make_ellipse((1.7, 0), (1, 1)), _make_ellipse((0, 0), (5, 2.1), 0.93)],
    "petals": [
        _make_ellipse((1.2, 0), (1, 0.4)),
        _make_ellipse((-1.2, 0), (1, 0.4)),
        _make_ellipse((0, 1.2), (0.4, 1)),
        _make_ellipse((0, -1.2), (0.4, 1)),
    ],
    "saturn": [_make_ellipse((0, 0), (5, 2.1), 0.95), _make_ellipse((0, 0), (3.1, 3.1), 0.95)],
    "half_rings": [_make_ellipse((0, 0), (1, 1), 0.5, (0, 0.5)), _make_ellipse((1, 0.25), (1, 1), 0.75, (0.5, 1))],
    "two_spirals": [_make_spiral(0), _make_spiral(0.5)],
}
NAMES = tuple(_SAMPLERS_BY_NAME)
_NAMES_WITH_NOISE = NAMES[:3]
_UNBALANCED_CLASS_PATTERNS = {"half_rings": [0, 1, 1, 1]}


def make_artificial(
    name: str, n_samples: int = 200, *, noise: float = 0.4, random_state: int | RandomState | None = None
) -> tuple[Float64Array, IndexArray]:
    """Generate one of the artificial data sets.

    Parameters
    ----------
    name : str
        One of `NAMES`.
    n_samples : int, default=200
        Number of rows, at least 4.
    noise : float, default=0.4
        Standard deviation of the noise columns, relative to that of the first two columns.
    random_state : int, RandomState instance or None, default=None
        Controls the sampling and the order of the rows.

    Returns
    -------
    X : ndarray of shape (n_samples, 2) or (n_samples, 12)
        Shuffled rows, whose first two columns have the shape. The first three of `NAMES` have ten more columns of
        uniform noise.
    y : ndarray of shape (n_samples,)
        Class of each row.
    """
    if name not in _SAMPLERS_BY_NAME:
        raise ValueError(f"name must be one of {', '.join(NAMES)}, got {name!r}")
    check_integer("n_samples", n_samples, minimum=4)
    if not 0 <= noise < np.inf:
        raise ValueError(f"noise must be a finite number of at least 0, got {noise!r}")
    rng, samplers = check_random_state(random_state), _SAMPLERS_BY_NAME[name]
    classes = rng.permutation(np.resize(_UNBALANCED_CLASS_PATTERNS.get(name, np.arange(len(samplers))), n_samples))
    rows = np.empty((n_samples, 2))
    for label, draw_points in enumerate(samplers):
        rows[classes == label] = draw_points(int((classes == label).sum()), rng)
    if name in _NAMES_WITH_NOISE:
        limit = noise * np.sqrt(3 * rows.var(axis=0).mean())
        rows = np.hstack([rows, rng.uniform(-limit, limit, (n_samples, _NOISE_COLUMN_COUNT))])
    return rows, classes
