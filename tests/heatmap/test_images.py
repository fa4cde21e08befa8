"""PNG encoding and the crop/pad transform."""

import io

import numpy as np
import pytest
import torch
from fastai.torch_core import TensorImage
from PIL import Image

from clickheat.heatmap.croppad import AnchoredCropPad
from clickheat.heatmap.images import IMAGE_SIZE, encode_png, upscale_heatmap


def test_png_masks_empty_cells_and_has_column_0_on_the_left():
    heatmap = np.zeros((8, 41), np.uint8)
    heatmap[0, 0] = 1
    heatmap[7, 40] = 50
    image = Image.open(io.BytesIO(encode_png(heatmap)))
    pixels = np.array(image.convert("RGB"))
    colored_mask = (pixels != 255).any(axis=2)
    assert colored_mask.shape == (248, 246)
    assert colored_mask[:31, :6].all()
    assert colored_mask[-31:, -6:].all()
    assert colored_mask.sum() == 2 * 31 * 6
    assert pixels[0, 0].tolist() != pixels[-1, -1].tolist()


def test_crop_keeps_every_cell_for_any_heatmap_shape():
    shapes = [(8, 41), *((row_count, IMAGE_SIZE + 1 - row_count) for row_count in range(1, IMAGE_SIZE + 1))]
    for row_count, column_count in shapes:
        cell_count = row_count * column_count
        cell_indices = upscale_heatmap(np.arange(cell_count).reshape(row_count, column_count))
        cropped_indices = AnchoredCropPad()(TensorImage(torch.from_numpy(cell_indices))).numpy()
        assert cropped_indices.shape == (IMAGE_SIZE, IMAGE_SIZE)
        assert np.bincount(cropped_indices.ravel(), minlength=cell_count).all()


@pytest.mark.parametrize(("col_pct", "left_offset"), [(0.0, 0), (0.5, 42), (1.0, 84)])
def test_wide_batch_is_cropped_at_the_anchor_and_padded_by_reflection(col_pct, left_offset):
    batch = torch.rand(2, 3, 64, 328, generator=torch.Generator().manual_seed(0))
    cropped_batch, labels = AnchoredCropPad(col_pct=col_pct)((TensorImage(batch), torch.tensor([0, 1])))
    padded_batch = np.pad(batch.numpy(), [(0, 0), (0, 0), (90, 90), (0, 0)], "reflect")
    np.testing.assert_array_equal(cropped_batch.numpy(), padded_batch[..., left_offset : left_offset + IMAGE_SIZE])
    assert labels.tolist() == [0, 1]
