"""The methods of Pannu (2012) and Wang et al. (2019), as scikit-learn estimators."""

from importlib import import_module
from typing import Any

# Each estimator is imported on first use, so that using one does not import the dependencies of all.
_MODULE_BY_ESTIMATOR = {
    "AAD": "aad",
    "BayesianEnsemble": "bayesian",
    "HAD": "had",
    "HomogeneousClusterLabeling": "cluster_labeling",
    "KernelICA": "kernel_ica",
    "MRMR": "mrmr",
    "SVDD": "svdd",
    "SVM": "svm",
    "SemiSupervisedSVDD": "semi_supervised",
    "SubspaceRegularization": "subspace",
    "SupportVectorClustering": "clustering",
    "UFKLDA": "discriminant",
    "UFLDA": "discriminant",
}
__all__ = list(_MODULE_BY_ESTIMATOR)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_ESTIMATOR:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_ESTIMATOR[name]}"), name)


def __dir__() -> list[str]:
    return __all__
