"""A host's highest score in each half hour of the last day, oldest first, encoded as one byte per bucket.

A byte of 0 means that the bucket has no score.
"""

import numpy as np

from oddhost.core.arrays import Float64Array, Int64Array
from oddhost.core.time import MICROSECONDS_PER_SECOND

BUCKET_COUNT = 48
BUCKET_US = 1_800 * MICROSECONDS_PER_SECOND
_STEPS_PER_SCORE_UNIT = 10


def shift_buckets(buckets: bytes, last_us: int, now_us: int) -> bytes:
    """Shift buckets that end at `last_us` so that they end at the later time `now_us`."""
    shift = min(max(now_us // BUCKET_US - last_us // BUCKET_US, 0), BUCKET_COUNT)
    return buckets[shift:].ljust(BUCKET_COUNT, b"\0")


def update_buckets(buckets: bytes, last_us: int, times_us: Int64Array, scores: Float64Array) -> bytes:
    """Add scores to buckets that end at `last_us`. The result ends at the last of `times_us`, which are ascending."""
    maxima = np.frombuffer(shift_buckets(buckets, last_us, int(times_us[-1])), np.uint8).copy()
    indices = BUCKET_COUNT - 1 - (times_us[-1] // BUCKET_US - times_us // BUCKET_US)
    is_included = (indices >= 0) & ~np.isnan(scores)
    encoded_scores = np.clip(scores[is_included] * _STEPS_PER_SCORE_UNIT, 1, 255).astype(np.uint8)
    np.maximum.at(maxima, indices[is_included], encoded_scores)
    return maxima.tobytes()


def decode_score(bucket: int) -> float:
    """Return the anomaly score that a bucket stands for."""
    return bucket / _STEPS_PER_SCORE_UNIT
