"""Contact matching, opt-outs, and the upload file of each platform."""

from dataclasses import replace
from hashlib import sha256

import polars as pl
import pytest
from typer.testing import CliRunner

import clickheat
from clickheat.cli import app
from tests.applications.campaigns.helpers import append_events, make_campaign_week, make_events

USER_COUNT = 300
PAGE_VIEWS = make_events(  # users with an odd index have an account
    *((f"u{index}", f"a{index}" if index % 2 else None, 0.5, "pageload") for index in range(USER_COUNT))
)
ALL_CONTACTS = PAGE_VIEWS.select("user", email=pl.col("user") + "@example.com")


def hash_values(*values):
    return [sha256(value.encode()).hexdigest() for value in values]


@pytest.fixture
def write_audience(daily_run, tmp_path):
    """A function that writes `list.csv`, its control file and its upload files to `tmp_path`."""

    def write_files(contacts, platforms="google-ads,meta,klaviyo,ga4", events=PAGE_VIEWS, control=0.3):
        audience_path = tmp_path / "list.csv"
        clickheat.audience(daily_run, events, contacts=contacts, for_=platforms, control=control, out=audience_path)

    return write_files


@pytest.fixture
def read_output(tmp_path):
    """A function that reads a CSV file in `tmp_path`, with all columns as strings."""
    return lambda file_name: pl.read_csv(tmp_path / file_name, infer_schema=False)


def test_addresses_are_normalized_for_each_platform(write_audience, read_output, caplog):
    account_ids = ["a1", "a3", "a5"]
    emails = [" Ada.L+shop@GMail.com", "bo.b+shop@example.com", "=cmd()@example.com"]
    phones = ["+1 (415) 555-2671", "0176 1234 5678", "555"]
    contacts = pl.DataFrame({"account": account_ids, "email": emails, "phone": phones, "country": [None, "DE", None]})
    write_audience(contacts.with_columns(sms_consent=True), control=0)

    assert read_output("list.google-ads.csv").to_dict(as_series=False) == {
        "Email": hash_values("adal@gmail.com", *emails[1:]),
        "Phone": [*hash_values("+14155552671", "+4917612345678"), None],
    }
    assert read_output("list.meta.csv").to_dict(as_series=False) == {
        "email": hash_values("ada.l+shop@gmail.com", *emails[1:]),
        "phone": [*hash_values("14155552671", "4917612345678"), None],
    }
    klaviyo_upload = read_output("list.klaviyo.csv")
    assert klaviyo_upload.columns == ["Email", "Phone Number"]
    assert klaviyo_upload.rows() == [("ada.l+shop@gmail.com", "+14155552671"), (emails[1], "+4917612345678")]
    ga4_upload = read_output("list.ga4.csv").select("user_id", "clickheat_day")
    assert ga4_upload.rows() == [(account_id, "2024-04-12") for account_id in account_ids]
    assert "meta file has 3 people, which is under its minimum of 100" in caplog.text
    assert "1 phone numbers are ignored" in caplog.text


def test_ga4_upload_uses_client_ids_if_contacts_have_stream_id(write_audience, read_output):
    write_audience(ALL_CONTACTS.with_columns(stream_id=123), "ga4")
    expected_rows = [(user_id, "123") for user_id in read_output("list.csv")["user"]]
    assert read_output("list.ga4.csv").select("client_id", "stream_id").rows() == expected_rows


def test_ga4_upload_uses_stream_ids_of_export(read_output, daily_run, tmp_path):
    schema = {"format": "ga4", "fields": {"user": ["user_pseudo_id"]}, "attributes": {}}
    ga4_run = replace(daily_run, plan=daily_run.plan | {"learned": daily_run.plan["learned"] | schema})
    events = PAGE_VIEWS.select(
        user_pseudo_id="user",
        event_timestamp=pl.col("time").dt.epoch("us"),
        event_name="event",
        stream_id=pl.lit("2100450") + pl.col("user").str.tail(1),
    )
    for contacts in (None, ALL_CONTACTS.with_columns(unsubscribed=pl.col("user") == "u1")):
        clickheat.audience(ga4_run, events, contacts=contacts, for_="ga4", out=tmp_path / "list.csv")
        expected_rows = [(user_id, f"2100450{user_id[-1]}") for user_id in read_output("list.csv")["user"]]
        assert len(expected_rows) > 250
        assert read_output("list.ga4.csv").select("client_id", "stream_id").rows() == expected_rows


def test_each_channel_needs_its_own_consent(write_audience, read_output, tmp_path, caplog):
    (tmp_path / "customers.csv").write_text(
        "Customer ID,Email,Accepts Email Marketing,Phone,Accepts SMS Marketing,Tax Exempt\n"
        "'a1,both@example.com,yes,'+14155550101,yes,no\n"
        "'a3,email@example.com,yes,'+14155550103,no,no\n"
        "'a5,sms@example.com,no,'+14155550105,yes,yes\n"
        "'a7,neither@example.com,no,'+14155550107,no,no\n"
    )
    write_audience(tmp_path / "customers.csv", control=0)
    expected_rows = [("both@example.com", "+14155550101"), ("email@example.com", None), (None, "+14155550105")]
    assert read_output("list.klaviyo.csv").rows() == expected_rows
    assert read_output("list.meta.csv")["phone"].to_list() == [*hash_values("14155550101"), None]
    assert "a5" not in read_output("list.ga4.csv")["user_id"]
    assert "'Accepts Email Marketing': 1 people removed, and the e-mail address of 1 withheld" in caplog.text

    write_audience(tmp_path / "customers.csv", "meta", control=0)
    assert {"a5", "a7"}.isdisjoint(read_output("list.csv")["account"])


def test_phone_is_not_written_for_messaging_without_sms_consent_column(write_audience, read_output, caplog):
    write_audience(ALL_CONTACTS.head(1).with_columns(phone=pl.lit("+14155550101"), consent=True), control=0)
    assert read_output("list.klaviyo.csv").rows() == [("u0@example.com", None)]
    assert "--sms-consent" in caplog.text


def test_uploaded_hashes_match_mailed_group(daily_run, read_output, tmp_path):
    events_path = tmp_path / "events.csv"
    contacts_path = tmp_path / "contacts.csv"
    PAGE_VIEWS.write_csv(events_path)
    ALL_CONTACTS.write_csv(contacts_path)
    options = ["--contacts", str(contacts_path), "--for", "google-ads", "--out", str(tmp_path / "list.csv")]
    for _ in range(2):  # the second call overwrites the files of the first
        assert (
            CliRunner().invoke(app, ["audience", str(daily_run.directory), str(events_path), *options]).exit_code == 0
        )

    mailed_ids = read_output("list.csv")["user"]
    assert 250 < len(mailed_ids) < USER_COUNT
    assert read_output("list.google-ads.csv")["Email"].to_list() == hash_values(*(mailed_ids + "@example.com"))
    assert "@" not in str(pl.read_parquet(tmp_path / "list.draw.parquet").rows())


def test_addresses_shared_with_control_group_are_not_uploaded(write_audience, read_output):
    write_audience(ALL_CONTACTS, "klaviyo")
    mailed_ids = read_output("list.csv")["user"]
    control = read_output("list.control.csv")
    anonymous_control_ids = control.filter(pl.col("account").is_null())["user"]
    control_account_id = control["account"].drop_nulls()[0]
    contact_rows = [
        # The same Gmail mailbox in two notations.
        (mailed_ids[0], None, "A.nn+x@googlemail.com", "+14155550100"),
        (anonymous_control_ids[0], None, "ann@gmail.com", None),
        # The same phone number in two notations.
        (mailed_ids[1], None, "own@example.com", "0044 20 7946 0958"),
        (None, control_account_id, None, "+44 (0)20 7946 0958"),
        # The same account, which only the contacts name.
        (mailed_ids[2], "crm7", "second@example.com", None),
        (anonymous_control_ids[1], "crm7", "first@example.com", None),
        # The address of another device of a control account.
        (mailed_ids[3], None, "old@example.com", None),
        ("old laptop", None, "old@example.com", None),
        # A duplicate within the mailed group.
        (mailed_ids[4], None, "own@example.com", None),
    ]
    contacts = pl.DataFrame(contact_rows, ["user", "account", "email", "phone"], orient="row")
    contacts = contacts.with_columns(sms_consent=True)
    write_audience(contacts, "klaviyo", append_events(PAGE_VIEWS, ("old laptop", control_account_id, 20, "pageload")))
    assert read_output("list.klaviyo.csv").rows() == [(None, "+14155550100"), ("own@example.com", None)]


def test_opt_outs_are_excluded_and_uplift_compares_contactable_people(daily_run, write_audience, read_output, tmp_path):
    user_index = pl.col("user").str.slice(1).cast(int)
    has_consented = user_index % 5 > 0
    has_unsubscribed = user_index % 7 == 0
    contacts = ALL_CONTACTS.filter(user_index < 200).with_columns(
        consent=pl.when(has_consented).then(pl.lit("yes")), unsubscribed=has_unsubscribed
    )
    contactable_ids = set(contacts.filter(has_consented & ~has_unsubscribed)["user"])
    unmatched_ids = {f"u{index}" for index in range(200, USER_COUNT)}
    write_audience(contacts, "klaviyo")

    mailed_ids = set(read_output("list.csv")["user"])
    control_ids = set(read_output("list.control.csv")["user"])
    assert mailed_ids | control_ids == contactable_ids | unmatched_ids
    expected_emails = {f"{user_id}@example.com" for user_id in mailed_ids & contactable_ids}
    assert set(read_output("list.klaviyo.csv")["Email"]) == expected_emails

    uplift = clickheat.evaluate(daily_run, make_campaign_week(contactable_ids), audience=tmp_path / "list.csv")
    expected_counts = [len(mailed_ids & contactable_ids), len(control_ids & contactable_ids)]
    assert list(uplift["people"][:2]) == list(uplift["buyers"][:2]) == expected_counts


def test_address_unsubscribed_under_other_user_id_is_not_uploaded(write_audience, read_output):
    contacts = pl.DataFrame(
        {"user": ["u0", "u2", "inactive"], "email": ["a@x.org", "b@x.org", "A@x.org"], "unsubscribed": [0, 0, 1]}
    )
    write_audience(contacts, "klaviyo", control=0)
    assert read_output("list.klaviyo.csv")["Email"].to_list() == ["b@x.org"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"for": "meta"}, "needs --contacts"),
        ({"for": ["tiktok"], "contacts": ALL_CONTACTS}, "Choose from google-ads"),
        ({"contacts": ALL_CONTACTS.select("user")}, "email or phone"),
        ({"contacts": ALL_CONTACTS.with_columns(consent=pl.lit("maybe"))}, "neither yes nor no"),
    ],
)
def test_invalid_options_write_no_files(daily_run, tmp_path, options, expected_message):
    with pytest.raises(clickheat.ClickheatError, match=expected_message):
        clickheat.audience(daily_run, PAGE_VIEWS, out=tmp_path / "list.csv", **options)
    assert not list(tmp_path.iterdir())


def test_upload_path_equal_to_contacts_path_is_rejected(daily_run, tmp_path):
    contacts_path = tmp_path / "list.meta.csv"
    ALL_CONTACTS.write_csv(contacts_path)
    with pytest.raises(clickheat.ClickheatError, match="is an input"):
        clickheat.audience(daily_run, PAGE_VIEWS, contacts=contacts_path, for_="meta", out=tmp_path / "list.csv")


def test_empty_audience_overwrites_previous_files(write_audience, read_output):
    write_audience(ALL_CONTACTS)
    assert not read_output("list.meta.csv").is_empty()
    write_audience(ALL_CONTACTS.with_columns(consent=False))
    for infix in ("", ".control", ".google-ads", ".meta", ".klaviyo", ".ga4"):
        assert read_output(f"list{infix}.csv").is_empty()
