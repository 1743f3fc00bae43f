"""Size limits above which input is rejected. They are documented in docs/input.md."""

from typing import NamedTuple


class RelativeLimit(NamedTuple):
    """A limit that is proportional to the size of the input, but at least `minimum`."""

    minimum: int
    ratio: int

    def compute_maximum(self, input_size: int) -> int:
        """Return the largest amount that is allowed for `input_size`."""
        return max(self.minimum, self.ratio * input_size)


MAX_COLUMNS = 10_000  # of a table, and metrics of one record
MAX_NAME_BYTES = 4096
MAX_LINE_LENGTH = 4 << 20  # characters
MAX_TITLE_LINES = 100
MAX_JSON_DEPTH = 16

# Relative to the number of values in the input.
READ_CELLS = RelativeLimit(100_000_000, 4)

# Relative to the bytes of the file as it is stored.
DECOMPRESSED_BYTES = RelativeLimit(256 << 20, 200)
SYSSTAT_BYTES = RelativeLimit(8 << 20, 500)  # Such a file is parsed whole.
PARQUET_ROWS = RelativeLimit(4_000_000, 200)
PARQUET_DECODED_BYTES = RelativeLimit(256 << 20, 16_000)  # A constant column takes almost no space.
PARQUET_PAGE_BYTES = RelativeLimit(128 << 20, 200)
PARQUET_NAMES = RelativeLimit(10_000, 1)
