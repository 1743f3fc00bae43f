"""Euclidean distances between rows: nearest neighbours, the median distance, and the kernel widths based on it."""

from typing import Literal

import numpy as np
from scipy.spatial.distance import pdist

from oddhost.core.arrays import Float64Array, IndexArray

Gamma = float | Literal["scale", "auto", "median"]

_MAX_MEDIAN_ROWS = 500


def compute_median_distance(rows: Float64Array) -> float:
    """Return the median non-zero distance among up to 500 evenly spaced rows, or 1 if these are all equal."""
    stride = -(-len(rows) // _MAX_MEDIAN_ROWS)
    distances = pdist(rows[::stride])
    distances = distances[distances > 0]
    return float(np.median(distances)) if len(distances) else 1.0


def resolve_gamma(gamma: Gamma, rows: Float64Array, kernel: str = "rbf") -> float:
    """Return the numeric value of a `gamma` parameter for these rows.

    "scale" and "auto" are scikit-learn's heuristics. "median", from the papers, uses the median distance as the width.
    """
    if gamma == "scale":
        variance = float(rows.var())
        return 1 / (rows.shape[1] * variance) if variance > 0 else 1.0
    if gamma == "auto":
        return 1 / int(rows.shape[1])
    if gamma == "median":
        width = compute_median_distance(rows)
        return 1 / width if kernel in ("laplacian", "exponential") else 0.5 / width**2
    if isinstance(gamma, str):
        raise ValueError(f"gamma must be a positive number, 'scale', 'auto' or 'median', got {gamma!r}")
    return float(gamma)


def find_nearest_neighbors(
    candidates: Float64Array, queries: Float64Array, neighbor_count: int = 1
) -> tuple[Float64Array, IndexArray]:
    """Return the distances to each query's nearest `candidates` and the indices of these, nearest first."""
    from sklearn.neighbors import NearestNeighbors  # Slow to import, and most estimators do not need it.

    # Distances computed from dot products lose precision far from the origin.
    origin = np.median(candidates, axis=0)
    search = NearestNeighbors(n_neighbors=neighbor_count).fit(candidates - origin)
    distances, indices = search.kneighbors(queries - origin)
    return distances, indices
