"""Format the loss table as text, for the report and for the figure of the top losses."""

from typing import Any

import polars as pl

from clickheat.applications.explanations.occlusion import format_score
from clickheat.applications.report.page import format_number
from clickheat.tasks.task import Task

HEADERS = {
    "visitor": "visitor",
    "user_type": "user",
    "clicks": "click in visit",
    "last_event": "last event",
    "moments": "moments",
    "share_of_moments": "of all moments",
    "share_of_conversions": "of converting ones",
    "share_of_loss": "of the loss",
    "converted": "converted",
    "actual": "actual",
    "predicted": "predicted",
    "predicted_for_buyers": "predicted for buyers",
    "missed": "worst missed buyers",
}
OUTCOME_HEADERS = HEADERS | {"clicks": "click in session", "missed": "worst underpredictions"}


def format_loss_table(loss_table: pl.DataFrame, task: Task) -> list[list[str]]:
    """Return `loss_table` as rows of strings, starting with a header row."""
    headers = HEADERS if task.is_conversion else OUTCOME_HEADERS
    formatted_rows = [[headers[column] for column in loss_table.columns]]
    for row in loss_table.iter_rows(named=True):
        formatted_rows.append([_format_value(column, value, task) for column, value in row.items()])
    return formatted_rows


def _format_value(column: str, value: Any, task: Task) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return format_number(value)
    if column.startswith("share_"):
        return format_number(value, ".1%")
    return format_number(value, ".2%") if task.objective.is_classification else format_score(value, task.objective)
