"""The training set of an incrementally fitted kernel machine, to which rows are appended and from which they retire."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddhost.core.arrays import Float64Array, FloatArray, IndexArray


def delete_sorted(values: IndexArray, indices: IndexArray) -> IndexArray:
    """Return `np.delete(values, indices)` for sorted `indices`, without a copy in the usual case of a prefix."""
    if not len(indices) or indices[-1] == len(indices) - 1:
        return values[len(indices) :]
    return np.delete(values, indices)


class TrainingBatch(NamedTuple):
    """Rows, each with the index of its class and its sample weight."""

    rows: FloatArray
    class_indices: IndexArray
    weights: Float64Array

    def keep_newest(self, max_rows: int | None) -> "TrainingBatch":
        """Return the last `max_rows` rows, or all of them for None."""
        if max_rows is None or max_rows >= len(self.rows):
            return self
        return TrainingBatch(self.rows[-max_rows:], self.class_indices[-max_rows:], self.weights[-max_rows:])


class TrainingWindow(NamedTuple):
    """An immutable view of the current training rows in an append-only buffer.

    An update therefore copies no existing row, and leaves the previous window valid for a rollback.
    """

    buffer: TrainingBatch
    buffer_indices: IndexArray  # of the current rows, oldest first
    used_count: int  # rows of the buffer that have been written

    @classmethod
    def from_batch(cls, batch: TrainingBatch) -> "TrainingWindow":
        """Create a window with a copy of `batch`, since the caller may modify its arrays."""
        buffer = TrainingBatch(np.array(batch.rows, order="C"), batch.class_indices.copy(), batch.weights.copy())
        return cls(buffer, np.arange(len(batch.rows)), len(batch.rows))

    def to_batch(self) -> TrainingBatch:
        """Return the current rows, oldest first."""
        if len(self.buffer_indices) == len(self.buffer.rows):
            return self.buffer
        return TrainingBatch._make(array.take(self.buffer_indices, axis=0) for array in self.buffer)

    def select_retired(self, retire: ArrayLike | None, max_rows: int | None) -> IndexArray:
        """Return the sorted indices in `retire`, plus as many of the oldest others as leaves at most `max_rows`."""
        row_count = len(self.buffer_indices)
        if retire is None:
            return np.arange(0 if max_rows is None else row_count - max_rows)
        indices = np.asarray(retire).ravel()
        if indices.size and (
            indices.dtype.kind not in "iu" or not -row_count <= indices.min() <= indices.max() < row_count
        ):
            raise ValueError(f"retire must contain integer indices into the {row_count} training rows, got {retire!r}")
        is_retired = np.zeros(row_count, bool)
        is_retired[indices.astype(np.intp)] = True
        if max_rows is not None:
            remaining = (~is_retired).nonzero()[0]
            is_retired[remaining[: max(0, len(remaining) - max_rows)]] = True
        return is_retired.nonzero()[0]

    def apply_update(self, batch: TrainingBatch, retired: IndexArray) -> "TrainingWindow":
        """Return a window without the rows at the sorted indices `retired`, and with `batch` appended."""
        indices = delete_sorted(self.buffer_indices, retired)
        buffer, used_count, added_count = self.buffer, self.used_count, len(batch.rows)
        if used_count + added_count > len(buffer.rows) or batch.rows.itemsize > buffer.rows.itemsize:
            buffer, used_count = self._compact_buffer(indices, added_count + len(indices) // 4), len(indices)
            indices = np.arange(used_count)
        span = slice(used_count, used_count + added_count)
        buffer.rows[span], buffer.class_indices[span], buffer.weights[span] = batch
        return TrainingWindow(buffer, np.concatenate((indices, np.arange(used_count, span.stop))), span.stop)

    def _compact_buffer(self, indices: IndexArray, spare_count: int) -> TrainingBatch:
        """Copy the rows at `indices` to a new float64 buffer with capacity for `spare_count` more."""
        capacity, column_count = len(indices) + spare_count, self.buffer.rows.shape[1]
        buffer = TrainingBatch(np.zeros((capacity, column_count)), np.zeros(capacity, np.intp), np.zeros(capacity))
        for new_array, old_array in zip(buffer, self.buffer, strict=True):
            new_array[: len(indices)] = old_array[indices]
        return buffer
