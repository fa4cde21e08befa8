"""Inject defects into simulated shops, and count the detected defects and the false findings."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import polars as pl
from common import DATASET_NAMES, format_table, get_dataset_directory, select_by_mode, write_page

import clickheat
from clickheat.applications.findings.detection import find_shortfalls
from clickheat.data.simulator.shop import simulate_events

USER_COUNTS = select_by_mode((4000, 15_000), trial=(300,))
SEED_COUNT = select_by_mode(8, trial=1)
BROWSER_PROBABILITIES = {"Chrome": 0.55, "Safari": 0.25, "Firefox": 0.12, "Edge": 0.08}
ATTRIBUTE_COLUMNS = ["device", "source", "country", "browser"]
ITEM_COLUMNS = ["item", "category"]

IS_PURCHASE = pl.col("event") == "purchase"
IS_TABLET = pl.col("device") == "tablet"
IS_DESKTOP = pl.col("device") == "desktop"
IS_EVEN_USER = pl.col("user").str.slice(1).cast(int) % 2 == 0
IS_IN_LAST_THREE_WEEKS = pl.col("time") >= datetime(2024, 4, 12, tzinfo=UTC)
# Each defect's name, with the predicate of the events that it removes and the expected prefix of its finding's subject.
DEFECTS = {
    "tablets' purchases": (IS_PURCHASE & IS_TABLET, "device = tablet"),
    "Safari's purchases in the last 3 weeks": (
        IS_PURCHASE & (pl.col("browser") == "Safari") & IS_IN_LAST_THREE_WEEKS,
        "browser = Safari and day >=",
    ),
    "one category's purchases": (IS_PURCHASE & (pl.col("category") == "toys"), "category = toys"),
    "half of desktops' purchases": (IS_PURCHASE & IS_DESKTOP & IS_EVEN_USER, "device = desktop"),
    "half of tablets' purchases": (IS_PURCHASE & IS_TABLET & IS_EVEN_USER, "device = tablet"),
    "tablets' checkouts and purchases": (
        pl.col("event").is_in(["checkout", "purchase"]) & IS_TABLET,
        "device = tablet",
    ),
}

SIMULATED_TEXT = (
    f"**These shops are simulated**, {SEED_COUNT} of each size, with events removed to inject a defect. A defect is "
    "detected if a finding names its group. Missing ÷ removed is the median ratio of that finding's missing orders "
    "to the removed orders. Other findings are false positives, or attribute the defect to the wrong group. In the "
    "unmodified shop, devices, sources, countries and items have ordinary differences; shuffled groups have none."
)
REAL_DATASETS_TEXT = (
    "These are the `train` splits of the public datasets. Their true defects are unknown. Only GA4 has attributes."
)


def simulate_shop(user_count: int, seed: int) -> pl.DataFrame:
    """Return the events of `user_count` simulated users, with a random browser for each user."""
    events = simulate_events(user_count, seed=seed)
    rng = np.random.default_rng(seed)
    browsers = rng.choice(list(BROWSER_PROBABILITIES), user_count + 1, p=list(BROWSER_PROBABILITIES.values()))
    user_number = events["user"].rank("dense").to_numpy()  # starts at 1
    return events.with_columns(browser=browsers[user_number])


def shuffle_groups(events: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Return `events` with attributes permuted among users, and items permuted among events of the same name."""
    first_events = events.unique("user", keep="first", maintain_order=True)
    shuffled_attributes = first_events.select("user", pl.struct(ATTRIBUTE_COLUMNS).shuffle(seed).struct.unnest())
    events = events.with_columns(pl.struct(ITEM_COLUMNS).shuffle(seed).over("event").struct.unnest())
    return events.drop(ATTRIBUTE_COLUMNS).join(shuffled_attributes, "user")


def make_variants(events: pl.DataFrame, seed: int) -> dict[str, tuple[pl.DataFrame, str | None]]:
    """Return each variant of `events`, with the expected prefix of its finding's subject, or None for a control."""
    variants = {}
    for defect_name, (is_removed, expected_subject) in DEFECTS.items():
        variants[defect_name] = (events.filter(~is_removed.fill_null(False)), expected_subject)
    variants["nothing"] = (events, None)
    defective_events, _ = variants["tablets' purchases"]
    variants["tablets' purchases, then groups shuffled"] = (shuffle_groups(defective_events, seed), None)
    return variants


def evaluate_simulated_shop(user_count: int, seed: int) -> Iterator[dict[str, object]]:
    """Yield the detection result for each variant of the shop with `user_count` users and `seed`."""
    original_events = simulate_shop(user_count, seed)
    original_order_count = len(original_events.filter(IS_PURCHASE))
    for variant_name, (events, expected_subject) in make_variants(original_events, seed).items():
        shortfalls = find_shortfalls(clickheat.read(events)).shortfalls
        matches = [
            shortfall for shortfall in shortfalls if expected_subject and shortfall.subject.startswith(expected_subject)
        ]
        is_detected = bool(matches)
        removed_order_count = original_order_count - len(events.filter(IS_PURCHASE))
        missing_ratio = None
        if is_detected:
            missing_ratio = (matches[0].expected_orders - matches[0].orders) / removed_order_count
        yield {
            "Users": f"{user_count:,}",
            "Removed": variant_name,
            "removed_order_count": removed_order_count,
            "is_detected": is_detected if expected_subject else None,
            "other_finding_count": len(shortfalls) - is_detected,
            "missing_ratio": missing_ratio,
        }


def make_simulated_table() -> pl.DataFrame:
    """Return the detection results for each shop size and variant, aggregated over seeds."""
    rows = []
    for user_count in USER_COUNTS:
        for seed in range(SEED_COUNT):
            rows += evaluate_simulated_shop(user_count, seed)
    results = pl.DataFrame(rows, infer_schema_length=None)
    has_defect = pl.col("is_detected").count() > 0
    return results.group_by("Users", "Removed", maintain_order=True).agg(
        pl.col("removed_order_count").mean().round().cast(int).alias("Orders removed"),
        pl.when(has_defect).then(pl.col("is_detected").sum()).alias(f"Detected, of {SEED_COUNT}"),
        pl.col("missing_ratio").cast(float).median().alias("Missing ÷ removed"),
        pl.col("other_finding_count").sum().alias(f"Other findings, in all {SEED_COUNT}"),
    )


def evaluate_real_dataset(dataset_name: str) -> Iterator[dict[str, object]]:
    """Yield a table row for `dataset_name` and, if it records devices, another with mobile purchases removed."""
    events = clickheat.read(get_dataset_directory(dataset_name) / "train")
    variants = {"nothing": events}
    if "device" in events.attributes:
        is_mobile_purchase = IS_PURCHASE & pl.col("device").eq_missing("mobile")
        filtered_table = events.table.filter(~is_mobile_purchase)
        removed_order_count = len(events.table) - len(filtered_table)
        variants[f"mobiles' {removed_order_count} purchases"] = replace(events, table=filtered_table)
    for variant_name, variant_events in variants.items():
        findings = find_shortfalls(variant_events)
        descriptions = [
            f"{shortfall.subject}: {shortfall.orders} of {shortfall.expected_orders:.0f} orders"
            for shortfall in findings.shortfalls
        ]
        yield {
            "Data": dataset_name,
            "Removed": variant_name,
            "Groups": f"{findings.tested_group_count:,}",
            "Findings": "; ".join(descriptions).replace("|", r"\|") or "none",
        }


def main() -> None:
    simulated_table = make_simulated_table()
    real_rows = [row for dataset_name in DATASET_NAMES for row in evaluate_real_dataset(dataset_name)]
    write_page(
        __file__,
        "# Findings",
        "The method is in [docs/findings.md](../docs/findings.md).",
        "## Simulated shops",
        SIMULATED_TEXT,
        format_table(simulated_table, digits=2),
        "## Real datasets",
        REAL_DATASETS_TEXT,
        format_table(pl.DataFrame(real_rows)),
    )


if __name__ == "__main__":
    main()
