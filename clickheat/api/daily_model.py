"""Train the second model of `run`: the daily one, from which the audience and the segments are built."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from threadpoolctl import threadpool_limits

from clickheat.applications.campaigns.summary import MissingAudience
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log, run_in_background
from clickheat.core.threads import THREAD_COUNT
from clickheat.dataset.loader import DatasetLoader
from clickheat.dataset.settings import get_task
from clickheat.inference.build import build_run
from clickheat.inference.run import Run
from clickheat.tasks.daily_conversion import DailyConversion
from clickheat.training.fit import BLEND_NAME, import_trainers
from clickheat.training.hyperparameters import Hyperparameters

MAX_CONCURRENT_EVENT_COUNT = 1_500_000  # two datasets of this size need no more memory than the largest single one
THREADS_PER_MODEL = max(THREAD_COUNT // 2, 1)

type DailyTrainingResult = Run | MissingAudience | None


@contextmanager
def start_daily_training(
    loader: DatasetLoader, hyperparameters: Hyperparameters | None
) -> Iterator[Callable[[], DailyTrainingResult]]:
    """Yield a function that returns the daily model, or None if the main model is already a daily one.

    If memory allows, the daily model trains in the background, and each of the two models gets half of the cores.
    """
    train_model = partial(train_daily_model, loader, hyperparameters)
    if not get_task(loader.settings).is_session_level:
        yield lambda: None
    elif loader.shards.event_count > MAX_CONCURRENT_EVENT_COUNT:
        yield train_model
    else:
        import_trainers(["svm", "xgb"])  # two threads must not enter SciPy's circular imports at once
        with (
            threadpool_limits(THREADS_PER_MODEL, "blas"),
            run_in_background(_limit_xgboost_threads()(train_model)) as wait_for_model,
            _limit_xgboost_threads(),
        ):
            yield wait_for_model


def train_daily_model(loader: DatasetLoader, hyperparameters: Hyperparameters | None) -> Run | MissingAudience:
    """Train and refit a daily blend. If that fails, return the reason instead."""
    log.info("Training the daily model, for the audience and the segments")
    settings = replace(loader.settings, moments=DailyConversion.name, test_from=None)

    def train_model() -> Run:
        dataset = loader.load_custom_dataset(settings, with_test_split=False)
        result = build_run(
            dataset, [BLEND_NAME], selected_model=BLEND_NAME, refit=True, hyperparameters=hyperparameters
        )
        return result.final_run

    return run_optional_stage(train_model)


def run_optional_stage[T](stage: Callable[[], T]) -> T | MissingAudience:
    """Return the result of a `stage` that only the audience needs, or log and return the reason for its failure."""
    try:
        return stage()
    except CancelledError:
        raise
    except Exception as error:
        is_expected = isinstance(error, ClickheatError)
        cause = str(error) if is_expected else f"The daily model failed with {type(error).__name__}: {error}"
        reason = f"No audience was drawn. {cause}"
        log.warning(reason, exc_info=not is_expected)
        return MissingAudience(reason)


@contextmanager
def _limit_xgboost_threads() -> Iterator[None]:
    """Limit XGBoost to THREADS_PER_MODEL. The limit applies only to the calling thread."""
    from clickheat.models.xgboost_import import xgboost

    with xgboost.config_context(nthread=THREADS_PER_MODEL):
        yield
