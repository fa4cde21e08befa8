"""Crop or pad images to a square while keeping their left edge, which shows the most recent events.

>>> import torch
>>> AnchoredCropPad(size=3)(TensorImage(torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 9, 0]]))).tolist()
[[6, 7, 8], [1, 2, 3], [6, 7, 8]]
"""

from fastai.torch_core import TensorImage
from fastai.vision.core import DisplayedTransform

from clickheat.heatmap.images import IMAGE_SIZE, compute_crop_pad_indices


class AnchoredCropPad(DisplayedTransform):
    """A fastai transform that pads short axes by reflection and crops to `size` x `size` pixels.

    `row_pct` and `col_pct` anchor the crop: 0 keeps the top or left edge, and 0.5 keeps the center. The transform
    accepts one TensorImage or a batch, and is the same in training and validation.
    """

    order = 6  # after ToTensor

    def __init__(self, size: int = IMAGE_SIZE, row_pct: float = 0.5, col_pct: float = 0.0) -> None:
        super().__init__()
        self.size = size
        self.row_pct = row_pct
        self.col_pct = col_pct

    def encodes(self, image: TensorImage) -> TensorImage:
        """Return `image` cropped or padded in its last two dimensions."""
        row_indices = compute_crop_pad_indices(image.shape[-2], self.size, self.row_pct)
        column_indices = compute_crop_pad_indices(image.shape[-1], self.size, self.col_pct)
        return image[..., row_indices, :][..., column_indices]
