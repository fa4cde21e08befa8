"""The encoding of event attributes and side tables, and the personal data that a run must not store."""

import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat.applications.server.schema import hash_id
from clickheat.core.configuration import DatasetConfig
from clickheat.data.ingest.reader import read
from clickheat.dataset.attribute_columns import MIN_VECTORIZED_LENGTH, AttributeColumn, normalize_text_variants
from clickheat.dataset.attributes import Attributes
from clickheat.dataset.imputation import format_digest_id, impute_codes
from clickheat.dataset.loader import load_dataset

ROW_INDEX = pl.int_range(pl.len())


@pytest.fixture(scope="module")
def user_table(shop_events):
    """A side table in which 40% of the users have the value "gold" in the column `club`."""
    user_ids = shop_events.select(pl.col("user").unique().sort())
    is_member = np.random.default_rng(0).random(len(user_ids)) < 0.4
    return user_ids.with_columns(club=np.where(is_member, "gold", "none"))


@pytest.fixture(scope="module")
def club_events(shop_events, user_table):
    """The simulated events, without most purchases of the users who are not club members."""
    is_member = pl.col("user").is_in(user_table.filter(club="gold")["user"].implode())
    return shop_events.filter((pl.col("event") != "purchase") | is_member | (ROW_INDEX % 8 == 0))


def read_stored_text(run_directory):
    """Return the contents of the Parquet and JSON files in `run_directory` as one string."""
    table_texts = [pl.read_parquet(path).write_csv() for path in run_directory.glob("*.parquet")]
    json_texts = [path.read_text() for path in run_directory.glob("*.json")]
    return "\n".join(table_texts + json_texts)


@pytest.mark.parametrize("model", ["xgb", "cnn"])
def test_user_attribute_affects_scores_and_its_table_is_stored(club_events, user_table, model, tmp_path):
    clickheat.train(club_events, model, users=user_table, out=tmp_path / "run")
    run = clickheat.load(tmp_path / "run")

    def score_with_club(club):
        return run.score(club_events, users=user_table.with_columns(club=pl.lit(club)))["probability"]

    member_scores = score_with_club("gold")
    non_member_scores = score_with_club("none")
    assert member_scores.mean() > 1.2 * non_member_scores.mean()
    assert score_with_club(" GOLD ").equals(member_scores)
    expected_scores = np.where(user_table["club"] == "gold", member_scores, non_member_scores)
    np.testing.assert_allclose(run.score(club_events)["probability"], expected_scores, atol=1e-6)


def test_composed_and_decomposed_accents_are_normalized():
    assert normalize_text_variants(pl.Series(["Zürich", "Zu\u0308rich"])).to_list() == ["Zürich", "Zürich"]


def test_case_and_outer_whitespace_do_not_affect_codes(club_events, user_table):
    def add_text_variants(table):
        variant = " " + pl.col("club").str.to_uppercase()
        return table.with_columns(club=pl.when(ROW_INDEX % 3 == 0).then(variant).otherwise("club"))

    def encode_attributes(events, table):
        return load_dataset(
            events, DatasetConfig.from_options({"attributes": "club", "users": table})
        ).examples.attribute_codes

    events = club_events.join(user_table, "user", maintain_order="left")
    expected_codes = encode_attributes(events, user_table)
    assert set(expected_codes[:, -1]) == set(expected_codes[:, -2]) == {0, 1}
    table_with_variants = pl.concat([user_table, add_text_variants(user_table)])
    np.testing.assert_array_equal(encode_attributes(add_text_variants(events), table_with_variants), expected_codes)


@pytest.mark.parametrize("repeat_count", [1, MIN_VECTORIZED_LENGTH])
def test_stored_levels_that_differ_only_in_case_keep_distinct_codes(repeat_count):
    column = AttributeColumn("event", "country", ["DE", "de", "FR"])
    codes = column.encode_values(pl.Series(["de", "DE", "De", "fr ", "US"] * repeat_count))
    assert codes.tolist() == [1, 0, 0, 2, 3] * repeat_count


def test_order_of_simultaneous_events_does_not_affect_fitted_columns(club_events, user_table):
    def fit_columns(event_tables):
        dataset = load_dataset(
            pl.concat(event_tables, how="diagonal"), DatasetConfig.from_options({"attributes": "depth,club"})
        )
        return dataset.examples.encoder.attributes.columns

    base_events = club_events.select("user", "time", "event")
    scroll_events = base_events.join(user_table, "user").with_columns(
        event=pl.lit("scroll"), depth=pl.col("time").dt.second() * 1.5
    )
    hover_events = scroll_events.with_columns(event=pl.lit("hover"), depth=-1.0, club=pl.lit("any"))
    columns = fit_columns([base_events, scroll_events, hover_events])
    assert fit_columns([hover_events, scroll_events, base_events]) == columns
    assert len(columns[0].quantiles) > 20
    assert sorted(columns[1].levels) == ["gold", "none"]


def test_dated_table_is_joined_as_of_the_moment(shop_events):
    moment = shop_events.filter(pl.col("item").is_not_null()).select("user", "time", "item")[-1]
    cutoff_time = moment["time"][0]
    after_cutoff = cutoff_time + timedelta(seconds=1)
    before_events = shop_events["time"].min() - timedelta(days=1)
    item_ids = shop_events.select(pl.col("item").drop_nulls().unique().sort())
    item_table = item_ids.with_columns(time=before_events, stock=ROW_INDEX % 9 + 1.0)
    run = clickheat.train(shop_events, "base-rate", items=item_table)

    def encode_stock(*updates):
        rows = [(moment["item"][0], time, stock) for time, stock in updates]
        table = pl.DataFrame(rows, item_table.schema, orient="row")
        return run.load_examples(shop_events, moment, items=table).attribute_codes[0, -1]

    assert encode_stock((before_events, 9.0), (after_cutoff, 1.0)) == 1
    assert encode_stock((before_events, 9.0), (cutoff_time, 1.0)) == -1
    assert encode_stock((before_events, 9.0), (cutoff_time, None)) == 1
    assert np.isnan(encode_stock((after_cutoff, 1.0)))


def test_run_stores_codes_but_no_raw_values_of_a_side_table(club_events, user_table, tmp_path):
    email_address = (pl.col("user") + "@example.com").alias("user")
    events = club_events.with_columns(email_address)
    incomes = np.random.default_rng(1).uniform(20_000, 90_000, len(user_table))
    personal_table = user_table.select(
        email_address,
        "club",
        name="Mx " + pl.col("user"),
        contact="+49176" + (ROW_INDEX + 10**7).cast(pl.String),
        fax=4930_1000_000 + ROW_INDEX,
        customer_id=7_654_000 + ROW_INDEX,
        Postleitzahl=pl.lit("D-") + (ROW_INDEX % 400).cast(pl.String),
        postalCode=pl.when(pl.col("club") == "gold").then(80331).otherwise(10115),
        born=pl.date(1971, 1, 1) + pl.duration(days=ROW_INDEX),
        income=pl.Series(incomes).round() + 0.37,
    )
    run = clickheat.train(events, "xgb-rfm", users=personal_table, out=tmp_path / "run")
    stored_table = pl.read_parquet(tmp_path / "run" / "users.parquet")
    assert stored_table.columns == ["user", "club", "income"]
    assert stored_table["income"].abs().max() == 1
    assert stored_table["income"].n_unique() <= 33
    assert all(quantile % 10 == 0 for quantile in run.encoder.attributes.columns[-1].quantiles)
    assert not re.search(r"example\.com|Mx |4917610|49301000|\b80331\b|1971-", read_stored_text(tmp_path / "run"))

    loaded_run = clickheat.load(tmp_path / "run")
    assert loaded_run.score(events)["user"].str.endswith("@example.com").all()
    stored_codes = loaded_run.load_examples(events).attribute_codes[:, -2:]
    assert np.isfinite(stored_codes).all()
    reencoded_examples = run.load_examples(events, users=personal_table.select(stored_table.columns))
    np.testing.assert_array_equal(reencoded_examples.attribute_codes[:, -2:], stored_codes)


def test_run_stores_no_ip_address_from_an_access_log(tmp_path):
    log_path = tmp_path / "shop.log"
    clickheat.simulate(log_path, users=1500)
    age_table = read(log_path).table.select(pl.col("user").unique().sort()).with_columns(age=ROW_INDEX % 50)
    run = clickheat.train(log_path, "base-rate", users=age_table, out=tmp_path / "run")
    assert not re.search(r"\b10\.0\.\d+\.\d+", read_stored_text(tmp_path / "run"))
    assert run.score(log_path)["user"].tolist() == age_table["user"].to_list()
    assert np.isfinite(run.load_examples(log_path).attribute_codes[:, -1]).all()

    format_1_tables = {"user": age_table.cast({"age": pl.Float64})}
    migrated_attributes = Attributes(run.encoder.attributes.columns, {}).with_tables(format_1_tables)
    assert migrated_attributes.tables["user"].equals(run.encoder.attributes.tables["user"])

    with pytest.raises(clickheat.ClickheatError, match=r"no visitor '\[address\]'") as error_info:
        clickheat.explain(run, log_path, "203.0.113.9")
    assert "10.0." not in str(error_info.value)
    pseudonym = clickheat.top_losses(run)["user"][0]
    assert pseudonym.startswith("[address]#")
    assert "chance of a purchase" in clickheat.explain(run, log_path, pseudonym).attrs["summary"]


def test_imputed_codes_are_stored_and_do_not_depend_on_other_users(shop_events, user_table, tmp_path):
    age_table = user_table.select("user", age=ROW_INDEX % 50).gather_every(3)
    run = clickheat.train(shop_events, "base-rate", users=age_table.reverse(), out=tmp_path / "run")
    codes = run.load_examples(shop_events).attribute_codes[:, -1]
    assert len(set(codes[1::3])) > 20
    selected_events = shop_events.filter(pl.col("user").is_in(user_table["user"][:50].implode()))
    selected_examples = clickheat.load(tmp_path / "run").load_examples(selected_events, users=age_table)
    np.testing.assert_array_equal(selected_examples.attribute_codes[:, -1], codes[:50])


def test_id_known_only_by_its_hash_in_the_server_has_the_same_donor():
    donors = pl.DataFrame({"age": np.arange(1000.0)})
    codes = pl.DataFrame({"age": [None, None]}, donors.schema)
    assert impute_codes(codes, pl.Series(["ada", format_digest_id(hash_id("ada"))]), donors)["age"].n_unique() == 1
