"""Select between the two models in a directory written by `run`: the main model, and the daily model inside it."""

from pathlib import Path

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.inference.run import Run, load_daily_model, resolve_run
from clickheat.inference.storage import read_daily_model_record
from clickheat.tasks.daily_conversion import DailyConversion


def load_daily_run(run: Run | str | Path) -> Run:
    """Return the daily model of `run`, which may be `run` itself. Raise ClickheatError if there is none."""
    daily_run = _load_attached_daily_model(run) or resolve_run(run)
    if daily_run.task.is_session_level:
        raise ClickheatError(
            f"This run was trained on {daily_run.task.name} moments: it says whether a session will convert, "
            "not who will in the coming days. Train for that with `clickheat train EVENTS --moments daily "
            "--horizon 7d --out RUN`, or give the directory of a `clickheat run` that wrote audience.csv."
        )
    return daily_run


def select_embedding_run(run: Run | str | Path, task_name: str | None = None) -> Run:
    """Return the model of `run` whose task is `task_name`, for computing embeddings. The default is the daily one."""
    if task_name in (None, DailyConversion.name):
        daily_run = _load_attached_daily_model(run)
        if daily_run and (task_name or daily_run.model.has_embeddings):
            daily_run.model.require_embeddings()
            return daily_run

    main_run = resolve_run(run)
    main_run.model.require_embeddings()
    if task_name not in (None, main_run.task.name):
        raise ClickheatError(f"This run has no network for {task_name!r} moments. Leave --moments out, or train one.")
    if task_name is None and main_run.daily_model:
        log.warning(
            f"This run has no daily network, which takes more days of events. Using its {main_run.task.name} one."
        )
    return main_run


def _load_attached_daily_model(run: Run | str | Path) -> Run | None:
    """Return the daily model that the model.json of `run` refers to. Given a path, the main model is not loaded."""
    if isinstance(run, Run):
        return load_daily_model(run.directory, run.daily_model) if run.directory else None
    directory = Path(run).expanduser()
    return load_daily_model(directory, read_daily_model_record(directory))
