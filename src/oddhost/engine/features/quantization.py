"""Deviations as one-byte codes: the sign, and eight steps for each doubling of 1 + |deviation|.

History buffers and verdicts hold records in this form. The feedback classifier works on it too, so that a fault's
shape counts for more than its size.
"""

import numpy as np

from oddhost.core.arrays import Float32Array, Int8Array
from oddhost.core.jit import compile_subroutine

MEDIUM, SUSTAINED = 0, 1
"""The last axis of every array of deviations or codes. See baseline.py."""
NOT_FROZEN, FROZEN, FROZEN_LONG = 0, 1, 2
"""The freeze levels that accompany a record's deviations."""
STEPS_PER_DOUBLING = 8
_FLOAT32_BIAS = 127 * STEPS_PER_DOUBLING


@compile_subroutine
def quantize_deviation(deviation: float) -> int:
    """Return the code of a deviation in scales."""
    # A float's exponent and first three mantissa bits already are that logarithm.
    steps = min((int(np.float32(1 + abs(deviation)).view(np.int32)) + (1 << 19) >> 20) - _FLOAT32_BIAS, 127)
    return steps if deviation > 0 else -steps


def dequantize_codes(codes: Int8Array) -> Float32Array:
    """Return the deviations, in scales, that `codes` stand for."""
    magnitudes = ((np.abs(codes).astype(np.int32) + _FLOAT32_BIAS) << 20).view(np.float32) - np.float32(1)
    return np.asarray(np.copysign(magnitudes, codes), np.float32)


def to_feature_matrix(codes: Int8Array) -> Float32Array:
    """Flatten codes by record, metric and kind to one row per record, in units of log2(1 + |deviation|)."""
    return codes.reshape(len(codes), codes.shape[1] * 2) * np.float32(1 / STEPS_PER_DOUBLING)
