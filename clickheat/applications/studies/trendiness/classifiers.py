"""All model fitting of the trendiness study: the paper's four classifiers, and the CNN that they are compared with."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from clickheat.core.configuration import Settings
from clickheat.dataset.dataset import build_dataset
from clickheat.dataset.user_sampling import TrainingSample
from clickheat.models.base import predict_logits_with_progress
from clickheat.models.xgboost_import import xgboost
from clickheat.training.fit import fit_models

CATEGORICAL_COLUMN_INDICES = [0, 1]  # month and weekday

# Probabilities are rounded for reproducibility: a random forest's threads sum its trees in a nondeterministic order.
PROBABILITY_DECIMALS = 9


def _build_logistic_regression(seed: int) -> Any:
    """Return a pipeline that one-hot encodes the categorical columns, and standardizes the arcsinh of the others."""
    numeric_transformer = make_pipeline(FunctionTransformer(np.arcsinh), StandardScaler())
    categorical_transformer = OneHotEncoder(handle_unknown="ignore")
    preprocessor = make_column_transformer(
        (categorical_transformer, CATEGORICAL_COLUMN_INDICES), remainder=numeric_transformer
    )
    return make_pipeline(preprocessor, LogisticRegression(max_iter=1000, random_state=seed))


# Maps a name to a factory that takes a seed. The paper specifies no hyperparameters, so the library defaults apply.
CLASSIFIERS: dict[str, Callable[[int], Any]] = {
    "logistic regression": _build_logistic_regression,
    "random forest": lambda seed: RandomForestClassifier(random_state=seed, n_jobs=-1),
    "histogram boosting": lambda seed: HistGradientBoostingClassifier(random_state=seed),
    "XGBoost": lambda seed: xgboost.XGBClassifier(random_state=seed),
}


def fit_predict_classifier(
    classifier_name: str, seed: int, columns: tuple[str, ...], train_table: pl.DataFrame, test_table: pl.DataFrame
) -> np.ndarray:
    """Fit a classifier on `columns` of `train_table`, and return its conversion probabilities for `test_table`."""
    train_features = train_table.select(columns).cast(pl.Float32)
    classifier = CLASSIFIERS[classifier_name](seed).fit(train_features.to_numpy(), train_table["label"].to_numpy())

    # Most sessions have one click and identical features, so each distinct row is predicted only once.
    test_features = test_table.select(columns).cast(pl.Float32)
    distinct_features = test_features.unique(maintain_order=True)
    probabilities = classifier.predict_proba(distinct_features.to_numpy())[:, 1]
    predictions = distinct_features.with_columns(score=probabilities.round(PROBABILITY_DECIMALS))
    return test_features.join(predictions, on=columns, how="left", maintain_order="left")["score"].to_numpy()


def fit_predict_cnn(sample: TrainingSample, settings: Settings, moments: pl.DataFrame) -> np.ndarray:
    """Fit the CNN as `compare` does, on all training-period clicks of `sample`, and return its logits for `moments`."""
    dataset = build_dataset(sample, settings)
    model = fit_models(dataset, ["cnn"])["cnn"].model

    key_columns = ["user_index", "time"]
    distinct_moments = moments.select(key_columns).unique(maintain_order=True)
    user_indices = distinct_moments["user_index"].to_numpy()
    moment_times = distinct_moments["time"].to_physical().to_numpy()
    examples = dataset.examples.replace_moments(user_indices, moment_times)
    predictions = distinct_moments.with_columns(score=predict_logits_with_progress(model, examples, "Testing cnn"))
    return moments.join(predictions, on=key_columns, how="left", maintain_order="left")["score"].to_numpy()
