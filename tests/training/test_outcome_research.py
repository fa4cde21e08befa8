"""The fastai interface and the user's estimators, for targets and label tables."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
import torch
from fastai.interpret import ClassificationInterpretation, Interpretation
from fastai.losses import MSELossFlat
from fastai.metrics import mae
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

import clickheat
from clickheat import ClickheatError

matplotlib.use("agg")

SMALL_BUDGETS = clickheat.Hyperparameters(max_moments=2000, epoch_flops=2e9, held_out_flops=4e9)


def make_dataloaders(events, **options):
    return clickheat.dataloaders(events, bs=32, hyperparameters=SMALL_BUDGETS, **options)


def make_network(dls, output_count):
    torch.manual_seed(0)
    cell_count = dls.one_batch()[0][0].numel()
    return nn.Sequential(nn.Flatten(), nn.Linear(cell_count, 8), nn.GELU(), nn.Linear(8, output_count))


def get_first_title(plot_function):
    plot_function()
    title = plt.gcf().axes[0].get_title()
    plt.close()
    return title


@pytest.fixture(scope="module")
def amount_dls(amount_case, tmp_path_factory):
    dls = make_dataloaders(amount_case.events, **amount_case.options)
    dls.path = tmp_path_factory.mktemp("learner")
    return dls


@pytest.fixture(scope="module")
def amount_learn(amount_dls):
    learn = clickheat.learner(amount_dls, make_network(amount_dls, 1), metrics=mae)
    assert 0 < learn.lr_find(num_it=30, show_plot=False).valley < 10
    learn.fit_one_cycle(1, 3e-3)
    return learn


def test_amount_predictions_losses_and_metrics_are_in_the_unit_of_the_labels(amount_dls, amount_learn):
    predictions, labels, losses = (tensor.numpy() for tensor in amount_learn.get_preds(with_loss=True))
    objective = amount_dls.data.examples.objective
    assert not hasattr(amount_dls, "vocab")
    assert labels.tolist() == amount_dls.valid.items["label"].tolist()
    assert predictions.mean() == pytest.approx(labels.mean(), rel=0.3)
    np.testing.assert_allclose(losses, objective.compute_losses(labels, predictions), atol=1e-4)
    single_moment_dl = amount_dls.test_dl(amount_dls.valid.items.head(1))
    np.testing.assert_allclose(amount_learn.get_preds(dl=single_moment_dl)[0], predictions[:1], rtol=1e-4)
    assert amount_learn.validate()[1] == pytest.approx(np.abs(predictions - labels).mean(), rel=1e-4)


def test_amount_plots_show_label_and_prediction(amount_dls, amount_learn):
    predictions, labels, losses = amount_learn.get_preds(with_loss=True)
    interpretation = Interpretation.from_learner(amount_learn)
    index = losses.argmax()
    assert get_first_title(lambda: amount_dls.valid.show_batch(max_n=1)) == f"{labels[0]:g}"
    results_title = get_first_title(lambda: amount_learn.show_results(max_n=1, shuffle=False))
    assert results_title == f"predicted {predictions[0]:.4g}, actual {labels[0]:g}"
    loss_title = get_first_title(lambda: interpretation.plot_top_losses(1))
    assert loss_title.endswith(f"actual {labels[index]:g}, loss {losses[index]:.2f}")


def test_compare_accepts_learner_and_regressor_for_amounts(amount_dls, amount_learn):
    estimators = {"mine": amount_learn, "linear": Ridge(100)}
    metrics = clickheat.compare(amount_dls, "logistic", estimators=estimators)
    assert set(metrics.index) == {"base-rate", "logistic", "xgb-rfm", "mine", "linear"}
    assert metrics.loc[list(estimators), "skill"].min() > 0.08
    with pytest.raises(ClickheatError, match="need a regressor"):
        clickheat.compare(amount_dls, "logistic", estimators={"mine": LogisticRegression()})
    with pytest.raises(ClickheatError, match=r"nn.Linear\(..., 1\)"):
        clickheat.learner(amount_dls, make_network(amount_dls, 2))


def test_resnet_learns_signed_amounts_with_custom_loss_and_becomes_a_run(signed_label_case):
    dls = make_dataloaders(signed_label_case.events, layout="classic", **signed_label_case.options)
    learn = clickheat.learner(dls, "resnet18", loss_func=MSELossFlat())
    learn.fit(1)
    predictions, labels = learn.get_preds()
    assert learn.validate()[0] == pytest.approx(((predictions - labels) ** 2).mean().item(), rel=1e-4)
    run = clickheat.from_learner(learn)
    logits = run.model.predict_logits(learn.dls.valid_ds.examples)
    np.testing.assert_allclose(run.task.objective.to_predictions(logits), predictions, atol=0.01)


def test_class_plots_show_event_names_as_text(course_events):
    events = course_events.with_columns(event="$" + pl.col("event"))
    dls = make_dataloaders(events, target="any($pass_quiz, $fail_quiz)", horizon="7d")
    assert list(dls.vocab) == ["no $pass_quiz or $fail_quiz", "$pass_quiz or $fail_quiz"]
    assert list(dls.valid.items) == ["user", "time", "label"]
    interpretation = ClassificationInterpretation.from_learner(clickheat.learner(dls))
    assert r"\$pass_quiz or \$fail_quiz" in get_first_title(lambda: interpretation.plot_top_losses(1))
