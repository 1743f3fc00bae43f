"""The learning rules of Pannu (2012) that the engine and the estimators share.

They are HAD's rules (section 3.4) for weighting its two models and maintaining its working set, and the active
learning criterion of equation 34. A decision value below 0 means anomalous.
"""

from dataclasses import dataclass, field

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, Int8Array

# The defaults of HAD's parameters `zero_trust` and `full_share`.
DEFAULT_ZERO_TRUST = 0.5
DEFAULT_FULL_SHARE = 0.1


@dataclass
class Credibility:
    """The accuracy of a model's predictions on records that were labelled afterwards.

    Attributes
    ----------
    correct : list of float
        The numbers of correct predictions on normal and on anomalous records.
    attempted : list of float
        The numbers of predictions on normal and on anomalous records.
    """

    correct: list[float] = field(default_factory=lambda: [0.0, 0.0])
    attempted: list[float] = field(default_factory=lambda: [0.0, 0.0])

    def record_prediction(self, anomalous: bool, is_correct: bool) -> None:
        """Count one prediction on a record whose true label is `anomalous`."""
        self.correct[anomalous] += is_correct
        self.attempted[anomalous] += 1

    def compute_score(self, *, balanced: bool = True, zero_trust: float = DEFAULT_ZERO_TRUST) -> float:
        """Return the accuracy, or 0 if it is at most `zero_trust` (equation 57).

        Plain accuracy rewards a model that always predicts "normal", so `balanced` takes the mean of the two classes'
        Laplace-smoothed accuracies.
        """
        if balanced:
            counts = zip(self.correct, self.attempted, strict=True)
            accuracy = sum((correct + 1) / (attempted + 2) for correct, attempted in counts) / 2
        else:
            accuracy = sum(self.correct) / max(sum(self.attempted), 1)
        return accuracy if accuracy > zero_trust else 0.0


def compute_blend_weights(
    svdd_credibility: float, svm_credibility: float, anomaly_fraction: float, full_share: float = DEFAULT_FULL_SHARE
) -> tuple[float, float]:
    """Return the weights of the SVDD's and the SVM's decisions (equation 58).

    The SVM's factor grows with `anomaly_fraction`, the fraction of anomalies in the working set, and reaches its
    maximum of 0.5 at `full_share`.
    """
    svm_factor = min(anomaly_fraction / (2 * full_share), 0.5)
    return (1 - svm_factor) * svdd_credibility, svm_factor * svm_credibility


def select_new_samples(
    anomalous: BoolArray, misclassified: BoolArray, svm_decisions: Float64Array, anomaly_fraction: float
) -> BoolArray:
    """Return a mask of the labelled records that enter the working set.

    These are misclassified records, records inside the SVM's margin, and anomalies while they are in the minority.
    """
    return (anomalous & (anomaly_fraction < 0.5)) | misclassified | (np.abs(svm_decisions) < 1)


def select_retained_samples(
    margins: Float64Array, is_support: BoolArray, max_size: int, depth: float = 0.5
) -> BoolArray:
    """Return a mask of the rows, ordered oldest first, that stay in the working set (equation 59).

    Above `max_size` rows, non-support rows with a margin of at least `depth` times the largest are evicted. The support
    vectors alone can exceed any size, so the oldest rows are evicted next.
    """
    is_retained = np.ones(len(margins), bool)
    if len(margins) > max_size:
        is_retained = is_support | (margins < depth * margins.max())
        is_retained[np.flatnonzero(is_retained)[:-max_size]] = False
    return is_retained


def compute_query_costs(
    decisions: Float64Array, neighbour_labels: Int8Array, closeness_weight: float = 0.5
) -> Float64Array:
    """Rank unlabelled records for active learning (Görnitz et al., as equation 34).

    Parameters
    ----------
    decisions : ndarray of shape (n_records,)
        The decision values.
    neighbour_labels : ndarray of shape (n_records, n_neighbours)
        The labels of each record's neighbours: +1 for normal, -1 for anomalous, 0 for unlabelled.
    closeness_weight : float, default=0.5
        The weight of the distance from the boundary. The neighbours' labels have the remaining weight.

    Returns
    -------
    ndarray of shape (n_records,)
        Lowest for the records that are most worth labelling: those near the boundary, and with anomalous or
        unlabelled neighbours.
    """
    distances = np.abs(decisions)
    relative_distances = distances / max(float(distances.max(initial=0)), 1e-300)
    neighbour_normality = (neighbour_labels.mean(axis=1) + 1) / 2
    return np.asarray(closeness_weight * relative_distances + (1 - closeness_weight) * neighbour_normality)
