"""Execute a render plan, into memory or into the files of a rendered directory."""

import math
import shutil
from itertools import chain, pairwise
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl
from rich.filesize import decimal

from clickheat.core.errors import ClickheatError
from clickheat.core.files import write_table
from clickheat.core.progress import log, show_progress
from clickheat.dataset.render_plan import RenderJob, RenderPlan
from clickheat.heatmap.images import encode_png, write_pngs

CHUNK_BYTES = 1 << 23
DISK_BLOCK_BYTES = 4096  # the space that the smallest file takes on most file systems
PARQUET_ROW_BYTES = 40  # an upper estimate for one event or moment
PNG_SAMPLE_SIZE = 16  # images from which the disk usage is estimated


def render_in_memory(plan: RenderPlan, raw: bool) -> tuple[np.ndarray, pl.DataFrame]:
    """Return the heatmaps of `plan` and their moments."""
    results = [(job.render_values(raw), job.moments, job.output_indices) for job in plan.jobs]
    heatmaps, moments, output_indices = zip(*results, strict=True)
    if len(results) == 1:
        return heatmaps[0], moments[0]
    order = np.argsort(np.concatenate(output_indices))
    return np.concatenate(heatmaps)[order], pl.concat(moments)[order]


def write_heatmaps(plan: RenderPlan, directory: Path, raw: bool, png: bool, event_count: int) -> pl.DataFrame:
    """Write `heatmaps.npy`, `moments.parquet` and, with `png`, the images into `directory`. Return the moments.

    `event_count` is the size of the events file, for which disk space must remain.
    """
    jobs = iter(plan.jobs)
    first_job = next(jobs)
    first_heatmap = first_job.render_values(raw, slice(1))
    heatmap_bytes = first_heatmap.itemsize * math.prod(plan.renderer.shape)
    bytes_per_moment = heatmap_bytes + PARQUET_ROW_BYTES + (_estimate_png_bytes(first_job) if png else 0)
    _check_disk_space(directory, plan.moment_count, bytes_per_moment, event_count * PARQUET_ROW_BYTES)

    header = np.lib.format.header_data_from_array_1_0(first_heatmap)
    chunk_size = CHUNK_BYTES // heatmap_bytes + 1
    moment_tables = []
    output_indices = []
    with (
        (directory / "heatmaps.npy").open("wb") as file,
        show_progress(f"Rendering {plan.moment_count:,} heatmaps", plan.moment_count) as advance,
    ):
        np.lib.format.write_array_header_1_0(file, header)  # padded, so that the final shape fits in its place
        data_offset = file.tell()
        for job in chain([first_job], jobs):
            job_moments = _add_image_paths(job, len(str(plan.moment_count))) if png else job.moments
            for start in range(0, len(job_moments), chunk_size):
                rows = slice(start, start + chunk_size)
                heatmaps = job.render_values(raw, rows)
                _write_at_indices(file, data_offset, heatmaps, job.output_indices[rows])
                if png:
                    (directory / "images").mkdir(exist_ok=True)
                    intensities = job.render_values(raw=False, rows=rows) if raw else heatmaps
                    write_pngs(intensities, directory, job_moments["image"][rows].to_list())
                advance(len(heatmaps))
            moment_tables.append(job_moments)
            output_indices.append(job.output_indices)

        moments = pl.concat(moment_tables)[np.argsort(np.concatenate(output_indices), kind="stable")]
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (len(moments), *plan.renderer.shape)})
    write_table(moments, directory / "moments.parquet")
    return moments


def _write_at_indices(file: IO[bytes], data_offset: int, heatmaps: np.ndarray, output_indices: np.ndarray) -> None:
    """Write `heatmaps` at `output_indices` of the array in `file`, with one write per run of consecutive indices."""
    run_starts = np.flatnonzero(np.diff(output_indices) != 1) + 1
    for start, end in pairwise([0, *run_starts, len(output_indices)]):
        file.seek(data_offset + heatmaps[0].nbytes * output_indices[start])
        file.write(heatmaps[start:end].data)


def _add_image_paths(job: RenderJob, digit_count: int) -> pl.DataFrame:
    file_stem = pl.Series(job.output_indices).cast(pl.String).str.zfill(digit_count)
    return job.moments.with_columns(image="images/" + file_stem + ".png")


def _estimate_png_bytes(job: RenderJob) -> float:
    """Return the mean disk usage of one image, from a sample of the moments of `job`."""
    stride = len(job.output_indices) // PNG_SAMPLE_SIZE + 1
    heatmaps = job.render_values(raw=False, rows=slice(None, None, stride))
    block_count = sum(math.ceil(len(encode_png(heatmap)) / DISK_BLOCK_BYTES) for heatmap in heatmaps)
    return DISK_BLOCK_BYTES * block_count / max(len(heatmaps), 1)


def _check_disk_space(directory: Path, moment_count: int, bytes_per_moment: float, event_bytes: int) -> None:
    required_bytes = int(moment_count * bytes_per_moment + event_bytes)
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise ClickheatError(
            f"{moment_count:,} heatmaps need about {decimal(required_bytes)}, and the disk has {decimal(free_bytes)} "
            "free. Choose another --out, render fewer with --at or --moments last, or leave out --raw and --png."
        )
    log.info(f"The directory will take up to {decimal(required_bytes)}")
