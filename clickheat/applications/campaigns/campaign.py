"""The selection options of `audience`, validated and parsed."""

import math
import re
from dataclasses import dataclass
from datetime import date
from typing import Self

from clickheat.core.configuration import CampaignConfig
from clickheat.core.durations import parse_duration
from clickheat.core.errors import ClickheatError
from clickheat.tasks.task import Task

RANK_DESCRIPTIONS = {  # the values of --rank for a conversion task; each is a column of `score`
    "probability": "conversion probability",
    "revenue": "expected revenue",
    "churn": "churn probability",
}
RANK_COLUMNS = (*RANK_DESCRIPTIONS, "prediction")
DEFAULT_EXCLUSION_PERIOD = "7d"  # for a conversion task


@dataclass(frozen=True, kw_only=True)
class Campaign:
    """Which people an audience contains."""

    rank: str  # one of RANK_COLUMNS
    uses_default_selection: bool  # none of --top, --min-probability and --abandoned-cart was passed
    max_count: int | None  # from --top
    max_percentage: float | None  # from --top
    min_probability: float
    abandoned_cart: bool
    exclusion_period_us: int  # how long a purchase excludes a person; 0 excludes nobody
    control_fraction: float
    seed: int
    day: str | date | None

    @classmethod
    def from_config(cls, config: CampaignConfig, task: Task) -> Self:
        """Parse `config`. A value that is invalid, or does not apply to `task`, raises ClickheatError."""
        if "min_probability" in config.explicit_options and not task.objective.is_classification:
            raise ClickheatError(
                f"--min-probability does not apply, because this run predicts {task.outcome_description}, which is "
                "an amount. Limit the audience with --top."
            )
        if not 0 <= config.min_probability <= 1:
            raise ClickheatError(f"--min-probability cannot be {config.min_probability}. Pass a number from 0 to 1.")
        if not 0 <= config.control < 1:
            raise ClickheatError(
                f"--control cannot be {config.control}. Pass a fraction of at least 0 and below 1, such as 0.1."
            )
        max_count, max_percentage = _parse_top(config.top)
        has_explicit_limit = config.top is not None or "min_probability" in config.explicit_options
        exclusion_period = config.exclude_bought
        if exclusion_period is None:
            exclusion_period = DEFAULT_EXCLUSION_PERIOD if task.is_conversion else "0"
        has_no_exclusion = str(exclusion_period) in ("0", "0d")
        return cls(
            rank=_resolve_rank(config.rank, task),
            uses_default_selection=not (has_explicit_limit or config.abandoned_cart),
            max_count=max_count,
            max_percentage=max_percentage,
            min_probability=config.min_probability,
            abandoned_cart=config.abandoned_cart,
            exclusion_period_us=0 if has_no_exclusion else parse_duration(exclusion_period),
            control_fraction=config.control,
            seed=config.seed,
            day=config.day,
        )

    def get_top_count(self, eligible_count: int) -> int:
        """Return how many of `eligible_count` people the `top` option selects."""
        if self.max_percentage is not None:
            return math.ceil(eligible_count * self.max_percentage / 100)
        return min(self.max_count or eligible_count, eligible_count)


def _resolve_rank(rank: str | None, task: Task) -> str:
    """Return the column by which the option `rank` orders an audience of `task`."""
    if rank is not None and rank not in RANK_COLUMNS:
        raise ClickheatError(f"--rank cannot be {rank!r}. Choose from {', '.join(RANK_COLUMNS)}.")
    outcome_rank = "revenue" if task.outcome_name == "value" else task.outcome_name  # of sum(value) or none(*)
    if rank in (None, task.objective.score_column, outcome_rank):
        return task.objective.score_column
    if task.is_conversion and rank in RANK_DESCRIPTIONS:
        return rank
    example_target = "none(*)" if rank in ("churn", "probability") else "sum(value)"
    raise ClickheatError(
        f"--rank {rank} does not apply, because this run predicts {task.outcome_description}. Omit --rank to order "
        f"the audience by that, or train a run with a target such as --target '{example_target}'."
    )


def _parse_top(top: int | str | None) -> tuple[int | None, float | None]:
    """Return the count and the percentage that `top` specifies. At most one of them is not None."""
    if top is None:
        return None, None
    text = str(top).strip()
    if text.isdecimal() and int(text) > 0:
        return int(text), None
    if re.fullmatch(r"\d*\.?\d+%", text):
        percentage = float(text.removesuffix("%"))
        if 0 < percentage <= 100:
            return None, percentage
    raise ClickheatError(f"--top cannot be {top!r}. Pass a number of people such as 5000, or a percentage such as 5%.")
