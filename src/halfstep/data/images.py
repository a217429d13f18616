"""Fits an image to a model's input."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from halfstep.data.columns import Dims, is_float
from halfstep.data.image_files import MAX_PIXELS, MODES
from halfstep.data.preprocessing import Recipe, Size
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import TensorSpec


@dataclass(frozen=True)
class Placement:
    """Where an image lies in its tensor. Pairs are (x, y), and tensor = image * scale + offset."""

    tensor_size: tuple[int, int]
    image_size: tuple[int, int]
    scale: tuple[float, float] = (1.0, 1.0)
    offset: tuple[int, int] = (0, 0)

    def to_image(self, corners: np.ndarray) -> np.ndarray:
        return (corners - np.tile(self.offset, 2)) / np.tile(self.scale, 2)


@dataclass(frozen=True)
class ImageInput:
    """An input that takes images."""

    spec: TensorSpec
    channels: int
    channels_last: bool
    height: int | None
    width: int | None

    @classmethod
    def of(cls, spec: TensorSpec, layout: str | None) -> "ImageInput":
        dims: Dims = ("", "", "") if spec.shape is None else spec.shape[-3:]
        if spec.shape is not None and len(spec.shape) == 3 and not _is_channels(dims[2]) and dims[0] != 3:
            dims = (1, *dims[1:])  # A batch of grey images.
            layout = "nchw"
        if len(dims) == 3:
            last = layout == "nhwc" if layout else _is_channels(dims[2]) and not _is_channels(dims[0])
            channels, *sides = (dims[2], *dims[:2]) if last else dims
            if isinstance(channels, str) or _is_channels(channels):
                height, width = (side if isinstance(side, int) else None for side in sides)
                return cls(spec, channels if isinstance(channels, int) else 3, last, height, width)
        raise DataError(
            f"Input '{spec.name}' has shape {format_shape(spec.shape or ())}, which is not an image"
            f"{f' in {layout.upper()} layout' if layout else ''}. Give arrays, or use --task FILE.py:NAME."
        )


def _is_channels(dim: int | str) -> bool:
    return dim in MODES


def image_from_pixels(pixels: np.ndarray, channels: int) -> Image.Image:
    """From uint8 rows, columns and perhaps RGB channels."""
    grey = pixels.ndim == 3 and pixels.shape[2] == 1
    return Image.fromarray(pixels[..., 0] if grey else pixels).convert(MODES[channels])


def to_tensor(image: Image.Image, recipe: Recipe, target: ImageInput, name: str) -> tuple[np.ndarray, Placement]:
    fitted, placement = _fit(image, recipe, _tensor_size(image, recipe, target, name))
    pixels = np.atleast_3d(np.asarray(fitted))
    if recipe.channel_order == "bgr" and target.channels >= 3:
        pixels = pixels[..., [2, 1, 0, 3][: target.channels]]
    if is_float(target.spec.dtype):
        if not {len(recipe.mean), len(recipe.std)} <= {1, target.channels}:
            raise DataError(
                f"Input '{target.spec.name}' has {target.channels} channel(s), which the task's mean and std do not "
                "fit. Give --mean and --std with one value, or one for each channel."
            )
        mean, std = (np.array(values, np.float32) for values in (recipe.mean, recipe.std))
        pixels = (pixels / np.float32(recipe.divisor) - mean) / std
    return pixels if target.channels_last else pixels.transpose(2, 0, 1), placement


def _pair(size: Size) -> tuple[int, int]:
    """Width and height, in Pillow's order."""
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def _tensor_size(image: Image.Image, recipe: Recipe, target: ImageInput, name: str) -> tuple[int, int]:
    own = (image.height, image.width)
    asked = {"exact": own, "crop": recipe.crop}.get(recipe.fit, recipe.resize)
    width, height = _pair(asked or recipe.size or recipe.resize or own)
    size = (target.width or width, target.height or height)
    if asked is None or size == (width, height):
        return size
    takes = f"input '{target.spec.name}' takes {size[1]}x{size[0]} (height x width)"
    if recipe.fit == "exact":
        raise DataError(f"{name} is {height}x{width}, but {takes}. Say how to fit it, with --task or --resize.")
    raise DataError(f"--resize and --crop give images of {height}x{width}, but {takes}. Make them agree.")


def _fit(image: Image.Image, recipe: Recipe, size: tuple[int, int]) -> tuple[Image.Image, Placement]:
    if recipe.fit == "letterbox":
        ratio = min(size[0] / image.width, size[1] / image.height)
        canvas = Image.new(image.mode, size, (recipe.fill,) * len(image.mode))
        inner = (max(int(image.width * ratio), 1), max(int(image.height * ratio), 1))
        canvas.paste(_resized(image, inner, recipe.interpolation))
        return canvas, Placement(size, image.size, (ratio, ratio))
    width, height = _size_before_crop(image, recipe, size) if recipe.fit == "crop" else size
    left, top = round((width - size[0]) / 2), round((height - size[1]) / 2)  # Halves to even, as in torchvision.
    fitted = _resized(image, (width, height), recipe.interpolation).crop((left, top, left + size[0], top + size[1]))
    return fitted, Placement(size, image.size, (width / image.width, height / image.height), (-left, -top))


def _size_before_crop(image: Image.Image, recipe: Recipe, crop: tuple[int, int]) -> tuple[int, int]:
    if isinstance(recipe.resize, tuple):
        width, height = _pair(recipe.resize)
    else:
        covering = max(crop[0] / image.width, crop[1] / image.height) / recipe.crop_fraction
        ratio = recipe.resize / min(image.size) if recipe.resize else covering
        width, height = (int(side * ratio + 1e-6) for side in image.size)
    if width < crop[0] or height < crop[1]:
        raise DataError(f"An image resized to {height}x{width} has no {crop[1]}x{crop[0]} crop. Raise --resize.")
    if width * height > MAX_PIXELS:
        raise DataError(f"An image of {image.height}x{image.width} is too narrow to resize and crop. Remove it.")
    return width, height


def _resized(image: Image.Image, size: tuple[int, int], interpolation: str) -> Image.Image:
    if interpolation != "linear":
        return image.resize(size, Image.Resampling[interpolation.upper()])
    stretch = (image.width / size[0], 0, 0, 0, image.height / size[1], 0)
    return image.transform(size, Image.Transform.AFFINE, stretch, Image.Resampling.BILINEAR)
