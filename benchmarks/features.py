"""Time MRMR and UFKLDA against straightforward implementations, on one thread: python benchmarks/features.py"""

import time
import warnings
from functools import partial
from statistics import median

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import Bounds, LinearConstraint, minimize
from sklearn.metrics import mutual_info_score
from threadpoolctl import threadpool_limits

from oddhost.estimators import MRMR, UFKLDA
from oddhost.estimators.datasets import NAMES, make_artificial
from oddhost.estimators.mrmr import bin_by_quantiles
from oddhost.papers.markdown import format_table

ROW_COUNT, METRIC_COUNT, SELECTED_COUNT = 7200, 406, 14
SAMPLED_PAIR_COUNT = 1500
R_AND_RIDGE_BY_OBJECTIVE = {"ridge": (1.0, 0.01), "published": (0.5, 1e-10)}


def time_function(function, repeats=1):
    """Return the median CPU time of `function` in seconds, and its result."""
    durations = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        durations.append(time.process_time() - start)
    return median(durations), result


def generate_metrics(rng):
    """Generate skewed metrics that follow 30 latent loads, which four fault classes shift."""
    classes = rng.choice(5, ROW_COUNT, p=[0.8, 0.05, 0.05, 0.05, 0.05])
    loads = rng.normal(size=(ROW_COUNT, 30)) + rng.normal(size=(5, 30))[classes]
    noise = rng.normal(size=(ROW_COUNT, METRIC_COUNT)) * rng.uniform(0.1, 1, METRIC_COUNT)
    return np.ascontiguousarray(np.exp(loads[:, rng.integers(30, size=METRIC_COUNT)] + noise)), classes


def select_with_scikit_learn(bins, classes):
    """Run greedy mRMR with one call of `mutual_info_score` for each pair of metrics."""
    relevance = np.array([mutual_info_score(classes, column) for column in bins])
    redundancy, selected = np.zeros(len(bins)), [int(relevance.argmax())]
    while len(selected) < SELECTED_COUNT:
        remaining = np.setdiff1d(np.arange(len(bins)), selected)
        redundancy[remaining] += [mutual_info_score(bins[selected[-1]], bins[column]) for column in remaining]
        selected.append(int(remaining[np.argmax(relevance[remaining] - redundancy[remaining] / len(selected))]))
    return selected


def measure_mrmr():
    """Yield table rows. MRMR's time includes validation and binning, and the reference's does not."""
    rng = np.random.default_rng(0)
    rows, classes = generate_metrics(rng)
    bins = bin_by_quantiles(rows, 10).T
    seconds, model = time_function(lambda: MRMR(SELECTED_COUNT).fit(rows, classes), 9)
    reference_seconds, selected = time_function(lambda: select_with_scikit_learn(bins, classes))
    if selected != model.selected_.tolist():
        raise SystemExit(f"the selections differ: {selected} and {model.selected_}")
    case = f"the same {SELECTED_COUNT} metrics, greedily"
    yield case, seconds, reference_seconds, f"{reference_seconds / seconds:.0f}x"
    seconds, _ = time_function(lambda: MRMR(max_cost=0.15).fit(rows, classes), 3)
    pairs = rng.integers(METRIC_COUNT, size=(SAMPLED_PAIR_COUNT, 2))
    reference_seconds, _ = time_function(lambda: [mutual_info_score(bins[i], bins[j]) for i, j in pairs])
    reference_seconds *= METRIC_COUNT * (METRIC_COUNT + 1) / 2 / SAMPLED_PAIR_COUNT
    case = f"all pairs (reference extrapolated from {SAMPLED_PAIR_COUNT:,})"
    yield case, seconds, reference_seconds, f"{reference_seconds / seconds:.0f}x"


def run_interior_point(points, cluster_count, r, ridge, rng):
    """Return the J that the article's optimiser reaches: fuzzy memberships, one random start, the exact gradient."""
    row_count, column_count = points.shape
    covariance = points.T @ points / row_count
    ridge_term = ridge * np.trace(covariance) * np.eye(column_count)

    def compute_loss_and_gradient(flat_memberships):
        memberships = flat_memberships.reshape(cluster_count, row_count)
        fractions = memberships.sum(axis=1) / row_count
        centers = memberships @ points / (row_count * fractions[:, None])
        within = covariance - centers.T * fractions @ centers
        solution = cho_solve(cho_factor(r * within + (1 - r) * np.diag(within.diagonal()) + ridge_term), centers.T)
        weighted = solution * fractions
        diagonal = (weighted * solution).sum(axis=1, keepdims=True)
        metric_centers = solution + r * weighted @ (solution.T @ centers.T) + (1 - r) * diagonal * centers.T
        gradient = (2 * points @ metric_centers - (centers.T * metric_centers).sum(axis=0)) / row_count
        return -np.vdot(centers.T, weighted), -gradient.T.ravel()

    return -minimize(
        compute_loss_and_gradient,
        rng.dirichlet(np.ones(cluster_count), row_count).T.ravel(),
        jac=True,
        method="trust-constr",
        bounds=Bounds(0, np.inf, keep_feasible=True),
        constraints=LinearConstraint(sparse.hstack([sparse.eye(row_count)] * cluster_count), 1, 1),
        options={"maxiter": 300},
    ).fun


def measure_ufklda(name, row_count, objective):
    """Return a table row. UFKLDA's time includes computing the kernel features, and the reference's does not."""
    rows, classes = make_artificial(name, row_count, random_state=0)
    model = UFKLDA(len(set(classes)), objective=objective, random_state=0).fit(rows)
    points = model.embedding_(rows) - model.mean_
    rng = np.random.default_rng(0)
    reference_seconds, reference_objective = time_function(
        lambda: run_interior_point(points, model.n_clusters, *R_AND_RIDGE_BY_OBJECTIVE[objective], rng)
    )
    cells = [name, row_count, objective, reference_objective, reference_seconds]
    for n_init in (20, 3):
        seconds, _ = time_function(partial(model.set_params(n_init=n_init).fit, rows), 5)
        reaches_reference = model.objective_ >= reference_objective * (1 - 1e-6)
        cells += [model.objective_, seconds, f"{reference_seconds / seconds:.1f}x" if reaches_reference else "lower J"]
    return cells


def main():
    warnings.simplefilter("ignore")
    header = [f"mRMR, {METRIC_COUNT} x {ROW_COUNT:,}", "MRMR, s", "mutual_info_score, s", "ratio"]
    print(format_table(header, measure_mrmr()), end="\n\n")
    cases = [(name, 200, objective) for objective in R_AND_RIDGE_BY_OBJECTIVE for name in NAMES]
    cases += [("easy_doughnut", 500, "ridge"), ("half_rings", 1000, "ridge")]
    header = ["set", "rows", "objective", "trust-constr, J", "s"]
    header += ["UFKLDA, J", "s", "ratio", "with n_init=3, J", "s", "ratio"]
    print(format_table(header, (measure_ufklda(*case) for case in cases)))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
