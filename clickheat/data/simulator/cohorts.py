"""What the simulators share: the start time, and the division of the users into cohorts with distinct ids."""

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError

START_TIME_US = 19_786 * DAY  # Monday 4 March 2024
MAX_DAY_COUNT = 3650
USERS_PER_COHORT = 200_000  # bounds the memory used to write a large file


def split_cohorts(user_count: int, day_count: int, seed: int) -> list[range]:
    """Return the user indices of each cohort, after checking the arguments of the simulation."""
    if user_count < 1 or not 1 <= day_count <= MAX_DAY_COUNT or seed < 0:
        raise ClickheatError(
            f"A simulation needs --users of 1 or more, --days of 1 to {MAX_DAY_COUNT} and --seed of 0 or more."
        )
    user_offsets = range(0, user_count, USERS_PER_COHORT)
    return [range(offset, min(offset + USERS_PER_COHORT, user_count)) for offset in user_offsets]


def sample_user_ids(cohort: range, rng: np.random.Generator) -> pl.Series:
    """Return the ids of the users in `cohort`, in a random order so that an id reveals nothing."""
    user_numbers = pl.Series(rng.permutation(len(cohort)) + cohort.start + 1)
    return "u" + user_numbers.cast(pl.String).str.zfill(6)
