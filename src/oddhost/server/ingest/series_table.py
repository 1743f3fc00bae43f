"""The table of pushed series, by the hash of their labels."""

import sys
from itertools import repeat

import numpy as np

from oddhost.core.arrays import Int64Array

UNREGISTERED_INDEX = -1
IGNORED_INDEX = 0
"""The row that stands for every series that is ignored and has no row of its own."""
IGNORED_ID = -1
"""The `buffer_id` of a series whose samples are neither used nor counted."""

_ROW_DTYPE = np.dtype(
    [("key", np.int64), ("seen_us", np.int64), ("buffer_id", np.int64), ("column", np.int64), ("is_used", bool)],
    align=True,
)


class SeriesTable:
    """A row for each series, with where its samples go. The rows of removed series are reused.

    Attributes
    ----------
    rows : structured array
        `buffer_id` and `column` receive the samples; `seen_us` is the arrival time of the last one.
    hosts : object array
        The host of each row, or "" if it is unknown.
    """

    def __init__(self) -> None:
        self.rows = np.array([(0, 0, IGNORED_ID, 0, False)], _ROW_DTYPE)
        self.hosts = np.array([""], object)
        self._index_by_key: dict[int, int] = {}
        self._free_indices: list[int] = []

    def __len__(self) -> int:
        return len(self._index_by_key)

    def get_index(self, key: int) -> int:
        """Return the row of a registered series."""
        return self._index_by_key[key]

    def find_indices(self, keys: list[int]) -> Int64Array:
        """Return the row of each key, or UNREGISTERED_INDEX."""
        return np.fromiter(map(self._index_by_key.get, keys, repeat(UNREGISTERED_INDEX)), np.int64, len(keys))

    def add_series(self, key: int, host: str, buffer_id: int, column: int, seen_us: int) -> int:
        """Register a series, and return its row."""
        if not self._free_indices:
            size = len(self.rows)
            self.rows = np.append(self.rows, np.zeros(size, _ROW_DTYPE))
            self.hosts = np.append(self.hosts, np.full(size, "", object))
            self._free_indices += range(2 * size - 1, size - 1, -1)
        index = self._index_by_key[key] = self._free_indices.pop()
        self.rows[index], self.hosts[index] = (key, seen_us, buffer_id, column, True), sys.intern(host)
        return index

    def remove_rows(self, indices: Int64Array) -> None:
        """Unregister the series in these rows."""
        for key in self.rows["key"][indices].tolist():
            del self._index_by_key[key]
        self.rows["is_used"][indices], self.hosts[indices] = False, ""
        self._free_indices += indices.tolist()
