"""A daily run and its audience, trained once on the simulated events before `CUTOFF`."""

from dataclasses import replace

import pytest

import clickheat
from clickheat.inference.storage import DailyModelRecord
from tests.applications.campaigns.helpers import train_and_write_audience, truncate_events


@pytest.fixture(scope="session")
def past_events(shop_events):
    return truncate_events(shop_events, hours_after_cutoff=0)


@pytest.fixture(scope="session")
def default_audience_output(past_events, tmp_path_factory):
    """A run directory that contains `daily/` and `audience.csv`, and the summary of that audience."""
    output_directory = tmp_path_factory.mktemp("nightly")
    summary = train_and_write_audience(past_events, output_directory)
    main_run = clickheat.train(past_events, "base-rate")
    replace(main_run, daily_model=DailyModelRecord("daily")).write(output_directory)
    return output_directory, summary


@pytest.fixture(scope="session")
def audience_run_directory(default_audience_output):
    output_directory, _ = default_audience_output
    return output_directory


@pytest.fixture(scope="session")
def audience_summary(default_audience_output):
    _, summary = default_audience_output
    return summary


@pytest.fixture(scope="session")
def daily_run(audience_run_directory):
    return clickheat.load(audience_run_directory / "daily")
