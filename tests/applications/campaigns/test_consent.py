"""Consent columns, files and worksheets of the contacts, and the parsing of their ids and phone numbers."""

import json
import shutil
from datetime import date

import polars as pl
import pytest

from clickheat import ClickheatError
from clickheat.applications.campaigns.contacts import Contacts
from clickheat.core.configuration import ConsentConfig

PEOPLE = pl.DataFrame({"user": ["1", "2"], "account": [None, None]}, {"user": str, "account": str})
CONTACT_ROWS = pl.DataFrame({"user": ["1", "2"], "email": ["one@example.com", "two@example.com"]})


def list_eligible_users(source, **options):
    contacts = Contacts.from_source(source, ConsentConfig(**options))
    return contacts.drop_opted_out_people(PEOPLE, PEOPLE.clear())["user"].to_list()


def add_columns(columns):
    return CONTACT_ROWS.hstack(pl.DataFrame(columns))


@pytest.mark.parametrize(
    ("name", "consent", "refusal"),
    [
        ("Email Marketing Consent", "SUBSCRIBED", "NEVER_SUBSCRIBED"),
        ("Email Suppressions", "[]", '[{"reason": "HARD_BOUNCE"}]'),
        ("Email Marketing Status", "subscribed", "cleaned"),
        ("UNSUB_TIME", None, "2023-06-01 08:00:00"),
        ("Unsubscribed from all email", None, "true"),
        ("Opted out of email: Offers", "No", "Yes"),
        ("Marketing contact status", "Marketing contact", "Non-marketing contact"),
        ("Email hard bounce reason", None, "UNKNOWN_USER"),
        ("Marketing emails bounced", 0, 3),
        ("Accepts Email Marketing", "yes", "no"),
        ("HasOptedOutOfEmail", False, True),
        ("Do_Not_Contact__c", 0, 1),
        ("consent_withdrawn_at", "0000-00-00", "2023-06-01"),
        ("newsletter", "ja", None),
        ("opt_in", "Sim", "Não"),
        ("status", "active", "Unsubscribed"),
        ("group", None, "opted-out"),
        ("list_state", "subscribed", "pending"),
        ("opt_in", date(2023, 6, 1), date(1970, 1, 1)),
        ("subscriptions", {"email": {"consent": "SUBSCRIBED"}}, {"email": {"consent": "UNSUBSCRIBED"}}),
    ],
)
def test_recognized_column_removes_refusing_person(name, consent, refusal, caplog):
    assert list_eligible_users(add_columns({name: [consent, refusal]})) == ["1"]
    assert f"By column '{name}" in caplog.text
    assert "1 people removed" in caplog.text


@pytest.mark.parametrize(
    "null_date",
    [
        *("0000-00-00 00:00:00", "1970-01-01T00:00:00Z", "1969-12-31 19:00", "01/01/1900", "30.12.1899", "1/1/70"),
        *("00/00/00", "0001-01-01", "9999-12-31", "19700101", "00000000", "Jan 1, 1970", "01-Jan-1900", "NaT"),
    ],
)
def test_null_date_is_false_in_either_polarity(null_date):
    for real_date in ("2023-06-01T08:00:00+02:00", "6/1/23", "Jun 1, 2023", "20230601", "1685606400"):
        assert list_eligible_users(add_columns({"opted_in_at": [real_date, null_date]})) == ["1"]
    assert list_eligible_users(add_columns({"unsubscribed_at": [null_date, "1.6.2023"]})) == ["1"]


@pytest.mark.parametrize(
    "columns",
    [
        {"first_name": ["Ann", "Bo"], "state": ["NY", "ON"], "orders": [0, 4], "created_at": ["2023-06-01", None]},
        {
            "Email Marketing Consent": ["SUBSCRIBED", "SUBSCRIBED"],
            "Email Marketing Consent Timestamp": ["2023-06-01", None],
            "SMS Transactional Consent": ["UNSUBSCRIBED", None],
            "$consent": ['["email"]', None],
            "$consent_method": ["Form", None],
        },
        {
            "Unsubscribed from all email": [None, False],
            "Lead Status": ["New", "Open"],
            "Marketing emails opened": [3, 0],
            "Last marketing email send date": ["2023-06-01", None],
        },
        {"HasOptedOutOfEmail": [0, 0], "HasOptedOutOfFax": [1, 0], "DoNotCall": [1, 0], "IsDeleted": [0, 0]},
        {"Email Opt Out": [0, 0], "IsConverted": [1, 0], "IsPriorityRecord": [0, 0], "CleanStatus": ["Pending", None]},
        {
            "Accepts Email Marketing": ["yes", "yes"],
            "Accepts WhatsApp Marketing": ["no", "no"],
            "Default Address Province Code": ["ON", "ON"],
            "Total Orders": [0, 1],
            "Tax Exempt": ["no", "yes"],
        },
        {"OPTIN_TIME": ["2023-06-01"] * 2, "MEMBER_RATING": [1, 1], "GMTOFF": [0, 1], "CC": ["no", "no"]},
        {
            "Unsubscribed from all email": [None, None],
            "Marketing contact until next update": ["No", "No"],
            "Marketing emails clicked": [1, 0],
            "Number of Form Submissions": [1, 0],
            "Now in Sequence": [True, False],
        },
        {
            "subscriptions": [{"email": {"marketing": {"consent": "SUBSCRIBED", "double_optin": False}}}] * 2,
            "Historic Number Of Orders": [1.0, 0.0],
        },
    ],
)
def test_other_columns_need_no_option(columns):
    assert list_eligible_users(add_columns(columns)) == ["1", "2"]


@pytest.mark.parametrize(
    "columns",
    [
        {"darf_post": ["ja", "nein"]},
        {"status": ["A", "U"]},
        {"consent": [True, True], "no_marketing": [False, True]},
        {"consent": [True, True], "tags": ["vip", "vip, do-not-contact"]},
        {"consent": [True, True], "reachable": ["yes", "no"]},
        {"consent": [True, True], "flag_7": [None, 1]},
        {"consent": [True, True], "kontakt": ["tak", "nie"]},
        {"consent": [True, True], "answer": ["accepted", "declined"]},
        {"consent": [True, True], "email_status": ["A", "U"]},
        {"consent": [True, True], "statut": ["client", "Désabonné"]},
        {"consent": [True, True], "fecha_de_baja": [None, "2023-06-01"]},
        {"consent": [True, True], "push_and_email_off": [False, True]},
        {"HasOptedOutOfEmail": [0, 0], "IsDeleted": [0, 1]},
    ],
)
def test_ambiguous_column_needs_option(columns):
    with pytest.raises(ClickheatError, match=f"column '{list(columns)[-1]}'.*--consent none"):
        list_eligible_users(add_columns(columns))
    assert list_eligible_users(add_columns(columns), consent="none") == ["1", "2"]


def test_flag_column_with_third_value_needs_option():
    contact_rows = pl.concat([CONTACT_ROWS] * 2).with_columns(
        consent=True, reachable=pl.Series(["yes", "no", "unknown", None])
    )
    with pytest.raises(ClickheatError, match="column 'reachable'"):
        list_eligible_users(contact_rows)


def test_named_consent_column_applies_to_email_even_if_its_name_mentions_phones():
    assert list_eligible_users(add_columns({"mobile_form_ok": [True, False]}), consent="mobile_form_ok") == ["1"]


@pytest.mark.parametrize("duplicate_email", [" TWO@example.com", "Bo Two <two@example.com>", "mailto:two@example.com"])
def test_refusal_applies_to_every_row_with_the_same_address(duplicate_email):
    duplicate_row = pl.DataFrame({"user": ["3"], "email": [duplicate_email], "consent": [False]})
    assert list_eligible_users(pl.concat([add_columns({"consent": [True, True]}), duplicate_row])) == ["1"]


def test_file_of_refusals_in_zip_is_read_unless_its_addresses_are_hashed(tmp_path):
    directory = tmp_path / "export"
    (directory / "lists").mkdir(parents=True)
    CONTACT_ROWS.write_csv(directory / "customers.csv")
    (directory / "lists" / "suppressions.csv").write_text("email\ntwo@example.com\n")
    assert list_eligible_users(shutil.make_archive(tmp_path / "contacts", "zip", directory)) == ["1"]
    (directory / "lists" / "suppressions.csv").write_text(f"email\n{'9f' * 16}\n")
    with pytest.raises(ClickheatError, match="no row has a valid id or address"):
        list_eligible_users(directory)


@pytest.mark.parametrize(
    ("content", "message"),
    [("customer_id\n2\n", "only an account id"), ("user,Recipient\n9,two@example.com\n", "Rename it to email")],
)
def test_file_of_refusals_that_cannot_be_matched_is_rejected(content, message, tmp_path):
    CONTACT_ROWS.write_csv(tmp_path / "customers.csv")
    (tmp_path / "unsubscribed.csv").write_text(content)
    with pytest.raises(ClickheatError, match=message):
        list_eligible_users(tmp_path)


def test_options_name_columns_but_do_not_override_refusals():
    contact_rows = add_columns({"flag": [True, False]})
    assert list_eligible_users(contact_rows, consent="flag") == ["1"]
    assert list_eligible_users(contact_rows, opt_out="flag") == ["2"]
    assert list_eligible_users(add_columns({"unsubscribed": [0, 1]}), consent="unsubscribed") == ["1"]
    assert list_eligible_users(add_columns({"kind": ["gold", "unsubscribed"]}), consent="none") == ["1"]
    with pytest.raises(ClickheatError, match="no such column"):
        list_eligible_users(contact_rows, consent="flg")


@pytest.mark.parametrize("name", ["unsubscribed_members_export_9f", "cleaned_members_export_9f", "nonsubscribed"])
def test_file_of_refusals_is_matched_by_address(name, tmp_path):
    add_columns({"OPTIN_TIME": [None, "2023-06-01"]}).write_csv(tmp_path / "subscribed_members_export_9f.csv")
    (tmp_path / f"{name}.csv").write_text("Email Address\nTWO@example.com\n")
    assert list_eligible_users(tmp_path) == ["1"]


def test_unexplained_file_needs_option_unless_it_is_another_part(tmp_path):
    CONTACT_ROWS.head(1).write_csv(tmp_path / "part-0.csv")
    CONTACT_ROWS.tail(1).write_csv(tmp_path / "part-1.csv")
    assert list_eligible_users(tmp_path) == ["1", "2"]
    CONTACT_ROWS.tail(1).select("email").write_csv(tmp_path / "info.csv")
    with pytest.raises(ClickheatError, match=r"the table .*info\.csv"):
        list_eligible_users(tmp_path)


def test_every_worksheet_is_read(tmp_path):
    xlsxwriter = pytest.importorskip("xlsxwriter")
    with xlsxwriter.Workbook(tmp_path / "contacts.xlsx") as workbook:
        CONTACT_ROWS.write_excel(workbook, "Customers")
        CONTACT_ROWS.tail(1).write_excel(workbook, "Opt-outs")
    assert list_eligible_users(tmp_path / "contacts.xlsx") == ["1"]


def test_json_key_that_only_the_last_record_has_is_read(tmp_path):
    first_record, last_record = CONTACT_ROWS.to_dicts()
    records = [first_record] * 20_000 + [last_record | {"unsubscribed": True}]
    (tmp_path / "contacts.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert list_eligible_users(tmp_path / "contacts.jsonl") == ["1"]


def test_customer_id_matches_users_only_if_they_are_account_ids():
    contact_rows = add_columns({"consent": [True, False]}).rename({"user": "Customer ID"})
    contacts = Contacts.from_source(contact_rows, ConsentConfig())
    for user_column, expected_count in (("customer_id", 1), ("visitor_id", 2)):
        people = contacts.adapt_to_user_column(user_column).drop_opted_out_people(PEOPLE, PEOPLE.clear())
        assert len(people) == expected_count


@pytest.mark.parametrize(
    ("phone", "country", "expected"),
    [
        ("15112345678.0", "DE", "+4915112345678"),
        (15112345678.0, "DE", "+4915112345678"),
        ("4915112345678,00", "DE", "+4915112345678"),
        ("14155550101.0", None, "+14155550101"),
        ("'+14155550101", None, "+14155550101"),
        ("415.555.0100", "US", "+14155550100"),
        ("1.51123E+10", "DE", None),
        ("15123456789", "Germany", None),
    ],
)
def test_phone_is_exact_or_omitted(phone, country, expected):
    contact_rows = pl.DataFrame({"user": ["'1"], "phone": [phone], "country": [country]})
    addresses = Contacts.from_source(contact_rows, ConsentConfig()).find_addresses(PEOPLE, PEOPLE.clear())
    assert addresses["phone"].to_list() == [expected]
