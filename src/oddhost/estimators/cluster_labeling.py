"""Homogeneous cluster labelling (Pannu 2012, section 3.2): propagate a few labels over clusters, then fit an SVM."""

from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from sklearn.base import clone

from oddhost.core.arrays import BoolArray, Float64Array, IndexArray
from oddhost.estimators.clustering import DEFAULT_MAX_SAMPLES, SupportVectorClustering
from oddhost.estimators.distances import Gamma, find_nearest_neighbors, resolve_gamma
from oddhost.estimators.partially_labelled import UNLABELLED, PartiallyLabelledClassifier
from oddhost.estimators.sampling import sample_indices, split_rows
from oddhost.estimators.subspace import SubspaceRegularization
from oddhost.estimators.validation import check_class_count, check_positive_numbers, warn_if_not_converged
from oddhost.estimators.width import best_width
from oddhost.svm import Kernel, fit_one_against_one

_MAX_BRUTE_FORCE_CANDIDATES = 32  # Up to this many, building a neighbour index costs more than it saves.


class _Case(IntEnum):
    """The labels that a cluster contains, numbered as in the dissertation."""

    ONE_CLASS = 1
    NO_LABEL = 2
    SEVERAL_CLASSES = 3


class HomogeneousClusterLabeling(PartiallyLabelledClassifier):
    """A semi-supervised classifier that propagates labels over support vector clusters.

    Each cluster is labelled according to the labels that it contains, and a Gaussian SVM is fitted to the result:

    1. One class: its support vectors get that class.
    2. No label: its support vectors get the class of the nearest labelled cluster, closest pair first.
    3. Several classes: `splitter` labels all its rows.

    Parameters
    ----------
    nu : float, default=0.05
        `nu` of the `SupportVectorClustering`.
    cluster_gamma : float, {"median", "scale", "auto"} or None, default=None
        `gamma` of the `SupportVectorClustering`.
    C : float, default=10.0
        The SVM's penalty for a row within the margin.
    gamma : float, {"median", "scale", "auto"} or None, default=None
        The SVM's kernel coefficient. None takes the width from `oddhost.estimators.width.best_width`.
    splitter : SubspaceRegularization or None, default=None
        Classifier that is cloned and fitted for each cluster with several classes. None means the linear default.
    max_samples : int, default=2000
        Maximum number of rows to cluster, and of labelled rows of each class in the SVM's training set.
    unlabelled : object, default="auto"
        Value of `y` that marks an unlabelled row. "auto" means -1, unless `y` contains exactly -1 and +1, which are
        then two classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Class labels, sorted.
    unlabelled_ : object
        The value of `y` that marked unlabelled rows.
    clustering_ : SupportVectorClustering
        The fitted clustering.
    cases_ : ndarray of shape (n_clusters,)
        The case of each cluster: 1, 2 or 3.
    training_rows_ : ndarray of shape (n_training_rows,)
        Indices of the rows to which the SVM was fitted.
    training_labels_ : ndarray of shape (n_training_rows,)
        Their given or propagated classes.
    gamma_ : float
        The SVM's kernel coefficient in use.
    committee_ : oddhost.svm.OneVsOneModel
        The fitted SVMs, one for each pair of classes.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from oddhost.estimators import HomogeneousClusterLabeling
    >>> X = [[0], [0.1], [0.2], [9], [9.1], [9.2]]
    >>> HomogeneousClusterLabeling().fit(X, [0, -1, -1, -1, -1, 1]).predict(X).tolist()
    [0, 0, 0, 1, 1, 1]
    """

    def __init__(
        self,
        *,
        nu: float = 0.05,
        cluster_gamma: Gamma | None = None,
        C: float = 10.0,
        gamma: Gamma | None = None,
        splitter: SubspaceRegularization | None = None,
        max_samples: int = DEFAULT_MAX_SAMPLES,
        unlabelled: object = "auto",
    ) -> None:
        self.nu = nu
        self.cluster_gamma = cluster_gamma
        self.C = C
        self.gamma = gamma
        self.splitter = splitter
        self.max_samples = max_samples
        self.unlabelled = unlabelled

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Cluster the rows, propagate the labels, and fit the SVM.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Class of each row, or the `unlabelled` marker. At least two classes must be present.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_positive_numbers(C=self.C)
        rows, given_classes = self._validate_training_data(X, y)
        check_class_count(len(self.classes_))
        self.clustering_ = SupportVectorClustering(nu=self.nu, gamma=self.cluster_gamma, max_samples=self.max_samples)
        clusters = self.clustering_.fit_predict(rows)
        classes, self.cases_ = self._propagate_within_clusters(rows, given_classes, clusters)
        is_training = self._select_training_rows(given_classes, clusters)
        self.training_rows_ = np.flatnonzero(is_training)
        training_rows = rows[is_training]
        training_classes = _propagate_between_clusters(training_rows, classes[is_training], clusters[is_training])
        self.training_labels_ = self.classes_[training_classes]
        if self.gamma is None:
            self.gamma_ = 0.5 / best_width(training_rows, training_classes) ** 2
        else:
            self.gamma_ = resolve_gamma(self.gamma, rows)
        self.committee_ = fit_one_against_one(training_rows, training_classes, Kernel("rbf", self.gamma_), self.C)
        warn_if_not_converged(*self.committee_.machines)
        return self

    def _select_training_rows(self, given_classes: IndexArray, clusters: IndexArray) -> BoolArray:
        is_training, sample = np.zeros(len(given_classes), bool), self.clustering_.sample_
        # Support vectors outline a cluster, but a class boundary through it needs the interior rows too.
        is_training[sample] = self.cases_[clusters[sample]] == _Case.SEVERAL_CLASSES
        is_training[self.clustering_.support_] = True
        for class_index in range(len(self.classes_)):
            labelled = np.flatnonzero(given_classes == class_index)
            is_training[labelled[sample_indices(len(labelled), self.max_samples)]] = True
        return is_training

    def _propagate_within_clusters(
        self, rows: Float64Array, given_classes: IndexArray, clusters: IndexArray
    ) -> tuple[IndexArray, IndexArray]:
        """Apply cases 1 and 3, and return each row's class index (`UNLABELLED` in case 2) and each cluster's case."""
        classes, cases = given_classes.copy(), np.full(clusters.max() + 1, _Case.NO_LABEL.value)
        for cluster in np.unique(clusters[given_classes != UNLABELLED]):
            is_member = clusters == cluster
            needs_label = is_member & (given_classes == UNLABELLED)
            present_classes = np.unique(given_classes[is_member & ~needs_label])
            cases[cluster] = _Case.ONE_CLASS if len(present_classes) == 1 else _Case.SEVERAL_CLASSES
            if len(present_classes) == 1:
                classes[needs_label] = present_classes[0]
            elif needs_label.any():
                splitter = SubspaceRegularization() if self.splitter is None else clone(self.splitter)
                splitter.set_params(unlabelled=UNLABELLED).fit(rows[is_member], given_classes[is_member])
                classes[needs_label] = splitter.predict(rows[needs_label])
        return classes, cases

    def _compute_class_scores(self, rows: Float64Array) -> Float64Array:
        if len(self.classes_) == 2:
            return -self.committee_.decisions(rows)
        chunks = split_rows(rows, len(self.committee_.machines))
        return np.concatenate([self.committee_.votes(chunk) for chunk in chunks], dtype=np.float64)


def _propagate_between_clusters(rows: Float64Array, known_classes: IndexArray, clusters: IndexArray) -> IndexArray:
    """Apply case 2. A newly labelled cluster becomes a source itself, so labels propagate along chains of clusters."""
    classes = known_classes.copy()
    nearest_classes, nearest_distances = known_classes.copy(), np.full(len(rows), np.inf)
    newly_labelled = np.flatnonzero(classes != UNLABELLED)
    while len(unlabelled := np.flatnonzero(classes == UNLABELLED)):
        distances, indices = _find_nearest(rows[newly_labelled], rows[unlabelled])
        is_closer = distances < nearest_distances[unlabelled]
        nearest_distances[unlabelled[is_closer]] = distances[is_closer]
        nearest_classes[unlabelled[is_closer]] = classes[newly_labelled[indices[is_closer]]]
        closest = unlabelled[nearest_distances[unlabelled].argmin()]
        newly_labelled = np.flatnonzero(clusters == clusters[closest])
        classes[newly_labelled] = nearest_classes[closest]
    return classes


def _find_nearest(candidates: Float64Array, queries: Float64Array) -> tuple[Float64Array, IndexArray]:
    """Return each query's distance to its nearest candidate, and that candidate's index."""
    if len(candidates) > _MAX_BRUTE_FORCE_CANDIDATES:
        distances, indices = find_nearest_neighbors(candidates, queries)
        return distances[:, 0], indices[:, 0]
    distances = cdist(candidates, queries)
    return distances.min(axis=0), distances.argmin(axis=0)
