"""The commands of the tutorial in docs/tasks.md produce the churn list that it describes."""

import re
import shlex
from pathlib import Path

import polars as pl

PAGE_PATH = Path(__file__).parents[1] / "docs" / "tasks.md"


def test_tutorial_commands_write_churn_list(invoke_command, tmp_path, monkeypatch):
    page = PAGE_PATH.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for command in re.findall(r"^\$ clickheat (.*)", page, re.MULTILINE):
        invoke_command(*shlex.split(command))

    labels = pl.read_csv("labels.csv")
    audience = pl.read_csv("churn.csv")
    assert f"Wrote {len(labels):,} labels" in page
    assert len(audience) + len(pl.read_csv("churn.control.csv")) == 100
    assert audience["probability"].min() > labels["label"].mean()
    assert audience["reason"].str.contains("no event for").any()
