import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import clickheat
from clickheat.cli import app
from clickheat.data.simulator.shop import simulate_events

SHOP = simulate_events(users=800, days=10).select("user", "time", "event")
PURCHASES = SHOP.filter(event="purchase")

EVENTS_BY_WARNING = {
    "2024-03-07 to 2024-03-08": SHOP.filter(~pl.col("time").dt.day().is_in([7, 8])),
    "One id, 'till'": pl.concat([SHOP, SHOP.head(1500).with_columns(user=pl.lit("till"))]),
    "with a purchase: 'paid'": pl.concat([SHOP, PURCHASES.with_columns(event=pl.lit("paid"))]),
    "Give --conversion one of 'product_view'": SHOP.filter(pl.col("event") != "purchase"),
    "Every time is midnight": SHOP.with_columns(pl.col("time").dt.date()),
    "could not be used": pl.concat([SHOP, SHOP.with_columns(user=pl.lit("null"))]),
    "e-mail addresses": SHOP.with_columns(pl.col("user") + "@example.com"),
}


@pytest.fixture
def data_directory():
    if not os.environ.get("CLICKHEAT_DATA"):
        pytest.skip("CLICKHEAT_DATA is not set; see data/README.md")
    return Path(os.environ["CLICKHEAT_DATA"])


def test_summary_counts_events_users_sessions_and_conversions():
    start_time = datetime(2025, 3, 14, 9, 0, 0, 900_000, tzinfo=UTC)
    rows = [("a", 0, "view"), ("a", 1, "buy"), ("a", 1, "buy"), ("a", 40, "view"), ("b", 5, "view"), ("", 6, "buy")]
    records = [
        {"user": user, "time": start_time + timedelta(minutes=minutes), "event": event} for user, minutes, event in rows
    ]
    summary = clickheat.inspect(pl.DataFrame(records))
    counts = [summary[key] for key in ("events", "users", "sessions", "conversions", "conversion_rate", "skipped")]
    assert counts == [5, 2, 3, 2, 1 / 3, 1]
    assert summary["first"] == "2025-03-14T09:00:00Z"
    assert summary["last"] == "2025-03-14T09:40:00Z"
    assert summary["event_names"][1] == {"name": "buy", "role": "purchase", "count": 2}


def test_valid_events_have_no_warnings():
    assert clickheat.inspect(SHOP)["warnings"] == []


@pytest.mark.parametrize(("expected_text", "events"), EVENTS_BY_WARNING.items(), ids=EVENTS_BY_WARNING)
def test_defective_events_have_the_expected_warning(expected_text, events):
    assert any(expected_text in warning for warning in clickheat.inspect(events)["warnings"])


def test_text_output_lists_every_role_and_removes_addresses_and_control_characters(tmp_path):
    noise_events = SHOP.head(3000).with_columns(
        user=pl.lit("ada@example.com"), event=pl.format("e\x1b{}", pl.int_range(3000) % 60)
    )
    pl.concat([SHOP.head(1000), noise_events]).write_csv(tmp_path / "shop.csv")
    output = CliRunner().invoke(app, ["inspect", str(tmp_path / "shop.csv")]).stdout
    assert "purchase  purchase" in output
    assert "rarer names" in output
    assert "One id, '[e-mail]'" in output
    assert "ada@" not in output
    assert "\x1b" not in output


def test_inspect_command_prints_json_or_exits_with_code_2(tmp_path):
    def run_command(*arguments):
        command = [sys.executable, "-m", "clickheat", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run_command("simulate", "--out", "shop.csv", "--users", "30").returncode == 0
    assert json.loads(run_command("inspect", "shop.csv", "--json").stdout)["users"] == 30
    failed_process = run_command("inspect", "absent.csv", "--json")
    assert failed_process.returncode == 2
    assert failed_process.stdout == ""
    assert "absent.csv does not exist" in failed_process.stderr


@pytest.mark.parametrize(
    ("name", "event_count", "user_count"),
    [("retailrocket", 2_259_942, 1_151_479), ("ga4", 1_111_742, 93_693), ("taobao", 100_001, 983)],
)
def test_public_datasets_are_read_without_options(data_directory, name, event_count, user_count):
    events = clickheat.read([data_directory / name / split for split in ("train", "test")])
    assert events.format == name
    assert len(events.table) == event_count
    assert events.table["user"].n_unique() == user_count
    assert {"view", "cart", "purchase"} <= set(events.roles.values())
