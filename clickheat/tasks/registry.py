"""Create the task that `--moments`, `--target` or `--labels` states, and restore a fitted one.

>>> make_task("daily", horizon="3d").description
'a midnight, at which we ask whether a recent visitor will convert within 3d'
"""

from dataclasses import replace
from typing import Any

from clickheat.core.configuration import DEFAULT_HORIZON
from clickheat.core.durations import DAY, parse_duration
from clickheat.core.errors import ClickheatError
from clickheat.core.objectives import Objective
from clickheat.tasks.daily_conversion import DailyConversion
from clickheat.tasks.label_task import LabelTask
from clickheat.tasks.outcome_task import OutcomeTask
from clickheat.tasks.session_conversion import FirstClickConversion, LastClickConversion, SessionConversion
from clickheat.tasks.task import Task


def make_task(name: str, horizon: str | None = None, lookback: int = 7 * DAY) -> Task:
    """Return the conversion task called `name`. Only the daily task uses `horizon` and `lookback`."""
    tasks = [
        SessionConversion(),
        FirstClickConversion(),
        DailyConversion(parse_duration(horizon or DEFAULT_HORIZON), lookback),
        LastClickConversion(),
    ]
    task_by_name = {task.name: task for task in tasks}
    if name not in task_by_name:
        raise ClickheatError(f"--moments cannot be {name!r}. Choose from {', '.join(task_by_name)}.")
    return task_by_name[name]


def restore_task(task: Task, json_data: dict[str, Any] | None) -> Task:
    """Return the fitted task, given the result of its `to_json` and the `task` that its stored options state."""
    if json_data is None:
        return task
    return replace(
        task if isinstance(task, OutcomeTask) else LabelTask(),  # stored options omit --labels
        horizon=json_data["horizon_us"],
        lookback=json_data["lookback_us"],
        objective=Objective.from_json(json_data["objective"]),
        bin_edges=tuple(json_data["bin_edges_us"]),
        is_asked_at_events=json_data["is_asked_at_events"],
        first_event_delay=json_data.get("first_event_delay_us"),
        midnight_offset=json_data.get("midnight_offset_us", 0),
        has_inactive_moments=json_data.get("has_inactive_moments", False),
    )
