"""Print the results of commands, as text or as JSON."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from clickheat.core.formatting import format_amount
from clickheat.core.progress import log

if TYPE_CHECKING:
    import pandas as pd

    from clickheat.inference.run import Run


class ColumnFormat(NamedTuple):
    """How a column is printed. A column with a `number_format` is right-aligned."""

    header: str = ""
    number_format: str = ""  # a format specification, or AMOUNT_FORMAT


MAX_PRINTED_EVENT_NAMES = 40
AMOUNT_FORMAT = "amount"  # selects `format_amount`
# Of these columns, those that a result has are printed.
WEEK_COLUMNS = {
    "period": ColumnFormat(),
    "first_day": ColumnFormat("from"),
    "converting_visitors": ColumnFormat("buyers", ","),
    "positive_users": ColumnFormat("positive", ","),
    "roc_auc": ColumnFormat("ROC-AUC", ".3f"),
    "pr_auc": ColumnFormat("PR-AUC", ".3f"),
    "skill": ColumnFormat("skill", ".3f"),
    "predicted_over_actual": ColumnFormat("pred/actual", ".2f"),
    "verdict": ColumnFormat(),
}
AMOUNT_WEEK_COLUMNS = {
    "period": ColumnFormat(),
    "first_day": ColumnFormat("from"),
    "users": ColumnFormat("users", ","),
    "skill": ColumnFormat("skill", ".3f"),
    "rank_correlation": ColumnFormat("rank corr.", ".3f"),
    "predicted": ColumnFormat("predicted", AMOUNT_FORMAT),
    "actual": ColumnFormat("actual", AMOUNT_FORMAT),
    "verdict": ColumnFormat(),
}
GROUP_COLUMNS = {
    "group": ColumnFormat(),
    "people": ColumnFormat("people", ","),
    "buyers": ColumnFormat("buyers", ",.0f"),
    "positives": ColumnFormat("positive", ",.0f"),
    "rate": ColumnFormat("rate", ".2%"),
    "low": ColumnFormat("95% from", ".2%"),
    "high": ColumnFormat("to", ".2%"),
}
AMOUNT_GROUP_COLUMNS = {
    "group": ColumnFormat(),
    "people": ColumnFormat("people", ","),
    "total": ColumnFormat("total", AMOUNT_FORMAT),
    "mean": ColumnFormat("mean", AMOUNT_FORMAT),
    "low": ColumnFormat("95% from", AMOUNT_FORMAT),
    "high": ColumnFormat("to", AMOUNT_FORMAT),
}


def print_summary(result: "pd.DataFrame", output_path: str | Path) -> None:
    """Print the summary text that is attached to `result`."""
    print(result.attrs["summary"])
    log.info(f"Wrote {output_path}")


def print_metrics(run: "Run", output_path: Path, as_json: bool) -> None:
    """Print the held-out metrics of every model in `run`."""
    from rich.console import Console

    from clickheat.applications.report.comparison import (
        build_metrics_table,
        describe_held_out_labels,
        describe_leads,
        describe_split,
    )
    from clickheat.inference.forecasts import describe_forecasts

    metrics = run.held_out.metrics
    if as_json:
        print(json.dumps(metrics))
    else:
        if not run.task.is_conversion:
            print(_escape_for_terminal(f"The models predict {run.task.outcome_description}."))
            print(_escape_for_terminal(describe_held_out_labels(metrics[run.model.name], run.task)))
            print(describe_split(metrics[run.model.name]))
        Console().print(build_metrics_table(metrics, run.task))
        print(*describe_leads(metrics), *describe_forecasts(metrics[run.model.name]), sep="\n")
    has_output = output_path.expanduser().exists()  # a run is kept if its report fails
    log.info(f"Wrote {output_path if has_output else output_path.parent}")


def print_evaluation(result: "pd.DataFrame", as_json: bool) -> None:
    """Print the result of `evaluate`, which has a row for each week or for each campaign group."""
    import polars as pl

    rows = pl.from_pandas(result).cast({pl.Datetime: pl.Date}).to_dicts()  # restores dates, and None in place of NaN
    has_groups = "group" in result
    outcome = result.attrs.get("outcome")  # absent for a conversion task
    if as_json:
        json_data = {"groups" if has_groups else "periods": rows, "conclusion": result.attrs["summary"]}
        print(json.dumps(json_data | ({"outcome": outcome} if outcome else {}), default=str))
        return
    if has_groups:
        columns = GROUP_COLUMNS if "rate" in result else AMOUNT_GROUP_COLUMNS
    else:
        columns = WEEK_COLUMNS if "roc_auc" in result else AMOUNT_WEEK_COLUMNS
    columns = {name: column for name, column in columns.items() if name in result}
    if "audience" in result:
        columns = {"audience": ColumnFormat()} | columns
    if outcome:
        print(_escape_for_terminal(f"The outcome is {outcome}."))
    _print_table(rows, columns)
    print(result.attrs["summary"])


def _print_table(rows: list[dict[str, Any]], columns: dict[str, ColumnFormat]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None)
    for column in columns.values():
        table.add_column(column.header, justify="right" if column.number_format else "left")
    for row in rows:
        table.add_row(*(_format_value(row[name], column) for name, column in columns.items()))
    Console(markup=False).print(table)


def _format_value(value: Any, column: ColumnFormat) -> str:
    if value is None:
        return ""
    return format_amount(value) if column.number_format == AMOUNT_FORMAT else format(value, column.number_format)


def print_inspection(summary: dict[str, Any], as_json: bool) -> None:
    """Print the result of `inspect`."""
    if as_json:
        print(json.dumps(summary, indent=1))
        return
    for line in _format_inspection(summary):
        print(_escape_for_terminal(line))


def _escape_for_terminal(text: str) -> str:
    """Escape control characters, with which data could manipulate the terminal, and what stdout cannot encode."""
    printable_text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return printable_text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def _format_inspection(summary: dict[str, Any]) -> Iterator[str]:
    yield f"Format       {summary['format']}"
    yield f"Period       {summary['first']} to {summary['last']}"
    yield f"Events       {summary['events']:,}, by {summary['users']:,} users in {summary['sessions']:,} sessions"
    if summary["conversions"]:
        yield f"Conversions  {summary['conversions']:,} events; {summary['conversion_rate']:.2%} of sessions convert"
    else:
        yield "Conversions  none"
    yield f"Attributes   {', '.join(summary['attributes']) or 'none'}"

    yield from ("", "Columns")
    for column, source_field in summary["columns"].items():
        yield f"  {column:<10} {source_field}"

    yield from ("", "Event names")
    entries = summary["event_names"]
    printed_entries = [entry for rank, entry in enumerate(entries) if rank < MAX_PRINTED_EVENT_NAMES or entry["role"]]
    for entry in printed_entries:
        yield f"  {entry['count']:>11,}  {entry['role'] or '':<9} {entry['name']}"
    if len(printed_entries) < len(entries):
        yield f"  and {len(entries) - len(printed_entries):,} rarer names, which --json lists"

    for title, row_counts in (("Rows dropped", summary["set_aside"]), ("Rows changed", summary["changed"])):
        yield from ("", title if row_counts else f"{title}: none")
        for reason, row_count in row_counts.items():
            yield f"  {row_count:>11,}  {reason}"

    for warning in summary["warnings"]:
        yield from ("", f"Warning: {warning}")
