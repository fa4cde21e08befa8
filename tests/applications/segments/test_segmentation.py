"""Fitting a segmentation to synthetic embeddings."""

import numpy as np

from clickheat.applications.segments.outcomes import WEEK
from clickheat.applications.segments.segmentation import Segmentation
from clickheat.training.clustering import fit_clustering


def test_silhouette_recovers_cluster_count_and_highest_probability_is_first():
    rng = np.random.default_rng(0)
    true_clusters = rng.integers(5, size=600)
    true_centroids = 10 * rng.normal(size=(5, 20))
    embeddings = true_centroids[true_clusters] + rng.normal(size=(600, 20))
    clustering = fit_clustering(embeddings, np.where(true_clusters == 3, 0.3, 0.2))
    segmentation = Segmentation.from_clustering(clustering, run_fingerprint="")
    segment_numbers, _ = segmentation.assign_embeddings(embeddings)
    assert segmentation.segment_count == 5
    assert len(set(zip(true_clusters, segment_numbers, strict=True))) == 5
    assert (segment_numbers[true_clusters == 3] == 1).all()


def test_probability_weights_separate_small_high_probability_cluster():
    high_probability_mask = np.arange(1000) < 10
    embeddings = np.random.default_rng(0).normal(size=(1000, 2)) + np.outer(high_probability_mask, [0, 8])
    clustering = fit_clustering(embeddings, np.where(high_probability_mask, 0.6, 0.001), segment_count=2)
    segment_numbers, _ = Segmentation.from_clustering(clustering, run_fingerprint="").assign_embeddings(embeddings)
    assert ((segment_numbers == 1) == high_probability_mask).all()


def test_log_odds_axis_separates_users_on_low_variance_dimension():
    high_probability_mask = np.arange(400) < 200
    embeddings = np.column_stack([np.random.default_rng(0).normal(0, 10, 400), high_probability_mask])
    probabilities = np.where(high_probability_mask, 0.2, 0.02)
    clustering = fit_clustering(embeddings, probabilities, segment_count=3, has_lapsed_segment=True)
    segmentation = Segmentation.from_clustering(clustering, run_fingerprint="", lapsed_after_us=WEEK)
    segment_numbers, _ = segmentation.assign_embeddings(embeddings)
    assert (segment_numbers == np.where(high_probability_mask, 1, 2)).all()
