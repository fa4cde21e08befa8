"""Test whether purchase rules like the published ones hold on other shops, and while a session is in progress."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from common import DATASET_NAMES, SIMULATED_USER_COUNT, format_table, get_dataset_directory, select_by_mode, write_page

import clickheat

TOP_RULE_COUNT = 3
LARGEST_CATEGORY_COUNT = 3
PAPER_LIMITS = {"min_support": 0.01, "min_confidence": 0.8}
OPTION_SETS = select_by_mode((PAPER_LIMITS, {}, {"thresholds": "quantiles"}), trial=({},))
OPTIONAL_FEATURES = ("source", "login", "cart")

METHOD_TEXT = (
    "The method is in [docs/studies.md](../docs/studies.md#purchase-rules). **The data differs from the paper's**, "
    "whose bookshop log is not available. The real datasets are the `train` splits of Retailrocket's recommender "
    "data, Google's GA4 sample and Alibaba's Taobao UserBehavior. They are event exports, and none records logins, "
    "on which both published rules depend. The paper's limits are 1% support and 80% confidence. The default limits "
    "are a tenth of the shop's buyers and twice its odds of buying."
)
PUBLISHED_TABLE = """\
| Group | Sessions | Buying | Strongest rule | Support | Support, 6+ pages | Confidence |
| --- | --- | --- | --- | --- | --- | --- |
| traditional | 5,415 | 3.82% | logged in, 30 to 74 pages, 10 to 25 minutes | 1.09% | 2.51% | 92% |
| innovative | 6,171 | 7.55% | from paid search, logged in, added to the cart, over 45 pages | just over 1% | | 89% |"""
PUBLISHED_TEXT = "These figures are for complete sessions, and for the same sessions from which the rules were mined."
GROUPS_TEXT = (
    "The last two rows partition Retailrocket as the paper partitions its shop: into sessions that viewed any of the "
    "three categories with the most items, and sessions that viewed only other categories. Such a partition is "
    "confounded with length, because a long session is more likely to include any given category."
)
RULES_TEXT = (
    f"The next table lists each run's {TOP_RULE_COUNT} best rules by live confidence, or the rules nearest to "
    "qualifying. Later is the confidence on the latest 15% of sessions, which were held out from mining. Live is the "
    "confidence at the click where the rule first holds before a purchase; a rule is predictive only if that is well "
    "above the fraction of sessions that buy."
)


class GroupResult(NamedTuple):
    """The result of `clickheat.rules` for one group of sessions."""

    summary_row: dict[str, object]
    top_rules: pl.DataFrame


def format_percentage(column: str, digits: int = 0) -> pl.Expr:
    """Return an expression that formats the fractions in `column` as percentages with `digits` decimal places."""
    return pl.col(column).map_elements(lambda fraction: f"{fraction:.{digits}%}", pl.String)


def summarize_group(key_columns: dict[str, str], sessions: pl.DataFrame, rules: pl.DataFrame) -> GroupResult:
    """Return the table rows for one group's `sessions` and `rules`. Every row starts with `key_columns`."""
    feature_names = [name for name in OPTIONAL_FEATURES if name in sessions.columns]
    summary_row = key_columns | {
        "Sessions": f"{len(sessions):,}",
        "Buying": f"{sessions['buy'].mean():.2%}",
        "Features besides L, D and M": ", ".join(feature_names),
        "Rules that qualify": rules["qualifies"].sum(),
    }
    top_rules = rules.head(TOP_RULE_COUNT).select(
        *(pl.lit(value).alias(column) for column, value in key_columns.items()),
        pl.col("sentence").str.replace(": .*", "").alias("Rule"),
        format_percentage("support", digits=2).alias("Support"),
        format_percentage("support_6plus", digits=2).alias("Support, 6+ pages"),
        format_percentage("confidence").alias("Confidence"),
        pl.col("lift").alias("Lift"),
        format_percentage("later_confidence").alias("Later"),
        format_percentage("live_confidence").alias("Live"),
        pl.col("shortfall").cast(pl.String).alias("Unmet limits"),
    )
    return GroupResult(summary_row, top_rules)


def mine_rules(dataset_name: str, events_path: Path, output_directory: Path, **options: Any) -> list[GroupResult]:
    """Run `clickheat.rules` on `events_path` with `options`, and return the result for each group of sessions."""
    rules = pl.from_pandas(clickheat.rules(events_path, output_directory, force=True, **options))
    sessions = pl.read_parquet(output_directory / "sessions.parquet")
    results = []
    for group_sessions in sessions.sort("group").partition_by("group"):
        group_name = group_sessions["group"][0]
        key_columns = {
            "Data": dataset_name if group_name == "all" else f"{dataset_name}, {group_name}",
            "Thresholds": options.get("thresholds", "paper"),
            "Limits": "paper" if "min_support" in options else "default",
        }
        results.append(summarize_group(key_columns, group_sessions, rules.filter(group=group_name)))
    return results


def mine_rules_by_category(output_directory: Path) -> list[GroupResult]:
    """Mine Retailrocket's sessions in two groups: those that viewed its largest categories, and the others."""
    dataset_directory = get_dataset_directory("retailrocket")
    items_path = dataset_directory / "items.parquet"
    item_categories = pl.read_parquet(items_path).drop_nulls("categoryid").unique(["itemid", "categoryid"])
    category_sizes = item_categories.group_by("categoryid").len().sort("len", "categoryid", descending=True)
    largest_categories = category_sizes["categoryid"].head(LARGEST_CATEGORY_COUNT).to_list()
    groups = {f"{LARGEST_CATEGORY_COUNT} largest categories": largest_categories, "other categories": "*"}
    return mine_rules(
        "retailrocket", dataset_directory / "train", output_directory, groups=groups, items=items_path, **PAPER_LIMITS
    )


def main() -> None:
    results = []
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "out")
        log_path = Path(directory, "shop.log")
        clickheat.simulate(log_path, users=SIMULATED_USER_COUNT)
        events_paths = {dataset_name: get_dataset_directory(dataset_name) / "train" for dataset_name in DATASET_NAMES}
        events_paths["simulated log"] = log_path
        for dataset_name, events_path in events_paths.items():
            for options in OPTION_SETS:
                results += mine_rules(dataset_name, events_path, output_directory, **options)
        results += mine_rules_by_category(output_directory)
    write_page(
        __file__,
        "# Purchase rules",
        METHOD_TEXT,
        "## Published results",
        PUBLISHED_TABLE,
        PUBLISHED_TEXT,
        "## Replication",
        GROUPS_TEXT,
        format_table(pl.DataFrame([result.summary_row for result in results])),
        RULES_TEXT,
        format_table(pl.concat(result.top_rules for result in results), digits=1),
    )


if __name__ == "__main__":
    main()
