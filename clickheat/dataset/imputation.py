"""Hot-deck imputation for undated side tables, which hides from a model who is in the table.

A table that was exported after the events tends to list, or to describe more fully, those who bought. Each missing
value is therefore copied from a *donor*: a row of the same table, selected by a hash of the id.

>>> donors = pl.DataFrame({"age": [-1.0, 1.0]})
>>> codes = impute_codes(pl.DataFrame({"age": [0.5, None, None]}), pl.Series(["ada", "bob", None]), donors)
>>> codes["age"].abs().to_list()
[0.5, 1.0, None]
"""

import hashlib
from contextlib import suppress

import numpy as np
import polars as pl

from clickheat.data.timeline.factorization import factorize

DIGEST_BYTES = 16  # as in the server's database, so that it can select the donor of a user whose id it does not store
DIGEST_ID_PREFIX = "\0"


def select_donors(key: str, table: pl.DataFrame, training_ids: pl.Series) -> pl.DataFrame:
    """Return the codes of `training_ids` in the encoded `table`, without ids and with their own nulls imputed.

    Rows of other ids are excluded. They can have another distribution, by which a model would recognize imputed values.
    """
    codes = table.filter(pl.col(key).is_in(training_ids.implode())).drop(key)
    shuffled_codes = codes[np.random.default_rng(0).permutation(len(codes))]
    return shuffled_codes.select(pl.all().forward_fill().backward_fill())


def impute_codes(codes: pl.DataFrame, ids: pl.Series, donors: pl.DataFrame) -> pl.DataFrame:
    """Return `codes`, which has one row for each of `ids`, with each null replaced by the code of that id's donor.

    The row of a null id, such as that of a moment without an item, remains null.
    """
    is_incomplete = codes.select(pl.any_horizontal(pl.all().is_null())).to_series() & ids.is_not_null()
    row_indices = is_incomplete.arg_true()
    if donors.is_empty() or row_indices.is_empty():
        return codes
    distinct_ids, id_codes = factorize(ids.gather(row_indices), sort=False)
    donor_indices = np.array([_hash_id(plain_id) % len(donors) for plain_id in distinct_ids.to_list()])
    row_donors = pl.repeat(None, len(codes), dtype=pl.Int64, eager=True).scatter(row_indices, donor_indices[id_codes])
    return pl.DataFrame(
        [column.zip_with(column.is_not_null(), donors[column.name].gather(row_donors)) for column in codes]
    )


def format_digest_id(digest: bytes) -> str:
    """Return a substitute for the id whose BLAKE2b hash is `digest`. Both have the same donor."""
    return DIGEST_ID_PREFIX + digest.hex()


def _hash_id(plain_id: str) -> int:
    if len(plain_id) == 1 + 2 * DIGEST_BYTES and plain_id.startswith(DIGEST_ID_PREFIX):
        with suppress(ValueError):
            return int(plain_id[1:], 16)
    return int.from_bytes(hashlib.blake2b(plain_id.encode(), digest_size=DIGEST_BYTES).digest())
