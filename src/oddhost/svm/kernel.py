"""The kernel functions. Each depends on either the distance or the dot product of two scaled rows."""

import math
from dataclasses import dataclass

from numpy import float32

from oddhost.core.arrays import Float32Array
from oddhost.core.jit import compile_kernel, inline_kernel
from oddhost.svm.fast_math import fast_exp, fast_log, fast_tanh

# Kinds below LINEAR are functions of the squared distance. LINEAR and above are functions of the dot product.
GAUSSIAN, LAPLACIAN, LOG, LINEAR, POLYNOMIAL, SIGMOID, GAUSSIAN_OF_PRODUCT = range(7)
_KINDS = {
    "rbf": GAUSSIAN,
    "laplacian": LAPLACIAN,
    "exponential": LAPLACIAN,
    "log": LOG,
    "linear": LINEAR,
    "poly": POLYNOMIAL,
    "sigmoid": SIGMOID,
}
_DEGREE_BITS = 5

# A kernel as compiled code receives it: the kind, `power` for LOG or else `coef0`, and the degree.
KernelSpec = tuple[int, float, int]


@dataclass(frozen=True, slots=True)
class Kernel:
    """A kernel function and its parameters.

    Parameters
    ----------
    name : str, default="rbf"
        The function. With d the Euclidean distance between x and y:

        - `rbf`: exp(-gamma d^2)
        - `laplacian`, `exponential`: exp(-gamma d); they differ only in `from_width`
        - `log`: -log(1 + gamma d^power)
        - `linear`: x'y
        - `poly`: (gamma x'y + coef0)^degree
        - `sigmoid`: tanh(gamma x'y + coef0), which is indefinite, so a fit finds only a local optimum
    gamma : float, default=1.0
        The kernel coefficient, positive and finite. `linear` ignores it.
    degree : int, default=3
        The degree of `poly`, from 0 to 31.
    coef0 : float, default=0.0
        The constant term of `poly` and `sigmoid`.
    power : float, default=2.0
        The exponent of the distance in `log`, in (0, 2].
    """

    name: str = "rbf"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0
    power: float = 2.0

    def __post_init__(self) -> None:
        if self.name not in _KINDS:
            raise ValueError(f"unknown kernel {self.name!r}: choose from {', '.join(_KINDS)}")
        if not 0 < self.gamma < math.inf:
            raise ValueError(f"gamma must be positive and finite, got {self.gamma}")
        if self.degree not in range(2**_DEGREE_BITS):
            raise ValueError(f"degree must be an integer from 0 to {2**_DEGREE_BITS - 1}, got {self.degree}")
        if not math.isfinite(self.coef0):
            raise ValueError(f"coef0 must be finite, got {self.coef0}")
        if not 0 < self.power <= 2:
            raise ValueError(f"power must be above 0 and at most 2, got {self.power}")

    @classmethod
    def from_width(cls, name: str, sigma: float) -> "Kernel":
        """Create a kernel from its width in place of gamma.

        Parameters
        ----------
        name : {"rbf", "exponential", "laplacian"}
            The kernel function.
        sigma : float
            The width, positive.

        Returns
        -------
        Kernel
            exp(-d^2 / 2 sigma^2) for `rbf`, exp(-d / 2 sigma^2) for `exponential`, exp(-d / sigma) for `laplacian`.
        """
        if name not in ("rbf", "exponential", "laplacian"):
            raise ValueError(f"the {name} kernel has no width")
        if not sigma > 0:
            raise ValueError(f"sigma must be positive, got {sigma}")
        return cls(name, 1 / sigma if name == "laplacian" else 0.5 / sigma**2)

    @property
    def is_distance_based(self) -> bool:
        """Whether the kernel depends only on the distance, which makes k(x, x) a constant."""
        return _KINDS[self.name] < LINEAR

    @property
    def input_scale(self) -> float:
        """The factor on the rows that replaces gamma, and so keeps rows in any unit within the range of float32."""
        kind = _KINDS[self.name]
        exponent = {LINEAR: 0, LAPLACIAN: 1, LOG: 1 / self.power}.get(kind, 0.5)
        return math.pow(self.gamma, exponent)

    @property
    def spec(self) -> KernelSpec:
        """The parameters that compiled code needs, for rows that are multiplied by `input_scale`."""
        kind = _KINDS[self.name]
        return kind, float(self.power if kind == LOG else self.coef0), int(self.degree)


@inline_kernel
def _raise_to_power(base: float32, degree: int, bit_count: int) -> float32:
    result = float32(1)
    for bit in range(bit_count):
        result *= base if degree >> bit & 1 else float32(1)
        base *= base
    return result


@compile_kernel
def apply_kernel(spec: KernelSpec, values: Float32Array) -> None:
    """Convert squared distances or dot products of points to kernel values, in place."""
    kind, constant, degree = spec[0], float32(spec[1]), spec[2]
    if kind in (GAUSSIAN, GAUSSIAN_OF_PRODUCT):
        for t in range(len(values)):
            values[t] = fast_exp(-values[t])
    elif kind == LAPLACIAN:
        for t in range(len(values)):
            values[t] = fast_exp(-float32(math.sqrt(values[t])))
    elif kind == LOG:
        if constant != 2:
            for t in range(len(values)):
                power = fast_exp(float32(0.5) * constant * fast_log(values[t]))
                values[t] = power if values[t] > 0 else float32(0)
        for t in range(len(values)):
            values[t] = -fast_log(float32(1) + values[t])
    elif kind == POLYNOMIAL:
        if degree < 4:  # the common degrees need fewer multiplications
            for t in range(len(values)):
                values[t] = _raise_to_power(values[t] + constant, degree, 2)
        else:
            for t in range(len(values)):
                values[t] = _raise_to_power(values[t] + constant, degree, _DEGREE_BITS)
    elif kind == SIGMOID:
        for t in range(len(values)):
            values[t] = fast_tanh(values[t] + constant)
