"""The engine's compiled subroutines against slow, obvious versions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from scipy.special import logsumexp

from oddhost.engine.features import order_statistics, quantization
from oddhost.engine.scoring import svdd


@njit
def compute_quantile(values, quantile):
    return order_statistics.compute_quantile(values, len(values), quantile, np.empty_like(values))


@njit
def quantize_deviation(deviation):
    return quantization.quantize_deviation(deviation)


@njit
def compute_soft_distance(model, point):
    return svdd.compute_soft_distance(model, point, np.empty_like(model.weights))


@given(
    st.lists(st.floats(-1, 1, width=32) | st.just(np.nan), max_size=60),
    st.sampled_from([1e-20, 1e-6, 1, 1e6, 1e20]),
    st.floats(0, 1),
)
def test_compute_quantile_matches_numpy_to_float32_precision(values, scale, quantile):
    values = (np.array([*values, 1.0]) * scale).astype(np.float32)
    expected = np.nanquantile(values.astype(float), quantile)
    assert compute_quantile(values, quantile) == pytest.approx(expected, rel=0, abs=2e-7 * scale)


@given(st.floats(-5e4, 5e4))
def test_quantize_deviation_keeps_sign_and_magnitude_to_a_sixteenth(deviation):
    (restored,) = quantization.dequantize_codes(np.array([quantize_deviation(deviation)], np.int8))
    assert restored * deviation >= 0
    assert 1 + abs(restored) == pytest.approx(1 + abs(deviation), rel=1 / 16)


@pytest.mark.parametrize("offset", [0, 3, 1e3, 1e6])
def test_soft_distance_is_log_of_kernel_sum_at_any_distance(offset):
    rng = np.random.default_rng(0)
    support_vectors, weights = rng.normal(size=(30, 9)).astype("f4"), rng.dirichlet(np.ones(30)).astype("f4")
    point = (rng.normal(size=9) + offset).astype("f4")
    expected = -logsumexp(-0.1 * np.square(support_vectors.astype(float) - point).sum(axis=1), b=weights) / 0.1
    model = svdd.SvddModel(support_vectors, weights, 0.1, support_vectors[:0])
    assert compute_soft_distance(model, point) == pytest.approx(expected, rel=1e-4)
