"""`audience`: build a ranked list for a campaign with a saved model, and write its files."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from clickheat.api.common import make_output_guard, parse_options
from clickheat.api.configuration import AudienceConfig
from clickheat.applications.campaigns.archive import archive_campaign
from clickheat.applications.campaigns.audience import Audience, build_audience
from clickheat.applications.campaigns.campaign import RANK_DESCRIPTIONS, Campaign
from clickheat.applications.campaigns.contacts import Contacts
from clickheat.applications.campaigns.draw_record import (
    AMOUNT_COLUMN,
    CONTROL_GROUP,
    MAILED_GROUP,
    RECORD_SCHEMA,
    get_control_path,
    get_record_path,
    get_sibling_path,
    list_audience_columns,
    read_latest_record,
)
from clickheat.applications.campaigns.summary import AudienceSummary, MissingAudience
from clickheat.applications.campaigns.uploads import PLATFORMS, find_stream_ids, match_contacts, parse_platforms
from clickheat.core.configuration import CampaignConfig, SideTableConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.files import OutputPath, resolve_local_path, write_file_atomically, write_table
from clickheat.core.manifest import DirectoryManifest
from clickheat.core.outputs import DEFAULT_AUDIENCE_FILE_NAME, OutputGuard
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, VENDORS
from clickheat.data.ingest.parsing.fields import find_name
from clickheat.data.shards.shards import Shards
from clickheat.inference.model_selection import load_daily_run
from clickheat.inference.run import Run
from clickheat.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

RECORD_KEY = "record"  # among the output paths, whose other keys are the groups and the platforms


@parse_options
def audience(
    run: Run | str | Path,
    events: Source,
    *,
    out: str | Path | None = None,
    return_frame: bool = True,
    config: AudienceConfig,
) -> "pd.DataFrame | None":
    """Return the people to contact, ordered by `rank`. The control group is never among them.

    With `out="list.csv"`, also write `list.control.csv`, the record `list.draw.parquet`, and a file such as
    `list.meta.csv` for each platform in `for_`. The files that these replace are kept in `list.archive/`.
    `return_frame=False` only writes the files, without importing pandas.
    """
    daily_run = enable_account_ids(load_daily_run(run))
    campaign = Campaign.from_config(config.campaign, daily_run.task)
    platforms = parse_platforms(config.for_ or [])
    if platforms and out is None:
        raise ClickheatError("--for needs --out to name its files after.")
    guard = make_output_guard(config, run, events)
    output_paths = {} if out is None else _authorize_outputs(guard, out, daily_run.task, platforms)
    contacts = _read_contacts(config, platforms)
    record_directory = None if out is None else resolve_local_path(get_record_path(out)).parent
    previous_record = read_latest_record(record_directory, config.campaign.seed)
    if "ga4" in platforms:
        daily_run = _enable_stream_ids(daily_run)

    uploads: dict[str, pl.DataFrame] = {}
    with daily_run.open_events(events, config.input) as shards:
        if contacts:
            contacts = contacts.adapt_to_user_column(shards.metadata.column_sources.get("user", ""))
        result = build_audience(daily_run, shards, campaign, previous_record, config.input.side_tables, contacts)
        if contacts or platforms:
            result, uploads = match_contacts(result, contacts, platforms, find_stream_ids(shards))
        summary = AudienceSummary.from_audience(result, daily_run, shards, None if out is None else str(out))
    if out is not None:
        _replace_outputs(result, uploads, output_paths, guard)

    log.info(summary.format_summary())
    for platform, upload in uploads.items():
        log.info(f"Wrote {len(upload):,} rows to {output_paths[platform]}")
    return result.get_group_table(MAILED_GROUP).to_pandas() if return_frame else None


def write_default_audience(
    daily_run: Run, shards: Shards, run_directory: Path, previous_directory: Path
) -> AudienceSummary | MissingAudience:
    """Write an audience with default options into `run_directory`.

    People keep the group that they have in `previous_directory`, which the run replaces.
    """
    config = CampaignConfig()
    previous_record = read_latest_record(previous_directory, config.seed)
    campaign = Campaign.from_config(config, daily_run.task)
    logged_check = "reader_warnings"  # training has already logged its issues
    result = build_audience(daily_run, shards, campaign, previous_record, SideTableConfig(), skipped_check=logged_check)
    audience_path = run_directory / DEFAULT_AUDIENCE_FILE_NAME
    output_paths = _authorize_outputs(OutputGuard(), audience_path, daily_run.task, platforms=[])
    _replace_outputs(result, {}, output_paths, OutputGuard())
    summary = AudienceSummary.from_audience(result, daily_run, shards, DEFAULT_AUDIENCE_FILE_NAME)
    log.info(summary.format_summary())
    return summary


def archive_default_audience(previous_directory: str | Path, run_directory: Path) -> None:
    """Archive the audience of the run in `previous_directory`, which `run_directory` is about to replace.

    The archive is not in the manifest of `previous_directory`, so it is carried over like a file that the user added.
    """
    audience_path = resolve_local_path(previous_directory) / DEFAULT_AUDIENCE_FILE_NAME
    manifest = DirectoryManifest.read(audience_path.parent)
    if manifest and DEFAULT_AUDIENCE_FILE_NAME in manifest.file_names:
        paths = [audience_path, get_control_path(audience_path), get_record_path(audience_path)]
        archive_campaign(audience_path, {path: run_directory / path.name for path in paths})


def enable_account_ids(run: Run) -> Run:
    """Return `run` with a read plan that includes account ids, even if its training events had none."""
    schema = run.plan.get("learned")
    if not schema:
        return run
    account_fields = VENDORS.get(schema["format"], GENERIC_TABLE).fields.get("account")
    if not account_fields:
        return run
    fields = {"account": list(account_fields)} | schema["fields"]
    return replace(run, plan=run.plan | {"learned": schema | {"fields": fields}})


def _enable_stream_ids(run: Run) -> Run:
    """Return `run` with a read plan that includes `stream_id`, if its user ids are GA4's client ids."""
    schema = run.plan.get("learned")
    if not schema or not find_name(schema["fields"].get("user", [])[:1], "user_pseudo_id", "client_id"):
        return run
    fields = schema["fields"] | {"stream_id": ["stream_id"]}
    return replace(run, plan=run.plan | {"learned": schema | {"fields": fields}})


def _read_contacts(config: AudienceConfig, platforms: list[str]) -> Contacts | None:
    """Read `config.contacts`. Return None if it is not set and no other option needs it."""
    if config.contacts is not None:
        sends_sms = any(PLATFORMS[platform].sends_sms for platform in platforms)
        return Contacts.from_source(config.contacts, config.consent_columns, allows_sms_only=sends_sms)
    if set(platforms) - {"ga4"}:
        raise ClickheatError("--for needs --contacts for the addresses, except for ga4.")
    if config.consent_columns.consent or config.consent_columns.sms_consent or config.consent_columns.opt_out:
        raise ClickheatError("--consent, --sms-consent and --opt-out name columns of --contacts. Pass that option too.")
    return None


def _authorize_outputs(guard: OutputGuard, out: str | Path, task: Task, platforms: list[str]) -> dict[str, OutputPath]:
    """Return the output path of each group, of the record and of each platform's upload."""
    columns = list_audience_columns(task)
    optional_columns = ["account", *RANK_DESCRIPTIONS]
    output_paths = {
        MAILED_GROUP: guard.authorize_table(out, columns, optional_columns),
        CONTROL_GROUP: guard.authorize_table(get_control_path(out), columns, optional_columns),
        RECORD_KEY: guard.authorize_table(get_record_path(out), list(RECORD_SCHEMA), [AMOUNT_COLUMN]),
    }
    for platform in platforms:
        upload_path = get_sibling_path(out, platform, ".csv")
        output_paths[platform] = guard.authorize_table(upload_path, [], PLATFORMS[platform].headers)
    return output_paths


def _find_previous_uploads(guard: OutputGuard, audience_path: Path) -> list[Path]:
    """Return the upload files beside `audience_path`, except those that `guard` would not allow to be replaced."""
    upload_paths = []
    for name, platform in PLATFORMS.items():
        upload_path = get_sibling_path(audience_path, name, ".csv")
        if upload_path.is_file():
            with suppress(ClickheatError):
                guard.authorize_table(upload_path, [], platform.headers)
                upload_paths.append(upload_path)
    return upload_paths


def _replace_outputs(
    result: Audience, uploads: Mapping[str, pl.DataFrame], output_paths: Mapping[str, OutputPath], guard: OutputGuard
) -> None:
    """Write all files. None of them replaces an existing file until all are complete and the old ones are archived."""
    paths = {key: Path(output_path.display_name).expanduser() for key, output_path in output_paths.items()}
    previous_uploads = _find_previous_uploads(guard, paths[MAILED_GROUP])
    with ExitStack() as stack:
        temporary_paths = {key: stack.enter_context(write_file_atomically(path)) for key, path in output_paths.items()}
        for group in (MAILED_GROUP, CONTROL_GROUP):
            write_table(result.get_group_table(group), temporary_paths[group])
        write_table(result.record, temporary_paths[RECORD_KEY])
        for platform, upload in uploads.items():
            # Formulas are not escaped here, because that would alter the plus sign of a phone number.
            temporary_paths[platform].write_bytes(upload.write_csv().encode())
        replacements = {paths[key]: temporary_path for key, temporary_path in temporary_paths.items()}
        is_archived = archive_campaign(paths[MAILED_GROUP], replacements, previous_uploads)
    if is_archived:  # an upload for a platform that is no longer requested belongs only to the previous audience
        for upload_path in set(previous_uploads) - set(replacements):
            upload_path.unlink()
