"""float32 functions without branches or library calls, so that a loop that calls them vectorises."""

import math

import numpy as np
from numpy import float32, int32

from oddhost.core.jit import inline_kernel

_LOG2_E = float32(1 / math.log(2))
# ln 2 in two parts. The first has so few significant bits that its product with any exponent is exact.
_LN2_HIGH = float32(710 / 1024)
_LN2_LOW = float32(math.log(2) - 710 / 1024)
# Adding this rounds to an integer and leaves that integer, plus float32's exponent bias, in the lowest bits.
_ROUNDING_OFFSET = float32(1.5 * 2**23 + 127)
_SQRT_HALF_BITS = int(float32(math.sqrt(0.5)).view(np.int32))


@inline_kernel
def get_float_bits(x: float32) -> int32:
    """Return the bit pattern of `x`. The patterns of non-negative numbers sort as the numbers do, with NaN last."""
    return float32(x).view(int32)


@inline_kernel
def fast_exp(x: float32) -> float32:
    """Compute the exponential in float32, in a form that vectorises inside other Numba loops.

    Parameters
    ----------
    x : float32
        The exponent, at most 88.

    Returns
    -------
    float32
        exp(x) with a relative error below 4e-7. It is exactly 1 at 0, and exactly 0 for x <= -88.
    """
    x = float32(-88) if x < float32(-88) else float32(x)
    rounded = x * _LOG2_E + _ROUNDING_OFFSET
    exponent = rounded - _ROUNDING_OFFSET
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = float32(1 / 24) + remainder * (float32(1 / 120) + remainder * float32(1 / 720))
    series = float32(1 / 2) + remainder * (float32(1 / 6) + remainder * series)
    series = float32(1) + remainder * (float32(1) + remainder * series)
    return series * int32(get_float_bits(rounded) << 23).view(float32)


@inline_kernel
def fast_log(x: float32) -> float32:
    """Return log(x) for positive `x`, from the series of artanh on a mantissa near 1."""
    exponent = int32(int32(get_float_bits(x) - _SQRT_HALF_BITS) >> 23)
    mantissa = int32(get_float_bits(x) - (exponent << 23)).view(float32)
    ratio = (mantissa - float32(1)) / (mantissa + float32(1))
    square = ratio * ratio
    series = float32(2) + square * (float32(2 / 3) + square * (float32(2 / 5) + square * float32(2 / 7)))
    return ratio * series + float32(exponent) * float32(math.log(2))


@inline_kernel
def fast_tanh(x: float32) -> float32:
    """Return tanh(x) with an absolute error below 3e-7."""
    decay = fast_exp(float32(-2) * abs(x))
    magnitude = (float32(1) - decay) / (float32(1) + decay)
    return -magnitude if x < float32(0) else magnitude
