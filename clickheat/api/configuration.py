"""The configuration of each command. To add an option, add a field here.

The command line imports this module, so it must not import a heavy library.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated

from clickheat.core.configuration import (
    TARGET_HELP,
    CampaignConfig,
    ConsentConfig,
    DatasetConfig,
    HeatmapConfig,
    InputConfig,
    ReadConfig,
    ScoringValidationConfig,
    SeedOption,
    ShardConfig,
    TableInput,
    TargetWhereOption,
    ValidationConfig,
)
from clickheat.core.errors import ClickheatError
from clickheat.core.options import Config, Option

DEFAULT_MODEL = "blend"
DEMO_DIRECTORY = Path("runs/demo")
MAX_PORT = 65535
NAME_BY_BUSINESS = {"shop": "shop", "course": "course site"}

# Options that the Python functions also accept by position.
MomentsOption = Annotated[TableInput | None, Option("A table of the moments to use, with columns user and time.")]
ModelOption = Annotated[str, Option("A model from docs/models.md. An invalid name lists them all.")]
ModelListOption = Annotated[Sequence[str] | str | None, Option("Separated by commas.", "all but the pretrained")]
VisitorOption = Annotated[str | int | None, Option("The user's id.", "explain all users together")]

NetworkOption = Annotated[
    str | None, Option("Which network of a `run` directory to use: daily or click.", "daily, if it has one")
]


@dataclass(frozen=True, kw_only=True)
class DirectoryConfig(Config):
    """The base class of commands that write a directory."""

    force: Annotated[bool, Option("Replace an existing directory of the same kind.")] = False


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Config):
    """The options of `inspect`, and the base class of other commands that read events without side tables."""

    reading: ReadConfig = ReadConfig()
    sharding: ShardConfig = ShardConfig()
    validation: ValidationConfig = ValidationConfig()


@dataclass(frozen=True, kw_only=True)
class FitConfig(DirectoryConfig, DatasetConfig):
    """The options of `train`, `compare` and `run`."""


@dataclass(frozen=True, kw_only=True)
class BusinessConfig(Config):
    """The base class of commands that simulate events."""

    business: Annotated[str, Option("What to simulate: shop, or course for a course site with subscriptions.")] = "shop"

    def __post_init__(self) -> None:
        if self.business not in NAME_BY_BUSINESS:
            raise ClickheatError(f"--business cannot be {self.business!r}. Choose from {', '.join(NAME_BY_BUSINESS)}.")


@dataclass(frozen=True, kw_only=True)
class DemoConfig(DirectoryConfig, BusinessConfig):
    seed: SeedOption = 0
    classic: Annotated[bool, Option("Render PNGs and fine-tune a pretrained ResNet on them.")] = False


@dataclass(frozen=True, kw_only=True)
class SimulateConfig(BusinessConfig):
    users: Annotated[int, Option("The number of users.")] = 15_000
    days: Annotated[int, Option("The number of days.")] = 60
    seed: SeedOption = 0
    reviews: Annotated[str | Path | None, Option("Also write the items' reviews: .parquet or .csv.")] = None


@dataclass(frozen=True, kw_only=True)
class MakeLabelsConfig(ExportConfig):
    target: Annotated[str | None, Option(TARGET_HELP)] = None
    target_where: TargetWhereOption = None
    horizon: Annotated[str | None, Option("The period after a moment that a label covers.", "7d")] = None
    lookback: Annotated[str | None, Option("How recently a user must have been active.", "7d")] = None


@dataclass(frozen=True, kw_only=True)
class RenderConfig(DirectoryConfig, ExportConfig):
    heatmap: HeatmapConfig = HeatmapConfig()
    seed: SeedOption = 0
    raw: Annotated[bool, Option("Write counts in place of intensities from 1 to 50.")] = False
    png: Annotated[bool, Option("Also write one image per moment, under images/.")] = False


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(Config):
    input: InputConfig = InputConfig()
    moments: NetworkOption = None


@dataclass(frozen=True, kw_only=True)
class TopLossesConfig(Config):
    count: Annotated[int, Option("The number of underpredicted moments, and of overpredicted ones.")] = 6
    visitors: Annotated[str | None, Option("Only new, or only returning users.")] = None
    clicks: Annotated[str | int | None, Option("Only sessions with this many clicks: like 1, 2-5 or 6+.")] = None


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(Config):
    input: InputConfig = InputConfig()
    at: Annotated[str | datetime | None, Option("The time to explain.", "as for `score`")] = None


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(DirectoryConfig, EmbedConfig):
    k: Annotated[int | None, Option("The number of segments.", "as saved, else selected automatically")] = None
    refit: Annotated[bool, Option("Fit new segments in place of the saved ones.")] = False
    segments: Annotated[str | Path | None, Option("The file that stores the segments.", "in the run")] = None


@dataclass(frozen=True, kw_only=True)
class AudienceConfig(Config):
    input: InputConfig = InputConfig()
    campaign: CampaignConfig = CampaignConfig()
    contacts: Annotated[
        TableInput | None, Option("A table with user or account, email or phone, and any consent.", is_input=True)
    ] = None
    consent_columns: ConsentConfig = ConsentConfig()
    for_: Annotated[
        Sequence[str] | str | None,
        Option("Also write NAME.PLATFORM.csv for any of google-ads,meta,klaviyo,ga4.", flag="--for"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(DirectoryConfig):
    input: InputConfig = InputConfig()
    audience: Annotated[
        Sequence[str | Path] | str | Path | None,
        Option(
            "A list that was mailed: compare it with its control group instead.", repeated_metavar="LIST", is_input=True
        ),
    ] = None
    labels: Annotated[
        TableInput | None,
        Option("The outcomes, if the run was trained on a label table: user, time and label.", is_input=True),
    ] = None


@dataclass(frozen=True, kw_only=True)
class StudyConfig(DirectoryConfig, ExportConfig):
    test_from: Annotated[str | None, Option("The date on which the test period begins.", "the latest 15%")] = None


@dataclass(frozen=True, kw_only=True)
class TrendinessConfig(StudyConfig):
    reviews: Annotated[
        TableInput | None, Option("One row per review, or dated running totals per item.", is_input=True)
    ] = None
    country: Annotated[str | None, Option("The country whose public holidays count, like US or DE-BY.")] = None
    cnn: Annotated[bool, Option("Also fit cnn, for comparison on the test period.")] = True
    seed: SeedOption = 0


@dataclass(frozen=True, kw_only=True)
class RulesConfig(StudyConfig):
    groups: Annotated[
        Mapping[str, Sequence[str]] | Sequence[str] | str | None,
        Option(
            "A customer group, like innovative=audio,films or rest=*. A session joins the first group of which it "
            "viewed a category.",
            "one group",
            flag="--group",
            repeated_metavar="NAME=CATEGORIES",
        ),
    ] = None
    items: Annotated[
        TableInput | None, Option("A table of items' categories, dated or not, for --group.", is_input=True)
    ] = None
    thresholds: Annotated[
        str, Option("The boundaries of short, medium and long: paper, quantiles, or like 25,45,300,900,10,20.")
    ] = "paper"
    min_support: Annotated[
        float | None,
        Option("The minimum fraction of sessions that match a rule and buy. The paper's is 0.01.", "a tenth of buyers"),
    ] = None
    min_confidence: Annotated[
        float | None,
        Option("The minimum fraction of a rule's matches that buy. The paper's is 0.8.", "twice the shop's odds"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ServeConfig(ExportConfig):
    validation: ScoringValidationConfig = ScoringValidationConfig()
    port: Annotated[int, Option("0 selects a free port.")] = 8000
    host: Annotated[str, Option("Any address but loopback needs a token.")] = "127.0.0.1"
    token: Annotated[str | None, Option("A secret that callers must send.", envvar="CLICKHEAT_TOKEN")] = None
    state: Annotated[str | Path | None, Option("The directory for acknowledged events.", "RUN.state")] = None
    history: Annotated[
        TableInput | None,
        Option("Earlier events, for users' histories and item statistics.", repeated_metavar="EVENTS", is_input=True),
    ] = None

    def __post_init__(self) -> None:
        if not 0 <= self.port <= MAX_PORT:
            raise ClickheatError(f"--port cannot be {self.port}. Give a number up to {MAX_PORT}, or 0 for a free one.")
        history_options = self.reading.explicit_options | self.sharding.explicit_options
        history_options |= self.validation.explicit_options
        if history_options and self.history is None:
            flag = min(history_options).replace("_", "-")
            raise ClickheatError(f"--{flag} says how to read --history. Pass that too, or leave the option out.")
