"""`simulate`: write or return the events of a simulated shop or course site."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from clickheat.api.common import parse_options
from clickheat.api.configuration import SimulateConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.files import OutputPath, check_table_suffix, resolve_local_path, write_table, write_table_chunks
from clickheat.core.manifest import MANIFEST_NAME
from clickheat.core.outputs import OutputGuard
from clickheat.core.progress import log
from clickheat.data.simulator.access_log import write_access_log
from clickheat.data.simulator.course_site import simulate_course_cohorts
from clickheat.data.simulator.shop import simulate_cohorts, simulate_reviews

if TYPE_CHECKING:
    import pandas as pd


@parse_options
def simulate(
    out: str | Path | None = None, *, return_frame: bool = True, config: SimulateConfig
) -> "pd.DataFrame | None":
    """Return simulated events. Also write them to `out` (.parquet, .csv or .log), and a shop's reviews to `reviews`.

    With `return_frame=False` the events are only written, which keeps memory bounded for Parquet and CSV.
    """
    _check_output_names(out, config.reviews)
    is_shop = config.business == "shop"
    if not is_shop and (config.reviews or Path(out or "").suffix.lower() == ".log"):
        raise ClickheatError(
            "Only --business shop has reviews and an access log. Write the events to .parquet or .csv."
        )
    events_path = _authorize_output(out) if out else None
    reviews_path = _authorize_output(config.reviews) if config.reviews else None

    simulate_business = simulate_cohorts if is_shop else simulate_course_cohorts
    cohorts: Iterable[pl.DataFrame] = simulate_business(config.users, config.days, config.seed)
    if return_frame:
        cohorts = list(cohorts)
    if events_path:
        event_count = _write_events(cohorts, events_path, config.seed)
        _write_marker(events_path.path)
        log.info(f"Wrote {event_count:,} simulated events of {config.users:,} users to {out}")
    if reviews_path:
        write_table(simulate_reviews(config.users, config.days, config.seed), reviews_path)
        _write_marker(reviews_path.path)
    return pl.concat(cohorts).to_pandas() if return_frame else None


def _check_output_names(events_path: str | Path | None, reviews_path: str | Path | None) -> None:
    if events_path and Path(events_path).suffix.lower() not in (".parquet", ".csv", ".log"):
        raise ClickheatError(f"Cannot tell how to write {events_path}. End the name in .parquet, .csv or .log.")
    if reviews_path:
        check_table_suffix(reviews_path)
        if events_path and resolve_local_path(events_path) == resolve_local_path(reviews_path):
            raise ClickheatError("--out and --reviews name the same file. Give them different names.")


def _authorize_output(path: str | Path) -> OutputPath:
    return OutputGuard().authorize_file(path, _is_unmodified_simulation, "an unmodified file of `simulate`")


def _write_events(cohorts: Iterable[pl.DataFrame], path: OutputPath, seed: int) -> int:
    """Write `cohorts` to `path`, and return the event count."""
    if Path(str(path)).suffix.lower() != ".log":
        return write_table_chunks(cohorts, path)
    events = pl.concat(cohorts)
    write_access_log(events, path, seed)
    return len(events)


def _get_marker(path: Path) -> tuple[Path, bytes]:
    """Return the path of the hidden file that marks `path` as simulated, and its content while `path` is unmodified.

    The column names cannot serve as the marker, because a real export may have the same ones.
    """
    status = path.stat()
    content = f"simulated {status.st_size} {status.st_mtime_ns}\n".encode()
    return path.with_name(f".{path.name}{MANIFEST_NAME}"), content


def _write_marker(path: Path) -> None:
    marker_path, content = _get_marker(path)
    marker_path.write_bytes(content)


def _is_unmodified_simulation(path: Path) -> bool:
    marker_path, content = _get_marker(path)
    return marker_path.is_file() and marker_path.read_bytes() == content
