"""The uplift estimate of `evaluate --audience`."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import clickheat
from clickheat.cli import app
from tests.applications.campaigns.helpers import make_events


def test_uplift_counts_purchases_on_any_device_within_horizon(audience_run_directory, tmp_path):
    audience_path = tmp_path / "list.csv"
    page_views = make_events(*((f"u{index}", f"+49{index:04}", 0.5, "pageload") for index in range(3000)))
    audience = clickheat.audience(audience_run_directory, page_views, out=audience_path, control=0.3)
    mailed_accounts = audience["account"].tolist()
    control_accounts = sorted(set(page_views["account"]) - set(mailed_accounts))

    buyer_accounts = mailed_accounts[:210] + control_accounts[:45]
    purchases_in_horizon = [(f"new{account_id}", account_id, -2, "purchase") for account_id in buyer_accounts]
    purchases_after_horizon = [(f"new{account_id}", account_id, -8, "purchase") for account_id in control_accounts]
    campaign_events = make_events(("early", None, -0.01, "pageload"), *purchases_in_horizon, *purchases_after_horizon)
    events_path = tmp_path / "campaign.parquet"
    campaign_events.write_parquet(events_path)

    arguments = ["evaluate", str(audience_run_directory), str(events_path), "--audience", str(audience_path)]
    assert "raised conversions" in CliRunner().invoke(app, arguments).stdout
    *groups, difference = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["groups"]
    expected_counts = [(len(mailed_accounts), 210), (len(control_accounts), 45)]
    assert [(group["people"], group["buyers"]) for group in groups] == expected_counts
    assert difference["rate"] == pytest.approx(210 / len(mailed_accounts) - 45 / len(control_accounts))
    standard_error = np.sqrt(sum(group["rate"] * (1 - group["rate"]) / group["people"] for group in groups))
    expected_interval = difference["rate"] + np.array([-1.96, 1.96]) * standard_error
    assert [difference["low"], difference["high"]] == pytest.approx(expected_interval, abs=0.002)

    (tmp_path / "list.control.csv").unlink()
    with pytest.raises(clickheat.ClickheatError, match="is missing"):
        clickheat.evaluate(audience_run_directory, campaign_events, audience=audience_path)
