"""The pseudonymization of user ids, and the redaction of messages."""

import polars as pl
import pytest

from clickheat.data.ingest.privacy import pseudonymize_id, pseudonymize_ids, quote_value, scrub_id

PERSONAL_IDS = [
    *["203.0.113.9#0a1b2c3d", "2001:db8::1#0a1b2c3d", "host.example.net#0a1b2c3d", "::1#0a1b2c3d"],
    *["203.0.113.9", "2001:db8:0:1:2:3:4:5", "203.0.113.9|ada@example.com", "ada@example.com", "+4917610000000"],
]
OPAQUE_IDS = ["u17", "1234567890.1700000000", "GA1.2.123.456789", "sku#0a1b2c3d", "2024-10-26 10:00:00", "Cart::Add"]


def test_pseudonymization_removes_personal_data_and_is_injective_and_idempotent():
    pseudonyms = pseudonymize_ids(pl.Series(PERSONAL_IDS + OPAQUE_IDS))
    assert pseudonyms.to_list() == [*map(pseudonymize_id, PERSONAL_IDS), *OPAQUE_IDS]
    assert pseudonyms.is_unique().all()
    assert not pseudonyms.str.contains("113|db8|example|49176").any()
    assert pseudonymize_ids(pseudonyms).equals(pseudonyms)


@pytest.mark.parametrize("user_id", PERSONAL_IDS)
def test_id_stored_by_version_0_1_has_same_pseudonym_as_original(user_id):
    assert pseudonymize_id(scrub_id(user_id)) == pseudonymize_id(user_id)


def test_quote_value_redacts_ip_addresses_but_not_opaque_ids():
    assert quote_value("203.0.113.9 - - [04/Mar/2024:10:00:00") == "'[address] - - [04/Mar/2024:10:00:00'"
    assert [quote_value(text) for text in OPAQUE_IDS] == [repr(text) for text in OPAQUE_IDS]


def test_scrub_id_keeps_item_id_that_resembles_ip_address():
    assert scrub_id("10.2.3.4") == "10.2.3.4"
