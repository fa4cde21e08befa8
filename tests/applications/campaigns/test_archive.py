"""The archive of the campaigns that later audiences replace."""

import shutil
import stat

import polars as pl

import clickheat
from clickheat.api.audiences import archive_default_audience
from clickheat.core.manifest import DirectoryManifest
from clickheat.core.outputs import OutputGuard
from tests.applications.campaigns.helpers import make_campaign_week, make_events

PAGE_VIEWS = make_events(*((f"u{index}", None, 0.5, "pageload") for index in range(100)))
CONTACTS = PAGE_VIEWS.select("user", email=pl.col("user") + "@example.com")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_replaced_campaign_can_still_be_evaluated(daily_run, tmp_path, caplog):
    caplog.set_level("INFO", "clickheat")
    options = {"out": tmp_path / "list.csv", "contacts": CONTACTS, "control": 0.3}
    for _ in range(2):
        clickheat.audience(daily_run, PAGE_VIEWS, for_="klaviyo", **options)
    assert not (tmp_path / "list.archive").exists()
    (tmp_path / "list.klaviyo.csv").chmod(0o600)
    expected_files = read_files(tmp_path)

    clickheat.audience(daily_run, PAGE_VIEWS, top=20, **options)
    clickheat.audience(daily_run, PAGE_VIEWS, top=10, **options)
    archive_directory = tmp_path / "list.archive" / "2024-04-12"
    assert read_files(archive_directory) == expected_files
    assert stat.S_IMODE((archive_directory / "list.klaviyo.csv").stat().st_mode) == 0o600
    assert str(archive_directory) in caplog.text
    assert (tmp_path / "list.archive" / "2024-04-12.2" / "list.csv").is_file()
    assert not (tmp_path / "list.klaviyo.csv").exists()
    uplift = clickheat.evaluate(daily_run, make_campaign_week(["u1"]), audience=archive_directory / "list.csv")
    assert uplift["people"][:2].sum() == len(PAGE_VIEWS)


def test_audience_survives_repeated_replacement_of_its_run(audience_run_directory, tmp_path):
    for path in audience_run_directory.glob("audience.*"):
        shutil.copy(path, tmp_path)
    expected_files = read_files(tmp_path)
    DirectoryManifest("run", frozenset(expected_files)).write(tmp_path)
    for _ in range(2):
        with OutputGuard(force=True).open_directory(tmp_path, "run") as directory:
            archive_default_audience(tmp_path, directory)
    assert read_files(tmp_path / "audience.archive" / "2024-04-12") == expected_files
