"""Fit weighted k-means on the principal components of user embeddings."""

from typing import NamedTuple

import numpy as np

from clickheat.core.errors import ClickheatError
from clickheat.core.metrics import logit
from clickheat.core.objectives import Objective

PCA_COMPONENT_COUNT = 16
# Fewer segments separate little more than active from inactive users, and more are too many to act on.
CANDIDATE_SEGMENT_COUNTS = range(5, 9)
KMEANS_RESTART_COUNT = 4
LOGIT_AXIS_SCALE = 3  # standard deviation along the logit axis, relative to that of all components together
SILHOUETTE_SAMPLE_SIZE = 3000  # users
DISTINCT_EMBEDDING_DECIMALS = 4  # embeddings that are equal to this many decimals count as duplicates


class Clustering(NamedTuple):
    """A linear projection of embeddings, and k-means centroids in the projected space."""

    mean: np.ndarray  # (dimensions,)
    axes: np.ndarray  # (axes, dimensions): the principal components, then the logit axis if there is one
    centroids: np.ndarray  # (clusters, axes), in descending order of mean prediction
    silhouettes: dict[int, float]  # by candidate segment count; empty if the count was specified


def fit_clustering(
    embeddings: np.ndarray,
    probabilities: np.ndarray,
    segment_count: int | None = None,
    has_lapsed_segment: bool = False,
) -> Clustering:
    """Cluster `embeddings` into `segment_count` segments, or by default into the count with the best silhouette.

    Users with high conversion `probabilities` get larger weights, because otherwise every cluster would describe users
    who bounce. `has_lapsed_segment` is for a daily network: it reserves one segment for the lapsed users, who are not
    in `embeddings`, and adds an axis that separates users by their log odds of conversion.
    """
    weights = probabilities + probabilities.mean()
    logits = logit(probabilities) if has_lapsed_segment else None
    return _fit_weighted_clustering(embeddings, probabilities, weights, logits, segment_count, has_lapsed_segment)


def fit_outcome_clustering(
    embeddings: np.ndarray,
    predictions: np.ndarray,
    objective: Objective,
    segment_count: int | None = None,
    has_lapsed_segment: bool = False,
) -> Clustering:
    """Cluster `embeddings` as `fit_clustering` does, for the `predictions` of any outcome.

    The rare users may be at either end, so a weight grows with the distance from the median prediction.
    """
    deviations = np.abs(predictions - np.median(predictions)) if len(predictions) else predictions
    weights = deviations + deviations.mean() if deviations.any() else np.ones(len(predictions))
    logits = objective.to_logits(predictions)
    return _fit_weighted_clustering(embeddings, predictions, weights, logits, segment_count, has_lapsed_segment)


def _fit_weighted_clustering(
    embeddings: np.ndarray,
    predictions: np.ndarray,
    weights: np.ndarray,
    logits: np.ndarray | None,
    segment_count: int | None,
    has_lapsed_segment: bool,
) -> Clustering:
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    reserved_count = int(has_lapsed_segment)
    candidate_counts = _list_feasible_counts(embeddings, segment_count, reserved_count)
    mean, axes = _fit_projection(embeddings, logits)
    points = (embeddings - mean) @ axes.T
    models = {}
    for candidate_count in candidate_counts:
        model = KMeans(candidate_count - reserved_count, n_init=KMEANS_RESTART_COUNT, random_state=0)
        models[candidate_count] = model.fit(points, sample_weight=weights)

    silhouettes = {}
    if not segment_count:
        sample_size = min(len(points), SILHOUETTE_SAMPLE_SIZE)
        rows = np.random.default_rng(0).choice(len(points), sample_size, replace=False, p=weights / weights.sum())
        for candidate_count, model in models.items():
            silhouettes[candidate_count] = float(silhouette_score(points[rows], model.labels_[rows]))
        segment_count = max(silhouettes, key=silhouettes.__getitem__)

    best_model = models[segment_count]
    mean_predictions = np.bincount(best_model.labels_, predictions) / np.bincount(best_model.labels_)
    cluster_order = np.argsort(-mean_predictions, kind="stable")
    return Clustering(mean, axes, best_model.cluster_centers_[cluster_order], silhouettes)


def _list_feasible_counts(embeddings: np.ndarray, segment_count: int | None, reserved_count: int) -> list[int]:
    """Return the segment counts to try: those with fewer clusters than there are distinct `embeddings`."""
    distinct_count = len(np.unique(embeddings.round(DISTINCT_EMBEDDING_DECIMALS), axis=0))
    requested_counts = [segment_count] if segment_count else list(CANDIDATE_SEGMENT_COUNTS)
    feasible_counts = [count for count in requested_counts if count - reserved_count < distinct_count]
    if not feasible_counts:
        raise ClickheatError(
            f"The users have {distinct_count} distinct embeddings, too few for {requested_counts[0]} segments. "
            "Pass more events, or a smaller --k."
        )
    return feasible_counts


def _fit_projection(embeddings: np.ndarray, logits: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `embeddings`, and the axes onto which they are projected. `logits` add a last axis."""
    from sklearn.decomposition import PCA

    component_count = min(PCA_COMPONENT_COUNT, *embeddings.shape)
    pca = PCA(component_count, svd_solver="covariance_eigh").fit(embeddings.astype(np.float64))
    axes = pca.components_
    if logits is not None:
        direction = _fit_logit_direction(pca.transform(embeddings), logits)
        axes = np.vstack([axes, direction @ axes])
    return pca.mean_, axes


def _fit_logit_direction(points: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the direction in which the `logits` of the centered `points` increase, scaled by LOGIT_AXIS_SCALE."""
    direction = np.linalg.lstsq(points, logits - logits.mean(), rcond=1e-6)[0]
    total_std = np.sqrt(points.var(0).sum())
    projected_std = (points @ direction).std() or 1
    return direction * LOGIT_AXIS_SCALE * total_std / projected_std
