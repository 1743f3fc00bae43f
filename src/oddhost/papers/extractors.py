"""The feature extractors that the UFKLDA article compares."""

from typing import Any

from sklearn.decomposition import PCA

from oddhost.estimators import UFKLDA, UFLDA, KernelICA


def build_extractors(cluster_count: int, feature_count: int, seed: int) -> dict[str, Any]:
    """Return an unfitted transformer for each method, by the name that the tables show."""
    return {
        "PCA": PCA(feature_count, random_state=seed),
        "UFLDA": UFLDA(cluster_count, feature_count, random_state=seed),
        "KICA": KernelICA(feature_count, random_state=seed),
        "UFKLDA, published": UFKLDA(cluster_count, feature_count, objective="published", n_init=1, random_state=seed),
        "UFKLDA": UFKLDA(cluster_count, feature_count, random_state=seed),
    }


EXTRACTOR_NAMES = list(build_extractors(2, 1, 0))
