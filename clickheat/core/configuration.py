"""The configurations that several commands share. `api.configuration` combines them for each command."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from clickheat.core.check_names import CHECK_NAMES
from clickheat.core.errors import ClickheatError
from clickheat.core.options import Config, Option

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

DEFAULT_HORIZON = "7d"
MAX_EPOCHS = 1000
MAX_SEED = 2**31 - 1
TARGET_HELP = "What to predict: any(NAMES), none(NAMES), first(NAMES), count(NAMES) or sum(COLUMN)."

type TableInput = str | PathLike[str] | Sequence[str | PathLike[str]] | pl.DataFrame | pd.DataFrame

SeedOption = Annotated[int, Option("The random seed.")]
TargetWhereOption = Annotated[str | None, Option("A Polars SQL condition on the events that count for --target.")]


@dataclass(frozen=True, kw_only=True)
class ReadConfig(Config):
    """How to read an export."""

    user: Annotated[str | None, Option("The column of user ids.", "inferred")] = None
    time: Annotated[str | None, Option("The column of timestamps.", "inferred")] = None
    event: Annotated[str | None, Option("The column of event names.", "inferred")] = None
    item: Annotated[str | None, Option("The column of item ids.", "inferred")] = None
    value: Annotated[str | None, Option("The column of prices or revenue.", "inferred")] = None
    count: Annotated[str | None, Option("The column that says how many events each row stands for.")] = None
    conversion: Annotated[
        str | None, Option("The event, or in an access log the path, that counts as a conversion.", "inferred")
    ] = None
    timezone: Annotated[str | None, Option("The time zone of days, and of timestamps without one.", "UTC")] = None
    dates: Annotated[str | None, Option("dmy, mdy or ymd, for dates like 04/03/24.", "inferred")] = None
    format: Annotated[str | None, Option("The export's format.", "inferred")] = None
    attributes: Annotated[str | None, Option("More event columns for the models, separated by commas.")] = None
    site: Annotated[
        str | dict[str, Any] | None,
        Option(
            "For access logs: a TOML file that maps URL patterns to events, items, categories and staff.", is_input=True
        ),
    ] = None

    def to_plan(self) -> Any:
        """Return the options that have a value, as a read plan."""
        values = {parameter.name: getattr(self, parameter.name) for parameter in self.list_parameters()}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class SideTableConfig(Config):
    """Tables of user and item attributes."""

    users: Annotated[TableInput | None, Option("A table of attributes per user, dated or not.", is_input=True)] = None
    items: Annotated[TableInput | None, Option("A table of attributes per item, dated or not.", is_input=True)] = None


@dataclass(frozen=True, kw_only=True)
class ShardConfig(Config):
    """Where a large export is processed."""

    scheduler: Annotated[
        str | None, Option("The address of a Dask scheduler whose workers read and score the events.")
    ] = None
    scratch: Annotated[
        str | Path | None,
        Option("A directory or fsspec URL for a large export's temporary files.", "beside --out, if any"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Config):
    """Which decisions of the data validation the user overrides."""

    ignore_check: Annotated[
        Sequence[str] | str | None,
        Option("Skip the validation check with this name, which its message shows.", repeated_metavar="NAME"),
    ] = None
    update_statistics: bool = False  # an option only in `ScoringValidationConfig`

    def __post_init__(self) -> None:
        if unknown_names := self.ignored_checks - set(CHECK_NAMES):
            raise ClickheatError(
                f"--ignore-check cannot be {min(unknown_names)!r}. The checks are: {', '.join(sorted(CHECK_NAMES))}."
            )

    @property
    def ignored_checks(self) -> frozenset[str]:
        """The names in `ignore_check`."""
        return frozenset([self.ignore_check] if isinstance(self.ignore_check, str) else self.ignore_check or ())


@dataclass(frozen=True, kw_only=True)
class ScoringValidationConfig(ValidationConfig):
    """The validation options of the commands that apply a run."""

    update_statistics: Annotated[
        bool, Option("The events contain all users: add their new days to the item statistics and the trend.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class TrainingInputConfig(Config):
    """How to open the events and side tables that a model is trained on."""

    reading: ReadConfig = ReadConfig()
    side_tables: SideTableConfig = SideTableConfig()
    sharding: ShardConfig = ShardConfig()
    validation: ValidationConfig = ValidationConfig()


@dataclass(frozen=True, kw_only=True)
class InputConfig(TrainingInputConfig):
    """How to open the events and side tables that a run is applied to."""

    validation: ScoringValidationConfig = ScoringValidationConfig()


@dataclass(frozen=True, kw_only=True)
class HeatmapConfig(Config):
    """Which moments are rendered, and how. A rendered directory fixes these options."""

    target: Annotated[str | None, Option(TARGET_HELP, "a purchase")] = None
    target_where: TargetWhereOption = None
    labels: Annotated[
        TableInput | None,
        Option("Your own labels: a table of user, time and label, and optionally split and label_time.", is_input=True),
    ] = None
    moments: Annotated[str, Option("When a purchase is predicted: click, start, daily or last.")] = "click"
    horizon: Annotated[
        str | None, Option("The period after a moment that a label covers.", "7d; with --labels, from label_time")
    ] = None
    layout: Annotated[str | None, Option("fine or classic.", "fine; classic for a pretrained ResNet")] = None
    lookback: Annotated[
        str | None,
        Option("How far back the heatmap's bins reach, and how recently a user must have been active.", "7d"),
    ] = None
    bins: Annotated[str | None, Option("The classic layout's bins as width:reach, like 5m:1h,1h:1d,1d:7d.")] = None
    rows: Annotated[str | None, Option("The events to render, separated by commas.", "all")] = None
    measures: Annotated[
        str | None, Option("Numeric event columns to render as rows, like scroll:max,discount:sum.")
    ] = None
    test_from: Annotated[str | date | None, Option("Hold out the moments from this date on.", "the latest 15%")] = None

    def __post_init__(self) -> None:
        if self.target and self.labels is not None:
            raise ClickheatError("--target and --labels both say what to predict. Pass only one of them.")
        if self.target_where and not self.target:
            raise ClickheatError("--target-where filters the events of a target. Pass --target too.")
        if not self.is_conversion and self.moments not in ("click", "daily"):
            raise ClickheatError(
                f"--moments {self.moments} applies only to purchases. Omit it with --target or --labels."
            )

    @property
    def is_conversion(self) -> bool:
        """Whether a purchase is predicted, and not an outcome that the user states."""
        return not self.target and self.labels is None

    @property
    def layout_name(self) -> str:
        """The name of the layout, after applying its default."""
        return self.layout or ("classic" if self.bins else "fine")

    def to_json(self) -> dict[str, Any]:
        """Return the options as JSON values, except for `labels`, which is an input like the events."""
        return {
            "target": self.target,
            "target_where": self.target_where,
            "moments": self.moments,
            "horizon": self.horizon or (None if self.labels is not None else DEFAULT_HORIZON),
            "layout": self.layout_name,
            "lookback": self.lookback,
            "bins": self.bins,
            "rows": self.rows,
            "measures": self.measures,
            "test_from": None if self.test_from is None else str(self.test_from),
        }


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Config):
    """How a model is fitted."""

    seed: SeedOption = 0
    epochs: Annotated[float | None, Option("Passes of a network over the training moments.", "set by the model")] = None
    weights: Annotated[
        str | None,
        Option("A directory with a pretrained ResNet's model.safetensors.", "from huggingface.co", is_input=True),
    ] = None

    def __post_init__(self) -> None:
        if self.epochs is not None and not 0 < self.epochs <= MAX_EPOCHS:
            raise ClickheatError(f"--epochs cannot be {self.epochs}. Give a number above 0 and up to {MAX_EPOCHS}.")
        if not 0 <= self.seed <= MAX_SEED:
            raise ClickheatError(f"--seed cannot be {self.seed}. Give an integer from 0 to {MAX_SEED}.")


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingConfig, HeatmapConfig):
    """The options that determine a fitted model. A run stores them."""

    def __post_init__(self) -> None:
        HeatmapConfig.__post_init__(self)
        TrainingConfig.__post_init__(self)

    def to_json(self) -> dict[str, Any]:
        # `weights` is a local path, and is omitted because the run contains the weights.
        return super().to_json() | {"seed": self.seed, "epochs": self.epochs, "weights": None}

    @classmethod
    def from_json(cls, json_data: dict[str, Any]) -> Self:
        """Parse the result of `to_json`, whose keys are the documented option names."""
        return cls.from_options(json_data)


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(Config):
    """Everything that is needed to build a dataset from an export."""

    input: TrainingInputConfig = TrainingInputConfig()
    settings: Settings = Settings()


@dataclass(frozen=True, kw_only=True)
class ConsentConfig(Config):
    """The columns of the contacts that record consent, besides those that are recognized."""

    consent: Annotated[
        Sequence[str] | str | None,
        Option("A column of the contacts in which yes means consent, or none.", repeated_metavar="COLUMN"),
    ] = None
    sms_consent: Annotated[str | None, Option("A column of the contacts in which yes means consent to SMS.")] = None
    opt_out: Annotated[
        Sequence[str] | str | None,
        Option("A column of the contacts in which yes means a refusal.", repeated_metavar="COLUMN"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class CampaignConfig(Config):
    """Which users an audience contains."""

    rank: Annotated[
        str | None,
        Option("What the list is ordered by: probability, prediction, revenue or churn.", "what the run predicts"),
    ] = None
    top: Annotated[
        int | str | None,
        Option(
            "Keep the highest ranked, control group included: like 5000, or 5%.",
            "the users who account for 80% of the total score",
        ),
    ] = None
    min_probability: Annotated[float, Option("Keep users with at least this probability.")] = 0.0
    abandoned_cart: Annotated[bool, Option("Keep users with a cart and no purchase since.")] = False
    exclude_bought: Annotated[
        str | None,
        Option("Exclude users who bought this recently; 0 excludes none.", "7d; 0 with a target or a label table"),
    ] = None
    control: Annotated[float, Option("The fraction held out in NAME.control.csv, to measure the campaign.")] = 0.1
    seed: Annotated[int, Option("The same seed holds out the same users every night.")] = 0
    day: Annotated[str | date | None, Option("Rank at the start of this date.", "the day after the last event")] = None
