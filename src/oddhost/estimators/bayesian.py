"""A naive Bayes mixture combined with a decision tree: an approximation of Guan, Zhang and Fu's detector."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import check_random_state

from oddhost.core.arrays import Float64Array
from oddhost.estimators.streaming import Rule, StreamBatch, StreamingDetector
from oddhost.estimators.validation import check_fractions, check_positive_integers

_MAX_LEAF_PROBABILITY = 0.999  # Keeps the log odds of a pure leaf finite.
_MAX_TREE_INPUT = 1e30  # The tree works in float32.
_PERTURBATION_WEIGHT = 0.1
_TREE_REFIT_FRACTION = 0.03  # of the window


class BayesianEnsemble(StreamingDetector):
    """A streaming detector of improbable rows, and of rows that a decision tree has learned to call anomalous.

    The density model is a mixture of naive Bayes submodels over binned features, fitted by expectation maximisation
    (EM). Once an anomaly is labelled, a pruned entropy tree raises alarms too. The score is the log probability, or
    `offset_` plus the tree's log odds of normal if that is lower.

    Parameters
    ----------
    n_submodels : int, default=5
        Number of mixture components.
    n_bins : int, default=10
        Number of equal-width bins over each feature's range. There is one more below the range and one above.
    contamination : float, default=0.05
        Fraction of the window that scores below the threshold. It falls as those rows are labelled as normal.
    ccp_alpha : float, default=0.01
        The tree's cost-complexity pruning parameter.
    rule : {"default", "published"}, default="default"
        With "published", the tree learns from labelled rows only, and replaces the mixture once it exists.
    max_iter : int, default=300
        Maximum number of EM iterations. Reaching it issues a `ConvergenceWarning`.
    tol : float, default=1e-3
        Gain in the objective per row at which EM stops.
    window : int, default=1000
        Number of latest rows kept that are not labelled as anomalies.
    max_size : int, default=300
        Number of latest anomalies kept.
    refit_every : int, default=256
        `partial_fit` refits after this many rows, and at the end of each call.
    random_state : int, RandomState instance or None, default=None
        Controls the initialisation of EM, and the tree.

    Attributes
    ----------
    mixture_ : NaiveBayesMixture
        The fitted density model.
    objectives_ : list of float
        Penalised log likelihood per row after each iteration of the last EM run.
    n_iter_ : int
        Number of iterations of the last EM run.
    tree_ : sklearn.tree.DecisionTreeClassifier or None
        The tree, which takes centred and scaled features, or None until both classes exist.
    offset_ : float
        Threshold on `score_samples`.
    n_samples_seen_ : int
        Number of rows processed.
    confusion_ : ndarray of shape (2, 2)
        `[[TN, FP], [FN, TP]]` over the labelled rows since the first call, each predicted before it was learned.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> import numpy as np
    >>> from oddhost.estimators import BayesianEnsemble
    >>> X = np.random.default_rng(0).normal(size=(500, 2))
    >>> BayesianEnsemble(random_state=0).fit(X).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    _rows_since_tree_fit = 0

    def __init__(
        self,
        *,
        n_submodels: int = 5,
        n_bins: int = 10,
        contamination: float = 0.05,
        ccp_alpha: float = 0.01,
        rule: Rule = "default",
        max_iter: int = 300,
        tol: float = 1e-3,
        window: int = 1000,
        max_size: int = 300,
        refit_every: int = 256,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_submodels = n_submodels
        self.n_bins = n_bins
        self.contamination = contamination
        self.ccp_alpha = ccp_alpha
        self.rule = rule
        self.max_iter = max_iter
        self.tol = tol
        self.window = window
        self.max_size = max_size
        self.refit_every = refit_every
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive_integers(n_submodels=self.n_submodels, n_bins=self.n_bins, max_iter=self.max_iter)
        check_fractions(contamination=self.contamination, ccp_alpha=self.ccp_alpha, tol=self.tol)

    def _fit_initial(self, batch: StreamBatch) -> None:
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self._window = batch[~batch.is_anomaly].sample_rows(self.window, self.max_size)
        self._labelled_rows = batch[batch.labels != 0].sample_rows(self.window, self.max_size)
        self._fit_mixture(self._draw_responsibilities())
        self._fit_tree()

    def _update_model(self, batch: StreamBatch) -> None:
        self._window = (self._window + batch[~batch.is_anomaly]).keep_newest(self.window, self.max_size)
        self._labelled_rows = (self._labelled_rows + batch[batch.labels != 0]).keep_newest(self.window, self.max_size)
        _, responsibilities = self.mixture_.compute_posterior(self.mixture_.encoder.encode(self._window.rows))
        # Without the perturbation, submodels that have become equal would never separate again.
        perturbation = _PERTURBATION_WEIGHT * self._draw_responsibilities()
        self._fit_mixture((1 - _PERTURBATION_WEIGHT) * responsibilities + perturbation)
        self._rows_since_tree_fit += len(batch)
        if self._needs_tree_refit(batch):
            self._fit_tree()

    def _needs_tree_refit(self, batch: StreamBatch) -> bool:
        if self._uses_published_rule:
            return bool(batch.labels.any())
        # The tree is refitted from scratch. A few normal rows barely change it, but one anomaly may.
        min_new_rows = min(self.refit_every, _TREE_REFIT_FRACTION * len(self._window))
        return self.tree_ is None or self._rows_since_tree_fit >= min_new_rows or bool(batch.is_anomaly.any())

    def _draw_responsibilities(self) -> Float64Array:
        """Assign each row to the nearest of `n_submodels` random rows. A uniform start is a fixed point of EM."""
        rows = self._window.rows
        centers = rows[np.random.default_rng(self._seed).integers(len(rows), size=self.n_submodels)]
        ranges = np.where(np.ptp(rows, axis=0) > 0, np.ptp(rows, axis=0), 1.0)
        distances = [np.abs((rows - center) / ranges).sum(axis=1) for center in centers]
        return np.asarray(np.eye(self.n_submodels)[np.argmin(distances, axis=0)])

    def _fit_mixture(self, responsibilities: Float64Array) -> None:
        rows = self._window.rows
        self.mixture_, self.objectives_ = _run_em(rows, responsibilities, self.n_bins, self.max_iter, self.tol)
        self.n_iter_ = len(self.objectives_)
        if not _has_converged(self.objectives_, self.tol):
            message = f"EM did not converge in {self.max_iter} iterations; raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        log_densities = self.mixture_.compute_log_density(rows)
        is_flagged = log_densities <= np.quantile(log_densities, self.contamination)
        # Flagged rows that are labelled as normal are not contamination.
        unlabelled_fraction = 1.0 if self._uses_published_rule else float((self._window.labels[is_flagged] == 0).mean())
        self.offset_ = float(np.quantile(log_densities, self.contamination * unlabelled_fraction))

    def _fit_tree(self) -> None:
        training, self._rows_since_tree_fit = self._labelled_rows, 0
        if not self._uses_published_rule:
            # Labels are given mostly on alarms, so the window has to supply the typical normal rows.
            training += self._window.exclude_rows(training)
        self.tree_: DecisionTreeClassifier | None = None
        if training.is_anomaly.any() and not training.is_anomaly.all():
            tree = DecisionTreeClassifier(
                criterion="entropy", class_weight="balanced", ccp_alpha=self.ccp_alpha, random_state=self._seed
            )
            self._tree_center = np.median(training.rows, axis=0)
            self._tree_scale = np.abs(training.rows - self._tree_center).mean(axis=0)
            self._tree_scale[self._tree_scale == 0] = 1.0
            self.tree_ = tree.fit(self._standardize_for_tree(training.rows), ~training.is_anomaly)

    def _standardize_for_tree(self, rows: Float64Array) -> Float64Array:
        """Centre and scale `rows`, since in float32 a large offset or a tiny unit would hide their differences."""
        return np.asarray(np.clip((rows - self._tree_center) / self._tree_scale, -_MAX_TREE_INPUT, _MAX_TREE_INPUT))

    def _compute_scores(self, rows: Float64Array) -> Float64Array:
        if self.tree_ is None:
            return self.mixture_.compute_log_density(rows)
        normal_probabilities = self.tree_.predict_proba(self._standardize_for_tree(rows))[:, 1]
        log_odds = logit(np.clip(normal_probabilities, 1 - _MAX_LEAF_PROBABILITY, _MAX_LEAF_PROBABILITY))
        tree_scores = np.asarray(self.offset_ + log_odds)
        if self._uses_published_rule:
            return tree_scores
        return np.asarray(np.minimum(tree_scores, self.mixture_.compute_log_density(rows)))


@dataclass(frozen=True)
class BinEncoder:
    """One-hot encoding into `bin_count` equal-width bins per feature, plus one below `low` and one above `high`."""

    low: Float64Array
    high: Float64Array
    bin_count: int

    def encode(self, rows: Float64Array) -> csr_array:
        """Return a sparse matrix of shape (n_rows, n_features * (bin_count + 2))."""
        ranges = np.where(self.high > self.low, self.high - self.low, 1.0)
        inner_bins = ((np.clip(rows, self.low, self.high) - self.low) / ranges * self.bin_count).astype(np.intp)
        bins = np.minimum(inner_bins, self.bin_count - 1) + 1 + (rows > self.high) - (rows < self.low)
        feature_count, bins_per_feature = rows.shape[1], self.bin_count + 2
        columns = (bins + bins_per_feature * np.arange(feature_count)).ravel()
        row_starts = np.arange(0, len(columns) + 1, feature_count)
        shape = len(rows), feature_count * bins_per_feature
        return csr_array((np.ones(len(columns)), columns, row_starts), shape=shape)


@dataclass(frozen=True)
class NaiveBayesMixture:
    """A mixture whose components treat the binned features as independent."""

    encoder: BinEncoder
    log_priors: Float64Array  # shape (n_submodels,)
    log_likelihoods: Float64Array  # shape (n_encoded_columns, n_submodels)

    def compute_posterior(self, encoded_rows: csr_array) -> tuple[Float64Array, Float64Array]:
        """Return each row's log probability, and each submodel's responsibility for it."""
        log_joint = np.ascontiguousarray((encoded_rows @ self.log_likelihoods + self.log_priors).T)
        log_maximum = log_joint.max(axis=0)
        joint = np.exp(log_joint - log_maximum)
        total = joint.sum(axis=0)
        return log_maximum + np.log(total), (joint / total).T

    def compute_log_density(self, rows: Float64Array) -> Float64Array:
        """Return each row's log probability."""
        return self.compute_posterior(self.encoder.encode(rows))[0]


def _run_em(
    rows: Float64Array, responsibilities: Float64Array, bin_count: int, max_iter: int, tol: float
) -> tuple[NaiveBayesMixture, list[float]]:
    """Fit a mixture from initial `responsibilities`, and return it with the objective after each iteration.

    The objective is the log likelihood plus the log prior that add-one smoothing implies, per row.
    """
    encoder = BinEncoder(rows.min(axis=0), rows.max(axis=0), bin_count)
    encoded_rows = encoder.encode(rows)
    transposed = encoded_rows.T
    objectives: list[float] = []
    for _ in range(max_iter):
        sizes = responsibilities.sum(axis=0)
        priors = (sizes + 1) / (len(rows) + len(sizes))
        likelihoods = (transposed @ responsibilities + 1) / (sizes + bin_count + 2)
        mixture = NaiveBayesMixture(encoder, np.log(priors), np.log(likelihoods))
        log_densities, responsibilities = mixture.compute_posterior(encoded_rows)
        objective = log_densities.sum() + mixture.log_priors.sum() + mixture.log_likelihoods.sum()
        objectives.append(float(objective) / len(rows))
        if _has_converged(objectives, tol):
            break
    return mixture, objectives


def _has_converged(objectives: list[float], tol: float) -> bool:
    return len(objectives) > 1 and objectives[-1] - objectives[-2] <= tol
