"""Assign people to the control group.

Each person has an *assignment value* in [0, 1), and is in the control group if it is below the control fraction. A new
value is a hash of the seed and the person's id, so the assignment does not depend on the model or the audience size.

A user who logs in keeps the value from earlier draws, so an account can have several values. They are stored in the
list column `lots`. The minimum decides: an account is in the control group if any of its devices is.

>>> people = pl.DataFrame({"user": ["phone"], "account": ["ann"]})
>>> record = pl.DataFrame({"user": ["phone", "laptop"], "account": ["ann", "ann"], "lots": [[0.7], [0.05]]})
>>> get_assignment_values(people, record, seed=0).to_list()
[[0.05, 0.7]]
"""

import hashlib

import polars as pl

from clickheat.applications.campaigns.identity import PERSON_ID


def is_in_control_group(control_fraction: float | pl.Expr) -> pl.Expr:
    """Return whether a row's assignment values put it in the control group, given `control_fraction`.

    The control group of a larger fraction contains that of a smaller one.
    """
    return pl.col("lots").list.min() < control_fraction


def link_accounts(previous_record: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    """Return `previous_record`, with its anonymous users joined to the accounts that `devices` lists for them."""
    anonymous_rows = previous_record.filter(pl.col("account").is_null())
    linked_rows = anonymous_rows.drop("account").join(devices, "user", "left")
    return pl.concat([previous_record.drop_nulls("account"), linked_rows], how="diagonal")


def get_assignment_values(people: pl.DataFrame, previous_record: pl.DataFrame, seed: int) -> pl.Series:
    """Return a list of assignment values per row of `people`: those in `previous_record`, or else one new value."""
    values_by_person = previous_record.select("lots", PERSON_ID)
    # Also match by user id, because the current events may lack the login that linked a user to their account.
    values_by_device = previous_record.select("lots", person="user:" + pl.col("user"))
    previous_values = pl.concat([values_by_person, values_by_device]).explode("lots")
    previous_values = previous_values.group_by("person").agg(pl.col("lots").unique().sort())

    assignments = people.select(PERSON_ID).join(previous_values, "person", "left", maintain_order="left")
    new_values = pl.Series(
        [_hash_to_unit_interval(f"{seed}:{person_id}") for person_id in assignments["person"]], dtype=pl.Float64
    )
    return assignments.select(pl.coalesce("lots", pl.concat_list(pl.lit(new_values)))).to_series()


def compute_control_weight(control_fraction: pl.Expr) -> pl.Expr:
    """Return the odds that a person is mailed, given `control_fraction` and their number of assignment values.

    People with several values are assigned to the control group more often, and also convert more often. Weighting the
    control group by these odds makes it representative of the mailed group.
    """
    mailed_probability = (1 - control_fraction).pow(pl.col("lots").list.len())
    return mailed_probability / (1 - mailed_probability)


def _hash_to_unit_interval(text: str) -> float:
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64
