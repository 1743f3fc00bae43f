"""Tiled, vectorised evaluation of kernel rows and weighted kernel sums.

A *panel* holds `LANES` points column by column, so that one vector load reads one coordinate of all of them. A *tile*
holds the kernel values between four points and several panels.

Distances are computed from coordinate differences, which stay accurate far from the centre, unlike
|x|^2 + |y|^2 - 2x'y. Every value is summed in the same order at any position in a tile, so batching changes no result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oddhost.core.arrays import Float32Array, Float64Array, IndexArray
from oddhost.core.jit import compile_kernel, inline_kernel
from oddhost.svm.kernel import GAUSSIAN, GAUSSIAN_OF_PRODUCT, LINEAR, Kernel, KernelSpec, apply_kernel
from oddhost.svm.simd import (
    HAS_AVX512,
    LANES,
    add_product,
    add_squared_difference,
    hide_from_optimizer,
    load_vector,
    make_zero_vector,
    store_vector,
)

FourIndices = tuple[int, int, int, int]
# A kernel, support points, and one row of weights on those points for each sum.
KernelTerms = tuple[KernelSpec, Float32Array, Float64Array]

# A tile's panels should fit in the L2 cache, and its kernel values in the L1 cache.
_MAX_TILE_COORDINATES = 32_768
_MAX_TILE_PANELS = 32
_NO_CACHE = np.empty((0, 0), np.float32)

_MIN_PRODUCT_COLUMNS = 10
# The dot-product form loses precision as the norms grow. Below this, the error of a kernel value is about 1e-5 at most.
_MAX_PRODUCT_SQUARED_NORM = 16


def build_panels(points: Float32Array, extra_columns: int = 0) -> Float32Array:
    """Return `points` as an array of shape (n_panels, n_columns + extra_columns, LANES), padded with zero points."""
    panel_count, column_count = -(-len(points) // LANES), points.shape[1] + extra_columns
    buffer = np.empty((panel_count * column_count + 1) * LANES, np.float32)
    start = _get_alignment_offset(buffer)  # a load that spans two cache lines takes twice as long
    panels = buffer[start : start + panel_count * column_count * LANES].reshape(panel_count, column_count, LANES)
    _transpose_points(points, panels)
    return panels


def compute_diagonal(spec: KernelSpec, points: Float32Array, length: int) -> Float32Array:
    """Return k(x, x) for each point, padded to `length` with the value at the origin."""
    values = np.zeros(length, np.float32)
    if spec[0] >= LINEAR:
        np.einsum("ij,ij->i", points, points, out=values[: len(points)])
    apply_kernel(spec, values)
    return values


def add_kernel_sums(
    spec: KernelSpec,
    panels: Float32Array,
    points: Float32Array,
    weights: Float64Array,
    sums: Float64Array,
    cache: tuple[Float32Array, IndexArray] | None = None,
) -> None:
    """Add sum_i weights[s, i] k(points[i], panel point t) to sums[s, t].

    `cache` is an array of kernel rows, and an index into it for each point. The kernel row of each point whose index
    is not -1 is also copied there.
    """
    cached_rows, slots = cache or (_NO_CACHE, np.empty(0, np.intp))
    tile = np.empty(4 * LANES * _MAX_TILE_PANELS, np.float32)
    _add_kernel_sums(spec, panels, points, weights, sums, cached_rows, slots, tile)


def compute_kernel_sums(panels: Float32Array, terms: Sequence[KernelTerms]) -> Float64Array:
    """Return the total of `weights @ K(support, panel points)` over `terms`, including the columns of the padding."""
    sums = np.zeros((len(terms[0][2]), len(panels) * LANES))
    for spec, support, weights in terms:
        if len(support):
            add_kernel_sums(spec, panels, support, weights, sums)
    return sums


# The dot-product form of the Gaussian kernel takes half the arithmetic of coordinate differences.
# With two more columns, (x, |x|^2, 1)'(-2y, 1, |y|^2) is the squared distance between x and y.


def supports_product_form(kernel: Kernel, column_count: int) -> bool:
    """Return whether the dot-product form applies. Other distance kernels can be so steep at 0 as to amplify errors."""
    return kernel.spec[0] == GAUSSIAN and column_count >= _MIN_PRODUCT_COLUMNS


def build_product_terms(spec: KernelSpec, support: Float32Array, weights: Float64Array) -> list[KernelTerms]:
    """Split `support` into augmented points near the centre, and far points, which still use coordinate differences."""
    squared_norms = np.vecdot(support, support)
    near = (squared_norms <= _MAX_PRODUCT_SQUARED_NORM).nonzero()[0]
    far = (squared_norms > _MAX_PRODUCT_SQUARED_NORM).nonzero()[0]
    augmented = np.ones((len(near), support.shape[1] + 2), np.float32)
    augmented[:, :-2], augmented[:, -1] = -2 * support[near], squared_norms[near]
    return [
        ((GAUSSIAN_OF_PRODUCT, *spec[1:]), augmented, weights.take(near, axis=1)),
        (spec, support[far], weights.take(far, axis=1)),
    ]


def build_product_panels(points: Float32Array) -> Float32Array:
    """Return the panels of the augmented points (x, |x|^2, 1)."""
    panels = build_panels(points, extra_columns=2)
    _fill_norm_columns(panels)
    return panels


# Compiled loops


@compile_kernel
def _fill_norm_columns(panels: Float32Array) -> None:
    column_count = panels.shape[1] - 2
    for panel in range(len(panels)):
        start, norms = panel * panels.shape[1] * LANES, make_zero_vector()
        for column in range(column_count):
            norms = add_squared_difference(norms, load_vector(panels, start + column * LANES), np.float32(0))
        store_vector(panels, start + column_count * LANES, norms)
        for lane in range(LANES):
            panels[panel, column_count + 1, lane] = 1


@compile_kernel
def _get_alignment_offset(buffer: Float32Array) -> int:
    """Return the index of the first element of `buffer` that starts a cache line."""
    return int(-(np.intp(buffer.ctypes.data) // 4) % LANES)


@compile_kernel
def _transpose_points(points: Float32Array, panels: Float32Array) -> None:
    for panel in range(len(panels)):
        group = points[panel * LANES :]
        for column in range(points.shape[1]):
            if len(group) >= LANES:  # the common case, without a branch in the inner loop
                for lane in range(LANES):
                    panels[panel, column, lane] = group[lane, column]
            else:
                for lane in range(LANES):
                    panels[panel, column, lane] = group[lane, column] if lane < len(group) else np.float32(0)


@inline_kernel
def _compute_four_pairs(
    spec: KernelSpec, panels: Float32Array, panel_indices: FourIndices, points: Float32Array, rows: FourIndices
) -> Any:
    """Return squared distances or dot products for four (panel, point) pairs, enough to hide the addition latency."""
    column_count = panels.shape[1]
    a = b = c = d = make_zero_vector()
    k = 0
    while k < points.shape[1]:
        p = load_vector(panels, (panel_indices[0] * column_count + k) * LANES)
        q = load_vector(panels, (panel_indices[1] * column_count + k) * LANES)
        r = load_vector(panels, (panel_indices[2] * column_count + k) * LANES)
        s = load_vector(panels, (panel_indices[3] * column_count + k) * LANES)
        column = np.uintp(k)  # an unsigned index needs no check for wraparound
        w, x, y, z = points[rows[0], column], points[rows[1], column], points[rows[2], column], points[rows[3], column]
        if spec[0] < LINEAR:
            a, b = add_squared_difference(a, p, w), add_squared_difference(b, q, x)
            c, d = add_squared_difference(c, r, y), add_squared_difference(d, s, z)
        else:
            a, b, c, d = add_product(a, p, w), add_product(b, q, x), add_product(c, r, y), add_product(d, s, z)
        k = hide_from_optimizer(k + 1)
    return a, b, c, d


@inline_kernel
def _accumulate_column(is_distance_based: bool, sums: Any, vectors: Any, scalar: Any) -> Any:
    (a, b, c, d), (p, q, r, s) = sums, vectors
    if is_distance_based:
        a, b = add_squared_difference(a, p, scalar), add_squared_difference(b, q, scalar)
        return a, b, add_squared_difference(c, r, scalar), add_squared_difference(d, s, scalar)
    a, b = add_product(a, p, scalar), add_product(b, q, scalar)
    return a, b, add_product(c, r, scalar), add_product(d, s, scalar)


@inline_kernel
def _compute_block(
    is_distance_based: bool,
    panels: Float32Array,
    first_panel: int,
    points: Float32Array,
    rows: FourIndices,
    tile: Float32Array,
    tile_column: int,
    panel_count: int,
) -> None:
    """Fill a block of four consecutive panels by four points, in a tile that is `panel_count` panels wide.

    Each vector load is used by four accumulators.
    """
    stride, start = panels.shape[1] * LANES, first_panel * panels.shape[1] * LANES
    a = b = c = d = make_zero_vector(), make_zero_vector(), make_zero_vector(), make_zero_vector()
    k = 0
    while k < points.shape[1]:
        offset, column = start + k * LANES, np.uintp(k)
        vectors = (
            load_vector(panels, offset),
            load_vector(panels, offset + stride),
            load_vector(panels, offset + 2 * stride),
            load_vector(panels, offset + 3 * stride),
        )
        a = _accumulate_column(is_distance_based, a, vectors, points[rows[0], column])
        b = _accumulate_column(is_distance_based, b, vectors, points[rows[1], column])
        c = _accumulate_column(is_distance_based, c, vectors, points[rows[2], column])
        d = _accumulate_column(is_distance_based, d, vectors, points[rows[3], column])
        k = hide_from_optimizer(k + 1)
    _store_four_vectors(tile, _get_four_indices(tile_column, 4 * panel_count), a)
    _store_four_vectors(tile, _get_four_indices(tile_column + panel_count, 4 * panel_count), b)
    _store_four_vectors(tile, _get_four_indices(tile_column + 2 * panel_count, 4 * panel_count), c)
    _store_four_vectors(tile, _get_four_indices(tile_column + 3 * panel_count, 4 * panel_count), d)


@inline_kernel
def _store_four_vectors(values: Float32Array, vector_indices: FourIndices, vectors: Any) -> None:
    store_vector(values, vector_indices[0] * LANES, vectors[0])
    store_vector(values, vector_indices[1] * LANES, vectors[1])
    store_vector(values, vector_indices[2] * LANES, vectors[2])
    store_vector(values, vector_indices[3] * LANES, vectors[3])


@inline_kernel
def _get_four_indices(first: int, count: int) -> FourIndices:
    """Return four consecutive indices from `first`, clamped to `count - 1`."""
    last = count - 1
    return first, min(first + 1, last), min(first + 2, last), min(first + 3, last)


@compile_kernel
def fill_kernel_row(
    spec: KernelSpec, panels: Float32Array, points: Float32Array, row: int, values: Float32Array
) -> None:
    """Set `values` to the kernel values between `points[row]` and every panel point."""
    for first in range(0, len(panels), 4):
        indices = _get_four_indices(first, len(panels))
        _store_four_vectors(values, indices, _compute_four_pairs(spec, panels, indices, points, (row, row, row, row)))
    apply_kernel(spec, values)


@compile_kernel
def _add_kernel_sums(
    spec: KernelSpec,
    panels: Float32Array,
    points: Float32Array,
    weights: Float64Array,
    sums: Float64Array,
    cached_rows: Float32Array,
    slots: IndexArray,
    tile: Float32Array,
) -> None:
    stride = max(4, min(_MAX_TILE_PANELS, _MAX_TILE_COORDINATES // (LANES * points.shape[1])) // 4 * 4)
    for first_panel in range(0, len(panels), stride):
        panel_count = min(stride, len(panels) - first_panel)
        width, offset = panel_count * LANES, first_panel * LANES
        for first_row in range(0, len(points), 4):
            rows = _get_four_indices(first_row, len(points))
            blocked_count = panel_count // 4 * 4 if HAS_AVX512 else 0
            for p in range(0, blocked_count, 4):
                if spec[0] < LINEAR:  # a constant argument moves this branch out of the inner loop
                    _compute_block(True, panels, first_panel + p, points, rows, tile, p, panel_count)
                else:
                    _compute_block(False, panels, first_panel + p, points, rows, tile, p, panel_count)
            for p in range(blocked_count, panel_count):
                panel = first_panel + p
                vectors = _compute_four_pairs(spec, panels, (panel, panel, panel, panel), points, rows)
                _store_four_vectors(tile, (p, panel_count + p, 2 * panel_count + p, 3 * panel_count + p), vectors)
            apply_kernel(spec, tile[: 4 * width])
            for s in range(len(sums)):
                _add_tile(tile, weights[s], first_row, sums[s, offset : offset + width])
            for row in range(first_row, min(first_row + 4, len(slots))):
                if slots[row] >= 0:
                    source, target = tile[(row - first_row) * width :], cached_rows[slots[row], offset:]
                    for t in range(width):
                        target[t] = source[t]


@inline_kernel
def _add_tile(tile: Float32Array, weights: Float64Array, first_row: int, sums: Float64Array) -> None:
    width, remaining_count = len(sums), len(weights) - first_row
    w = weights[first_row]
    x = weights[first_row + 1] if remaining_count > 1 else 0.0
    y = weights[first_row + 2] if remaining_count > 2 else 0.0
    z = weights[first_row + 3] if remaining_count > 3 else 0.0
    second, third, fourth = tile[width:], tile[2 * width :], tile[3 * width :]
    for t in range(width):
        sums[t] = sums[t] + w * tile[t] + x * second[t] + y * third[t] + z * fourth[t]
