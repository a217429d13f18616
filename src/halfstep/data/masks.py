"""A segmentation's ground truth: the class of each pixel, from an image or an .npy file."""

from pathlib import Path

import numpy as np

from halfstep.data.arrays import open_arrays
from halfstep.data.folders import IMAGE_SUFFIXES
from halfstep.data.image_files import stored_pixels
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape

MASK_SUFFIXES = IMAGE_SUFFIXES | {".npy"}


def read_label_array(path: Path) -> np.ndarray:
    """An .npy file's array as it is, or an image's mask."""
    return next(iter(open_arrays(path).values()))[...] if path.suffix.lower() == ".npy" else read_mask(path)


def read_mask(path: Path) -> np.ndarray:
    """Integers in two dimensions, at the mask's own size."""
    values = read_label_array(path) if path.suffix.lower() == ".npy" else _one_channel(stored_pixels(path), path)
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values[0] if values.shape[0] == 1 else values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise DataError(
            f"{path} holds {values.dtype} of shape {format_shape(values.shape)}, which is not a mask. "
            "Save each pixel's class index, in rows and columns."
        )
    if values.dtype.kind == "f" and not ((np.abs(values) < 2**15) & (values == np.rint(values))).all():
        raise DataError(f"{path} holds numbers that are not class indices. Save each pixel's class as an integer.")
    return values.astype({"b": np.uint8, "f": np.int32}.get(values.dtype.kind, values.dtype.newbyteorder("=")))


def _one_channel(pixels: np.ndarray, path: Path) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels
    colours = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
    if (colours != colours[..., :1]).any():
        raise DataError(
            f"{path} is a colour image, and nothing says which class each colour is. Save the mask as a palette or "
            "grey PNG whose values are the class indices."
        )
    if pixels.shape[2] in (2, 4) and np.ptp(pixels[..., -1]) and not np.ptp(colours):
        raise DataError(f"{path} has its mask in its transparency. Save the class indices as a grey PNG.")
    return colours[..., 0]
