"""A run's embeddings as a scikit-learn transformer."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.side_tables import read_moments
from clickheat.inference.model_selection import select_embedding_run
from clickheat.inference.run import Run

OUTPUT_CONFIG_ATTRIBUTE = "_sklearn_output_config"  # where `set_output` stores its setting


class HeatmapEmbedder(TransformerMixin, BaseEstimator):
    """Transform a frame of moments (`user`, `time`) into the embeddings of `run`, from the `events` up to each moment.

    The network is already trained, so `fit` learns nothing. To transform later moments, pass newer `events` to
    `set_params`. If `run` is an output directory of `clickheat run`, its daily network is used, unless
    `moments="click"`.
    """

    def __init__(self, run: Run | str | Path, events: Source, moments: str | None = None) -> None:
        self.run = run
        self.events = events
        self.moments = moments

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted clone that shares `run` and `events`, which are large and never modified."""
        clone = type(self)(self.run, self.events, self.moments)
        if OUTPUT_CONFIG_ATTRIBUTE in vars(self):
            setattr(clone, OUTPUT_CONFIG_ATTRIBUTE, dict(getattr(self, OUTPUT_CONFIG_ATTRIBUTE)))
        return clone

    def fit(self, X: Source, y: Any = None) -> Self:
        """Record the embedding size. If `y` is given, warn about moments of `X` within the run's training period."""
        run = self._load_run()
        moments = read_moments(X, run.plan)
        if y is not None:
            overlap_count = (moments["time"].to_physical() <= run.period[1]).sum()
            if overlap_count:
                log.warning(
                    f"{overlap_count:,} of these moments are within the run's training period. The network may have "
                    "learned their labels, which inflates validation scores: evaluate the pipeline on later moments."
                )
        first_embedding = run.embed(self.events, moments.head(1))
        self.dimensions_ = first_embedding.shape[1] - 2  # all columns except `user` and `time`
        return self

    def transform(self, X: Source) -> np.ndarray:
        """Return the embeddings of the moments in `X`, with shape (moments, dimensions)."""
        check_is_fitted(self)
        run = self._load_run()
        return run.model.compute_embeddings(run.load_examples(self.events, X))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the output column names: e0, e1 and so on."""
        check_is_fitted(self)
        return np.array([f"e{index}" for index in range(self.dimensions_)], object)

    def _load_run(self) -> Run:
        return select_embedding_run(self.run, self.moments)
