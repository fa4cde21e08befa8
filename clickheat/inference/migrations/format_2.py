"""Convert format 2, which version 0.2.0 wrote, to format 3."""

from pathlib import Path
from typing import Any

from clickheat.data.ingest.parsing.times import MAX_EARLY_TIME_US


def convert_description(description: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the format 3 equivalent of the model.json in `directory`, which contains `description`.

    Format 2 did not record the daily model, so it is inferred from the files in `directory`. It read relative
    times as times from 1970, and a run that was trained on them continues to do so.
    """
    daily_model: dict[str, str | None] | None = None
    is_session_model = description["settings"]["moments"] != "daily"
    if (directory / "daily" / "model.json").exists():
        daily_model = {"directory": "daily"}
    elif is_session_model and (directory / "findings.csv").exists():  # only `run` wrote this file
        daily_model = {"directory": None}
    plan = description["plan"]
    if plan.get("learned") and description["trained_until_us"] < MAX_EARLY_TIME_US:
        plan = plan | {"learned": plan["learned"] | {"has_relative_times": True}}
    return description | {"format_version": 3, "task": None, "daily_model": daily_model, "plan": plan}
