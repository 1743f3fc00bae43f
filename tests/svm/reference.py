"""A slow reference implementation of the solver: dense float64 matrices and a general-purpose optimiser."""

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from oddhost.svm import Kernel

CONVEX_KERNELS = [
    Kernel("rbf", 0.3),
    Kernel("laplacian", 0.5),
    Kernel("log", 0.7, power=1.5),
    Kernel("log"),
    Kernel("linear"),
    Kernel("poly", 0.2, degree=3, coef0=1.0),
]
KERNELS = [*CONVEX_KERNELS, Kernel("exponential", 0.2), Kernel("sigmoid", 0.05, coef0=-0.3)]


def get_kernel_name(kernel):
    return kernel.name


def make_two_classes(row_count, column_count=4, seed=0):
    rng = np.random.default_rng(seed)
    signs = np.where(np.arange(row_count) % 3, 1.0, -1.0)
    return rng.normal(size=(row_count, column_count)) + signs[:, None] / np.sqrt(column_count), signs


def compute_kernel_matrix(kernel, left, right):
    distance, product = cdist(left, right), left @ right.T
    return {
        "rbf": lambda: np.exp(-kernel.gamma * distance**2),
        "laplacian": lambda: np.exp(-kernel.gamma * distance),
        "exponential": lambda: np.exp(-kernel.gamma * distance),
        "log": lambda: -np.log1p(kernel.gamma * distance**kernel.power),
        "linear": lambda: product,
        "poly": lambda: (kernel.gamma * product + kernel.coef0) ** kernel.degree,
        "sigmoid": lambda: np.tanh(kernel.gamma * product + kernel.coef0),
    }[kernel.name]()


class DenseProblem:
    """Minimise 1/2 b'Kb + linear'b with sum b = total and lower <= b <= upper."""

    def __init__(self, gram, linear, lower, upper, total):
        self.gram, self.linear, self.lower, self.upper, self.total = gram, linear, lower, upper, total

    @classmethod
    def for_svdd(cls, rows, kernel, nu, negative=None, weights=None):
        negative = np.zeros(len(rows), bool) if negative is None else negative
        weights = np.ones(len(rows)) if weights is None else weights
        gram = compute_kernel_matrix(kernel, rows, rows)
        upper = ~negative * weights / (nu * weights[~negative].sum())
        return cls(gram, -np.diag(gram) / 2, negative * -weights, upper, 1.0)

    @classmethod
    def for_svm(cls, rows, signs, kernel, costs):
        return cls(compute_kernel_matrix(kernel, rows, rows), -signs, (signs < 0) * -costs, (signs > 0) * costs, 0.0)

    def compute_objective(self, b):
        return b @ self.gram @ b / 2 + self.linear @ b

    def compute_gradient(self, b):
        return self.gram @ b + self.linear

    def find_minimum(self):
        return minimize(
            self.compute_objective,
            np.zeros(len(self.linear)),
            jac=self.compute_gradient,
            method="SLSQP",
            bounds=list(zip(self.lower, self.upper, strict=True)),
            constraints={"type": "eq", "fun": lambda b: b.sum() - self.total, "jac": np.ones_like},
            options={"ftol": 1e-13, "maxiter": 1000},
        ).fun

    def compute_gap(self, b):
        gradient = self.compute_gradient(b)
        highest = gradient[b > self.lower + 1e-10].max(initial=-np.inf)
        return highest - gradient[b < self.upper - 1e-10].min(initial=np.inf)

    def assert_solved_by(self, b, tolerance):
        assert abs(b.sum() - self.total) < 1e-9
        assert (b >= self.lower - 1e-12).all()
        assert (b <= self.upper + 1e-12).all()
        assert self.compute_gap(b) < tolerance
