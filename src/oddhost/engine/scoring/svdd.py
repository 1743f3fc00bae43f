"""The score component of HAD's one-class model: an SVDD of the residuals, refitted warm on a bounded working set."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import Float32Array, Float64Array, IndexArray
from oddhost.core.jit import compile_subroutine, inline_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.features.clock import ClockState
from oddhost.engine.scoring.component import Contribution, RecordContext, ScoreComponent
from oddhost.engine.state import State, declare_scalar
from oddhost.svm import Kernel, fast_exp, fit_svdd
from oddhost.svm.learning_rules import select_retained_samples


class SvddState(State, name="svdd"):
    """Per host: the schedule of sampling and refitting."""

    refit_at = declare_scalar(int, "Record count at which the next fit is due", default=params.SVDD_MIN_REFIT_RECORDS)
    sample_period = declare_scalar(int, "Records from one training sample to the next", default=1)
    sample_count = declare_scalar(int, "Samples taken since the last fit")


class SvddModel(NamedTuple):
    """The part of an `Svdd` that compiled code uses."""

    support_vectors: Float32Array
    weights: Float32Array
    gamma: float
    new_samples: Float32Array


@dataclass
class Svdd:
    """A host's SVDD, with a column for each metric. Before its first fit it measures the distance from the origin."""

    rows: Float32Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    coefficients: Float64Array = field(default_factory=lambda: np.zeros(0))
    new_samples: Float32Array = field(default_factory=lambda: np.zeros((params.SVDD_SAMPLES_PER_REFIT, 0), np.float32))
    support_vectors: Float32Array = field(default_factory=lambda: np.zeros((1, 0), np.float32))
    weights: Float32Array = field(default_factory=lambda: np.ones(1, np.float32))
    gamma: float = 1.0

    def replace_columns(self, retained: IndexArray, new_count: int) -> None:
        """Keep the columns at the indices `retained`, and append `new_count` columns of zeros."""
        self.rows, self.new_samples, self.support_vectors = (
            np.pad(table.take(retained, axis=1), ((0, 0), (0, new_count)))
            for table in (self.rows, self.new_samples, self.support_vectors)
        )

    def refit(self, state: SvddState, clock: ClockState) -> None:
        """Add the new samples, solve from the last solution, evict surplus rows and schedule the next fit."""
        rows = np.concatenate([self.rows, self.new_samples[: state.sample_count]])
        max_delay = int(params.SVDD_MAX_REFIT_INTERVAL / clock.interval)
        delay = max(min(clock.record_count // params.SVDD_REFIT_DIVISOR, max_delay), params.SVDD_MIN_REFIT_RECORDS)
        state.refit_at, state.sample_count = clock.record_count + delay, 0
        state.sample_period = delay // params.SVDD_SAMPLES_PER_REFIT | 1  # odd, so as not to lock onto a cycle
        if len(rows) < params.SVDD_MIN_ROWS or not rows.shape[1]:
            return
        self.gamma = 1 / max(float(np.sort(np.einsum("ij,ij->i", rows, rows))[len(rows) // 2]), 1.0)
        start = np.concatenate([self.coefficients, np.zeros(len(rows) - len(self.rows))])
        kernel = Kernel("rbf", gamma=self.gamma)
        machine = fit_svdd(rows, kernel, params.SVDD_NU, start=start, tolerance=params.SOLVER_TOLERANCE)
        is_support = machine.coefficients != 0
        self.support_vectors, self.weights = rows[is_support], machine.coefficients[is_support].astype(np.float32)
        is_retained = select_retained_samples(machine.fitted, is_support, params.SVDD_MAX_ROWS)
        self.rows, self.coefficients = rows[is_retained], machine.coefficients[is_retained]


@compile_subroutine
def fill_squared_distances(rows: Float32Array, point: Float32Array, distances: Float32Array) -> None:
    """Write the squared distance from `point` to each of `rows` into `distances`."""
    for row in range(len(rows)):
        total = np.float32(0)
        for column in range(rows.shape[1]):
            difference = rows[row, column] - point[column]
            total += difference * difference
        distances[row] = total


@compile_subroutine
def compute_soft_distance(model: SvddModel, point: Float32Array, distances: Float32Array) -> float:
    """Return -log(sum of weight * kernel) / gamma: a squared distance with the SVDD's level sets, but unbounded."""
    fill_squared_distances(model.support_vectors, point, distances)
    nearest, total = np.float32(np.inf), np.float32(0)
    for row in range(len(model.weights)):
        nearest = min(nearest, distances[row])
    for row in range(len(model.weights)):
        total += model.weights[row] * fast_exp(np.float32(model.gamma) * (nearest - distances[row]))
    return max(float(nearest) - math.log(total) / model.gamma, 0.0)


@compile_subroutine
def compute_svdd_distance(model: SvddModel, residuals: Float32Array, distances: Float32Array) -> float:
    """Return a record's soft distance per metric, in scales. An offset keeps 0 from deciding a product."""
    return math.sqrt(compute_soft_distance(model, residuals, distances) / max(len(residuals), 1)) + params.TERM_OFFSET


@inline_subroutine
def _score_residuals(context: RecordContext) -> Contribution:
    return Contribution(params.SVDD_WEIGHT * math.log(context.svdd_distance), 0.0)


@inline_subroutine
def _sample_residuals(context: RecordContext, is_normal: bool) -> None:
    """Keep a normal record for the next fit, if one is due."""
    state, samples, residuals = context.host.svdd, context.svdd_model.new_samples, context.features.residuals
    is_normal &= not context.summary.has_rebaselined_metric
    if is_normal and context.host.clock.record_count % state.sample_period == 0 and state.sample_count < len(samples):
        for index in range(len(residuals)):
            samples[state.sample_count, index] = residuals[index]
        state.sample_count += 1


COMPONENT = ScoreComponent(_score_residuals, _sample_residuals)
