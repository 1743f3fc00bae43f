"""A kernel matrix whose rows are computed on demand and kept in a cache of bounded size."""

from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import BoolArray, Float32Array, Float64Array, IndexArray
from oddhost.core.jit import compile_kernel, inline_kernel
from oddhost.svm.kernel import KernelSpec
from oddhost.svm.kernel_sums import add_kernel_sums, build_panels, compute_diagonal, fill_kernel_row
from oddhost.svm.simd import LANES

CACHE_BYTES = 200 * 2**20


class KernelCache(NamedTuple):
    """The points of a problem, and a FIFO cache of their kernel rows. Rows are padded to a multiple of `LANES`."""

    spec: KernelSpec
    points: Float32Array
    panels: Float32Array
    diagonal: Float32Array
    cached_rows: Float32Array  # one kernel row per slot
    slot_by_row: IndexArray  # -1 if the row is not cached
    row_by_slot: IndexArray  # -1 if the slot is empty; an extra last entry holds the slot that was assigned last


def create_cache(spec: KernelSpec, points: Float32Array, cache_bytes: int) -> KernelCache:
    """Return an empty cache with at least the two slots that an SMO step needs. Unused slots commit no memory."""
    panels = build_panels(points)
    width = len(panels) * LANES
    slot_count = max(2, min(len(points), cache_bytes // (4 * width)))
    index = np.empty(width + slot_count + 1, np.intp)
    index.fill(-1)
    cached_rows = np.empty((slot_count, width), np.float32)
    diagonal = compute_diagonal(spec, points, width)
    return KernelCache(spec, points, panels, diagonal, cached_rows, index[:width], index[width:])


def create_subset_cache(cache: KernelCache, rows: IndexArray) -> KernelCache:
    """Return a cache for the submatrix of `rows`, initialised with the values that `cache` already holds."""
    subset = create_cache(cache.spec, cache.points.take(rows, axis=0), 4 * (len(rows) + LANES) ** 2)
    _copy_cached_rows(
        cache.cached_rows, cache.slot_by_row, rows, subset.cached_rows, subset.slot_by_row, subset.row_by_slot
    )
    return subset


def add_weighted_rows(
    cache: KernelCache, rows: IndexArray, weights: Float64Array, should_cache: BoolArray, sums: Float64Array
) -> None:
    """Add `weights @ K[rows]` to `sums`. A row that has to be computed is cached if `should_cache` marks it."""
    misses, slots = np.empty_like(rows), np.empty_like(rows)
    miss_count = _add_cached_rows(cache, rows, weights, should_cache, sums, misses, slots)
    if miss_count:
        misses = misses[:miss_count]
        points = cache.points.take(rows[misses], axis=0)
        destination = (cache.cached_rows, slots[:miss_count])
        add_kernel_sums(cache.spec, cache.panels, points, weights[misses][None], sums[None], destination)


@inline_kernel
def _assign_slot(cache: KernelCache, row: int, pinned_row: int) -> int:
    """Assign the oldest slot to `row`, skipping the slot of `pinned_row`."""
    row_by_slot, slot_count = cache.row_by_slot, len(cache.cached_rows)
    slot = (row_by_slot[slot_count] + 1) % slot_count
    if row_by_slot[slot] == pinned_row:
        slot = (slot + 1) % slot_count
    if row_by_slot[slot] >= 0:
        cache.slot_by_row[row_by_slot[slot]] = -1
    row_by_slot[slot], row_by_slot[slot_count], cache.slot_by_row[row] = row, slot, slot
    return int(slot)


@inline_kernel
def _assign_empty_slot(cache: KernelCache, row: int) -> int:
    """Assign the first empty slot to `row`, since a stream has already committed its memory, or else the oldest."""
    for slot in range(len(cache.cached_rows)):
        if cache.row_by_slot[slot] < 0:
            cache.row_by_slot[slot], cache.slot_by_row[row] = row, slot
            return slot
    return _assign_slot(cache, row, row)


@compile_kernel
def fetch_row(cache: KernelCache, row: int, pinned_row: int) -> int:
    """Return the slot of the kernel row `row`, computing it on a miss. `pinned_row` is not evicted."""
    if cache.slot_by_row[row] < 0:
        values = cache.cached_rows[_assign_slot(cache, row, pinned_row)]
        fill_kernel_row(cache.spec, cache.panels, cache.points, row, values)
    return int(cache.slot_by_row[row])


@compile_kernel
def _add_cached_rows(
    cache: KernelCache,
    rows: IndexArray,
    weights: Float64Array,
    should_cache: BoolArray,
    sums: Float64Array,
    misses: IndexArray,
    slots: IndexArray,
) -> int:
    """Add the cached rows to `sums`, and return the number of misses.

    `misses` receives their indices in `rows`, and `slots` the slot assigned to each, or -1.
    """
    miss_count = 0
    for index in range(len(rows)):
        slot = cache.slot_by_row[rows[index]]
        if slot < 0:
            misses[miss_count] = index
            miss_count += 1
        else:
            values, weight = cache.cached_rows[slot], weights[index]
            for t in range(len(sums)):
                sums[t] += weight * values[t]
    for t in range(miss_count):
        row = rows[misses[t]]
        slots[t] = _assign_slot(cache, row, row) if should_cache[misses[t]] else -1
    return miss_count


@compile_kernel
def _copy_cached_rows(
    source_rows: Float32Array,
    source_slots: IndexArray,
    rows: IndexArray,
    cached_rows: Float32Array,
    slot_by_row: IndexArray,
    row_by_slot: IndexArray,
) -> None:
    slot = 0
    for index in range(len(rows)):
        if source_slots[rows[index]] >= 0:
            source, target = source_rows[source_slots[rows[index]]], cached_rows[slot]
            for t in range(len(rows)):
                target[t] = source[np.uintp(rows[t])]
            for t in range(len(rows), len(target)):
                target[t] = 0
            slot_by_row[index], row_by_slot[slot], row_by_slot[-1] = slot, index, slot
            slot += 1


@compile_kernel
def replace_cached_points(
    cache: KernelCache,
    rows: IndexArray,
    points: Float32Array,
    coefficients: Float64Array,
    gradient: Float64Array,
    linear: Float64Array,
) -> None:
    """Replace the points at `rows`, whose coefficients b are 0, and set their `gradient` to K b + linear."""
    for index in range(len(rows)):
        row = rows[index]
        for column in range(points.shape[1]):
            cache.points[row, column] = cache.panels[row // LANES, column, row % LANES] = points[index, column]
        slot = cache.slot_by_row[row]
        values = cache.cached_rows[slot if slot >= 0 else _assign_empty_slot(cache, row)]
        fill_kernel_row(cache.spec, cache.panels, cache.points, row, values)
        cache.diagonal[row] = values[row]
        total = 0.0
        for t in range(len(values)):
            if coefficients[t] != 0:
                total += coefficients[t] * values[t]
        gradient[row] = total + linear[row]
        _update_cached_column(cache, row, values, coefficients)


@inline_kernel
def _update_cached_column(cache: KernelCache, row: int, values: Float32Array, coefficients: Float64Array) -> None:
    """Write the new column `row` into the cached rows of the support vectors.

    Other cached rows are evicted instead, because each write is a CPU cache miss.
    """
    for slot in range(len(cache.cached_rows)):
        cached_row = cache.row_by_slot[slot]
        if cached_row >= 0 and cached_row != row:
            if coefficients[cached_row] != 0:
                cache.cached_rows[slot, row] = values[cached_row]
            else:
                cache.row_by_slot[slot] = cache.slot_by_row[cached_row] = -1
