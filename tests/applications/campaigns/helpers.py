"""Event builders and other helpers for the campaign tests. Times are relative to `CUTOFF`."""

from datetime import UTC, datetime, timedelta

import polars as pl

from clickheat import Hyperparameters
from clickheat.api.audiences import write_default_audience
from clickheat.api.daily_model import train_daily_model
from clickheat.applications.campaigns.summary import MissingAudience
from clickheat.core.configuration import DatasetConfig
from clickheat.dataset.loader import open_loader

CUTOFF = datetime(2024, 4, 12, tzinfo=UTC)  # the midnight at which the audiences are ranked
EVENT_SCHEMA = {"user": str, "account": str, "time": pl.Datetime("us", "UTC"), "event": str}


def make_events(*rows):
    """Return an event table. Each of `rows` is (user id, account id, days before `CUTOFF`, event name)."""
    timed_rows = [
        (user_id, account_id, CUTOFF - timedelta(days=age_days), event_name)
        for user_id, account_id, age_days, event_name in rows
    ]
    return pl.DataFrame(timed_rows, EVENT_SCHEMA, orient="row")


def append_events(events, *rows):
    """Return `events` followed by `rows`, which have the format that `make_events` takes."""
    return pl.concat([events, make_events(*rows)], how="diagonal_relaxed")


def truncate_events(events, hours_after_cutoff):
    """Return the `events` that are earlier than `hours_after_cutoff` hours after `CUTOFF`."""
    return events.filter(pl.col("time") < CUTOFF + timedelta(hours=hours_after_cutoff))


def make_campaign_week(buyer_ids):
    """Return uniform traffic for the eight days after `CUTOFF`, in which each of `buyer_ids` buys on the third day."""
    background_views = [(f"background{index}", None, -index / 100, "pageload") for index in range(800)]
    background_purchases = [(user_id, None, age_days, "purchase") for user_id, _, age_days, _ in background_views[::10]]
    steps = ((-2.499, "pageload"), (-2.5, "purchase"))
    buyer_events = [(user_id, None, age_days, event_name) for user_id in buyer_ids for age_days, event_name in steps]
    return make_events(*background_views, *background_purchases, *buyer_events)


def train_and_write_audience(events, output_directory):
    """Write a daily run and its audience to `output_directory` as `run` does, and return the audience's summary."""
    with open_loader(events, DatasetConfig()) as loader:
        daily_run = train_daily_model(loader, Hyperparameters(min_steps=20, max_rounds=30))
        if isinstance(daily_run, MissingAudience):
            return daily_run
        daily_run.save(output_directory / "daily")
        return write_default_audience(daily_run, loader.shards, output_directory, output_directory)
