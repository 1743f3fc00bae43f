"""The two stages of each pipeline: a feature transformer, and a model whose decision is below 0 for an anomaly.

Labels are +1 for normal, -1 for anomalous and 0 for unlabelled.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oddhost import estimators
from oddhost.core.arrays import Float64Array, Int8Array
from oddhost.core.errors import OddhostError

_SELECTED_METRIC_COUNT = 14
_EXPLAINED_VARIANCE = 0.8
_CLUSTER_COUNT = 5
_NU = 0.05
_TRAINING_OUTLIER_COUNT = 6
_DEVIATION_GAMMA = 0.001  # a kernel 22 scales wide, so that the boundary is smooth around heavy-tailed noise


@dataclass(frozen=True)
class PipelineMethod:
    """The stages of one pipeline.

    Attributes
    ----------
    fit_transformer : callable
        Takes rows and their labels, and returns a fitted transformer.
    fit_model : callable
        Takes the transformed rows and their labels, and returns a fitted model with `decision_function`.
    is_incremental : bool, default=False
        Whether the model learns from further labels with `partial_fit`.
    """

    fit_transformer: Callable[[Float64Array, Int8Array], Any]
    fit_model: Callable[[Float64Array, Int8Array], Any]
    is_incremental: bool = False


def _has_anomalies(labels: Int8Array) -> bool:
    return bool((labels < 0).any())


def _to_binary_labels(labels: Int8Array) -> Int8Array:
    """Label the unlabelled rows as normal, for stages that need a class for every row."""
    return np.where(labels < 0, -1, 1).astype(np.int8)


def _fit_dissertation_transformer(rows: Float64Array, labels: Int8Array) -> Any:
    """Fit mRMR, which also drops constants, and then as many independent components as explain most of the variance."""
    selection = make_pipeline(estimators.MRMR(n_features_to_select=_SELECTED_METRIC_COUNT), StandardScaler())
    selected = selection.fit_transform(rows, _to_binary_labels(labels) if _has_anomalies(labels) else None)
    return make_pipeline(selection, _fit_ica(selected))


def _fit_ica(rows: Float64Array) -> Any:
    component_count = PCA(_EXPLAINED_VARIANCE, svd_solver="full").fit(rows).n_components_
    # A distance kernel is invariant to rotation, so it does not matter whether FastICA converges.
    # Constant columns make it divide by zero, in components that it then discards.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), np.errstate(all="ignore"):
        return FastICA(component_count, random_state=0).fit(rows)


class _DeviationTransformer:
    """The independent components of the deviations outside faults, followed by their reconstruction errors.

    A new kind of fault moves metrics that were quiet in training, which mRMR and ICA alone would discard.
    """

    def __init__(self, rows: Float64Array, labels: Int8Array) -> None:
        self._ica = _fit_ica(rows[labels >= 0])

    def transform(self, rows: Float64Array) -> Float64Array:
        components = self._ica.transform(rows)
        return np.hstack([components, rows - self._ica.inverse_transform(components)])


class _CompactDeviationTransformer(_DeviationTransformer):
    """Replaces the errors by their norm, for a model that is linear or treats each feature alike."""

    def transform(self, rows: Float64Array) -> Float64Array:
        components, errors = np.split(super().transform(rows), [-rows.shape[1]], axis=1)
        return np.column_stack([components, np.linalg.norm(errors, axis=1)])


def _make_incremental_method(estimator_name: str) -> PipelineMethod:
    def fit_model(features: Float64Array, labels: Int8Array) -> Any:
        return _create_estimator(estimator_name).fit(features, labels=labels)

    return PipelineMethod(_fit_dissertation_transformer, fit_model, is_incremental=True)


def _make_deviation_method(estimator_name: str) -> PipelineMethod:
    """Return AAD or HAD for deviations. Its nu falls as the training set grows, and so does its false positive rate."""

    def fit_model(features: Float64Array, labels: Int8Array) -> Any:
        normal_count = int(np.count_nonzero(labels >= 0))
        nu = min(_TRAINING_OUTLIER_COUNT / normal_count, _NU)
        model = _create_estimator(estimator_name, nu=nu, gamma=_DEVIATION_GAMMA)
        return model.set_params(window=normal_count + model.window).fit(features, labels=labels)

    return PipelineMethod(_DeviationTransformer, fit_model, is_incremental=True)


def _create_estimator(estimator_name: str, **parameters: float) -> Any:
    model = getattr(estimators, estimator_name)(**parameters)  # imports only the estimator that is used
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


class _ReconstructionModel:
    """Flags rows with a large PCA reconstruction error. Subspace regularization without labels reduces to PCA."""

    def __init__(self, rows: Float64Array) -> None:
        self._pca = PCA(max(rows.shape[1] // 2, 1)).fit(rows)
        self._threshold = float(np.quantile(self._compute_errors(rows), 1 - _NU))

    def _compute_errors(self, rows: Float64Array) -> Float64Array:
        reconstructed = self._pca.inverse_transform(self._pca.transform(rows)) if rows.shape[1] > 1 else 0
        return np.asarray(np.linalg.norm(rows - reconstructed, axis=1))

    def decision_function(self, rows: Float64Array) -> Float64Array:
        return self._threshold - self._compute_errors(rows)


def _fit_subspace_model(features: Float64Array, labels: Int8Array) -> Any:
    if not _has_anomalies(labels):
        return _ReconstructionModel(features)
    # Least squares favours the larger class, so only as many unlabelled rows as there are anomalies become normal.
    classes, unlabelled = labels.copy(), np.flatnonzero(labels == 0)
    classes[unlabelled[:: max(len(unlabelled) // np.count_nonzero(labels < 0), 1)]] = 1
    return estimators.SubspaceRegularization(unlabelled=0).fit(features, classes)


def _fit_article_transformer(rows: Float64Array, labels: Int8Array) -> Any:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # faults are rare, so their clusters are small
        return make_pipeline(StandardScaler(), estimators.UFKLDA(n_clusters=_CLUSTER_COUNT, random_state=0)).fit(rows)


def _fit_article_model(features: Float64Array, labels: Int8Array) -> Any:
    if not _has_anomalies(labels):  # a C-SVM needs both classes
        return estimators.SVDD(nu=_NU).fit(features)
    return estimators.SVM(class_weight="balanced").fit(features, _to_binary_labels(labels))


def _fit_article_deviation_model(features: Float64Array, labels: Int8Array) -> Any:
    # An idle host repeats one row of deviations. AAD's SVDD keeps a repeated row on its boundary from being an alarm.
    return _fit_article_model(features, labels) if _has_anomalies(labels) else estimators.AAD(nu=_NU).fit(features)


PUBLISHED_METHODS = {
    "aad": _make_incremental_method("AAD"),
    "had": _make_incremental_method("HAD"),
    "bayesian": _make_incremental_method("BayesianEnsemble"),
    "subspace": PipelineMethod(_fit_dissertation_transformer, _fit_subspace_model),
    "ufklda": PipelineMethod(_fit_article_transformer, _fit_article_model),
}
METHODS = {
    "aad": _make_deviation_method("AAD"),
    "had": _make_deviation_method("HAD"),
    "bayesian": replace(PUBLISHED_METHODS["bayesian"], fit_transformer=_CompactDeviationTransformer),
    "subspace": replace(PUBLISHED_METHODS["subspace"], fit_transformer=_CompactDeviationTransformer),
    "ufklda": PipelineMethod(_fit_article_transformer, _fit_article_deviation_model),
}


def get_method(name: str, *, published: bool) -> PipelineMethod:
    """Return the stages of the pipeline `name`: for raw values if `published`, and otherwise for deviations."""
    if name not in METHODS:
        raise OddhostError(f"unknown detector {name!r}; choose from {', '.join(METHODS)}")
    return (PUBLISHED_METHODS if published else METHODS)[name]
