"""Conversion of heatmaps to images. Each cell is a rectangle of whole pixels, and empty cells are white.

>>> [compute_cell_size(cell_count) for cell_count in (41, 8, 64)]
[6, 31, 3]
>>> upscale_heatmap(np.zeros((8, 41), np.uint8)).shape
(248, 246)
"""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from clickheat.heatmap.intensity import MAX_INTENSITY

IMAGE_SIZE = 244  # the approximate width and height of a PNG in pixels, close to the input size of ImageNet networks
EMPTY_CELL_COLOR = (255, 255, 255)
VIRIDIS_STOPS = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))


def _build_palette() -> np.ndarray:
    """Return the RGB color of each intensity from 0 to MAX_INTENSITY."""
    stop_positions = np.arange(len(VIRIDIS_STOPS))
    intensity_positions = np.linspace(0, stop_positions[-1], MAX_INTENSITY)
    channels = [np.interp(intensity_positions, stop_positions, channel) for channel in np.transpose(VIRIDIS_STOPS)]
    colors = np.vstack([EMPTY_CELL_COLOR, np.column_stack(channels)])
    return colors.round().astype(np.uint8)


PALETTE = _build_palette()


def compute_cell_size(cell_count: int) -> int:
    """Return the size of a cell in pixels, along an axis with `cell_count` cells.

    It is the largest size for which a crop to IMAGE_SIZE removes less than half a cell.
    """
    rounded_up_size = math.ceil(IMAGE_SIZE / cell_count)
    cropped_pixel_count = rounded_up_size * cell_count - IMAGE_SIZE
    if cropped_pixel_count < rounded_up_size / 2:
        return rounded_up_size
    return max(IMAGE_SIZE // cell_count, 1)


def upscale_heatmap(heatmap: np.ndarray, cell_width: int | None = None) -> np.ndarray:
    """Repeat the cells of `heatmap` to about IMAGE_SIZE pixels per axis. `cell_width` overrides the width of a cell."""
    row_count, column_count = heatmap.shape
    cell_width = cell_width or compute_cell_size(column_count)
    cell_height = compute_cell_size(row_count)
    return heatmap.repeat(cell_width, axis=1).repeat(cell_height, axis=0)


def compute_crop_pad_indices(length: int, size: int, anchor: float) -> list[int]:
    """Return the pixel indices that crop or pad an axis of `length` pixels to `size`.

    A short axis is reflected at both ends. `anchor` positions the crop, from 0 at the start to 1 at the end.

    >>> compute_crop_pad_indices(5, 3, anchor=0)
    [0, 1, 2]
    >>> compute_crop_pad_indices(5, 3, anchor=0.5)
    [1, 2, 3]
    >>> compute_crop_pad_indices(2, 4, anchor=0)
    [1, 0, 1, 0]
    """
    padding = max(size - length + 1, 0) // 2
    padded_indices = np.pad(np.arange(length), padding, "reflect")
    start = int((len(padded_indices) - size) * anchor)
    return padded_indices[start : start + size].tolist()


def encode_png(heatmap: np.ndarray) -> bytes:
    """Encode `heatmap` as a palette PNG whose pixel values are the intensities."""
    image = Image.fromarray(upscale_heatmap(heatmap))
    image.putpalette(PALETTE.tobytes())
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def write_pngs(heatmaps: np.ndarray, directory: Path, file_names: list[str]) -> None:
    """Write each of the `heatmaps` to `directory` as a PNG. Duplicates are common, and are encoded only once."""
    png_cache: dict[bytes, bytes] = {}
    for heatmap, file_name in zip(heatmaps, file_names, strict=True):
        cache_key = heatmap.tobytes()
        if cache_key not in png_cache:
            png_cache[cache_key] = encode_png(heatmap)
        (directory / file_name).write_bytes(png_cache[cache_key])
