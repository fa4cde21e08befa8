"""A command never overwrites an input, a file of a run, or a file that it did not write."""

import os
import shutil
from pathlib import Path

import polars as pl
import pytest
from PIL import Image

import clickheat
from clickheat import ClickheatError
from clickheat.api import configuration
from clickheat.api.common import make_output_guard
from clickheat.core.files import write_table
from clickheat.core.manifest import MANIFEST_NAME
from clickheat.core.options import Config
from clickheat.core.outputs import OutputGuard

SCORES = pl.DataFrame({"user": ["ada"], "time": ["2024-04-01 10:00"], "probability": [0.5]})


@pytest.fixture(autouse=True)
def temporary_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(shop_events):
    return clickheat.train(shop_events, "base-rate", moments="daily")


@pytest.fixture
def run(model):
    model.save("run")
    return Path("run")


@pytest.mark.parametrize(
    "path_pattern",
    [
        *["data/old.csv", "data/../data/old.csv", "~/data/old.csv", "file://{root}/data/old.csv"],
        *["data", "~/data", "file://{root}/data", "file://{root}/data/*.csv", "~/d*/o?d.csv", "**/old.csv", "d*"],
        *["symbolic.csv", "hard.csv", "linked", "links"],
    ],
)
def test_input_is_protected_under_every_path_form(tmp_path, path_pattern):
    write_table(SCORES, "data/old.csv")
    Path("links").mkdir()
    for link, target in {"symbolic.csv": "data/old.csv", "linked": "data", "links/a.csv": "../data/old.csv"}.items():
        os.symlink(target, link)
    os.link("data/old.csv", "hard.csv")
    source = path_pattern.format(root=tmp_path)
    for guard in (OutputGuard([source]), make_output_guard(configuration.FitConfig.from_options({"users": source}))):
        for out in ("data/old.csv", "~/linked/old.csv", "symbolic.csv"):
            with pytest.raises(ClickheatError, match="is an input"):
                guard.authorize_table(out, SCORES.columns)


def test_every_table_option_is_marked_as_input():
    config_types = [
        value for value in vars(configuration).values() if isinstance(value, type) and issubclass(value, Config)
    ]
    parameters = [parameter for config_type in config_types for parameter in config_type.list_parameters()]
    table_parameters = [parameter for parameter in parameters if "TableInput" in str(parameter.annotation)]
    assert {"users", "history"} <= {parameter.name for parameter in table_parameters}
    assert all(parameter.annotation.__metadata__[0].is_input for parameter in table_parameters)


def test_scores_overwrite_old_scores_but_not_their_input_moments(run, shop_events):
    for user_id in shop_events["user"].unique().sort().head(2):
        clickheat.score(run, shop_events.filter(user=user_id), out="~/scores.csv")
        assert pl.read_csv("scores.csv")["user"].to_list() == [user_id]
    with pytest.raises(ClickheatError, match="is an input"):
        clickheat.score(run, shop_events, at="~/scores.csv", out="scores.csv")


@pytest.mark.parametrize("table", [SCORES.drop("probability"), SCORES.with_columns(note=pl.lit("call back"))])
@pytest.mark.parametrize("name", ["mine.csv", "mine.parquet"])
def test_table_with_other_columns_is_not_overwritten(run, shop_events, table, name):
    write_table(table, name)
    original_content = Path(name).read_bytes()
    with pytest.raises(ClickheatError, match=r"not a table of this command.*Remove it"):
        clickheat.score(run, shop_events, out=name)
    assert Path(name).read_bytes() == original_content


def test_unrelated_file_at_control_path_is_not_overwritten(run, shop_events):
    for _ in range(2):
        clickheat.audience(run, shop_events, out="list.csv")
    write_table(SCORES, "other.control.csv")
    with pytest.raises(ClickheatError, match=r"other\.control\.csv exists"):
        clickheat.audience(run, shop_events, out="other.csv")
    assert not Path("other.csv").exists()


def test_unauthorized_write_cannot_overwrite():
    write_table(SCORES, "scores.csv")
    with pytest.raises(ClickheatError, match="already exists"):
        write_table(SCORES, "scores.csv")


def test_image_overwrites_only_clickheat_image(run):
    for _ in range(2):
        clickheat.top_losses(run, "worst.png", count=1)
    Image.new("L", (1, 1)).save("logo.png")
    with pytest.raises(ClickheatError, match="not an image"):
        clickheat.top_losses(run, "logo.png")


def test_run_files_are_protected_and_user_files_are_preserved(run, model, shop_events):
    with pytest.raises(ClickheatError, match="is part of"):
        clickheat.score(model, shop_events, out=run / "predictions.parquet")
    for _ in range(2):
        clickheat.score(run, shop_events, out=run / "scores.csv")
    model.save(run, force=True)
    assert (run / "scores.csv").exists()
    (run / MANIFEST_NAME).unlink()
    with pytest.raises(ClickheatError, match="is part of"):
        clickheat.score(model, shop_events, out=run / "predictions.parquet")


@pytest.mark.parametrize("has_format_1_manifest", [False, True])
def test_force_replaces_only_directory_of_same_kind(run, model, shop_events, has_format_1_manifest):
    clickheat.render(shop_events, out="pictures", moments="last", layout="classic")
    if has_format_1_manifest:
        for manifest_path in Path().glob(f"*/{MANIFEST_NAME}"):
            manifest_path.write_text(manifest_path.read_text().partition("\n")[2])
    for command in (clickheat.rules, clickheat.trendiness, clickheat.render):
        with pytest.raises(ClickheatError, match=r"is a run directory.*same kind"):
            command(shop_events, out=run, force=True)
    with pytest.raises(ClickheatError, match="is a pictures directory"):
        model.save("pictures", force=True)
    model.save(run, force=True)
    assert clickheat.load(run).model.name == "base-rate"


def test_force_refuses_directory_containing_input_or_another_run(run, model, shop_events):
    write_table(SCORES, run / "people.csv")
    for option in ("users", "items", "site", "weights"):
        with pytest.raises(ClickheatError, match="is an input"):
            clickheat.train(shop_events, "base-rate", out=run, force=True, **{option: "~/run/people.csv"})
    with pytest.raises(ClickheatError, match="is an input"):
        clickheat.load(run).save(run, force=True)
    model.save(run / "older" / "march")
    with pytest.raises(ClickheatError, match="holds another run"):
        model.save(run, force=True)


def test_force_renames_user_file_on_name_conflict(run, model):
    for name in ("report.html", "earlier.report.html"):
        (run / name).write_text(f"my {name}")
    with OutputGuard(force=True).open_directory(run, "run") as directory:
        model.write(directory)
        (directory / "report.html").write_text("new")
    contents = [path.read_text() for path in sorted(run.glob("*report.html"))]
    assert contents == ["my report.html", "my earlier.report.html", "new"]


def test_unreadable_file_is_protected_without_required_columns():
    Path("notes.csv").write_bytes(b"\xff\xfe")
    with pytest.raises(ClickheatError, match="left alone"):
        OutputGuard().authorize_table("notes.csv", [], ["Email"])


def test_daily_subdirectory_is_part_of_its_run(model):
    for _ in range(2):
        with OutputGuard(force=True).open_directory("run", "run") as directory:
            model.write(directory)
            (directory / "daily").mkdir()
            model.write(directory / "daily")
    with pytest.raises(ClickheatError, match="is part of"):
        model.save("run/daily", force=True)


def test_tilde_in_output_path_is_expanded(shop_events, tmp_path):
    assert (
        clickheat.train(shop_events, "base-rate", out="~/x").directory
        == clickheat.load("~/x").directory
        == tmp_path / "x"
    )
    assert not Path("~").exists()


@pytest.mark.parametrize("name", ["shop.parquet", "shop.csv", "shop.log"])
def test_simulate_overwrites_only_its_unmodified_output(name):
    clickheat.simulate(name, users=20, reviews="reviews.csv")
    original_content = Path(name).read_bytes()
    clickheat.simulate(name, users=30, reviews="reviews.csv")
    assert Path(name).read_bytes() != original_content
    export = shutil.copy(name, f"export{Path(name).suffix}")
    Path(name).write_bytes(original_content)
    for out in (export, name):
        with pytest.raises(ClickheatError, match="left alone"):
            clickheat.simulate(out, users=20)
    write_table(SCORES, "mine.csv")
    with pytest.raises(ClickheatError, match="left alone"):
        clickheat.simulate(users=20, reviews="mine.csv")
