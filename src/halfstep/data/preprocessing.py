"""How an image becomes a model's input: the recipe and the options that change it, resizing, and normalising."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from halfstep.data.arrays import is_float
from halfstep.data.image_files import MAX_PIXELS, MODES
from halfstep.errors import DataError, HalfstepError, ModelError, UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Shape, TensorSpec

Size = int | tuple[int, ...]
"""One side, or height and width."""

_CHOICES = {
    "fit": ("exact", "stretch", "crop", "letterbox"),
    "interpolation": ("bilinear", "bicubic", "linear"),
    "channel_order": ("rgb", "bgr"),
    "layout": (None, "nchw", "nhwc"),
}
_LARGEST_SIDE = 16384
_LARGEST_UNIT_STATISTIC = 2
"""A mean or standard deviation above this is in pixel values, 0 to 255, and not in fractions of white."""

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)

_Dim = TypeVar("_Dim")


@dataclass(frozen=True)
class Recipe:
    """The tensor is (pixel / divisor - mean) / std. The model's own height and width come before `size`."""

    size: Size | None = None
    fit: str = "exact"
    resize: Size | None = None
    """The short side, or both sides, before any crop."""
    crop: Size | None = None
    crop_fraction: float = 1.0
    """The crop's share of the short side, unless `resize` is given."""
    fill: int = 114
    centred: bool = False
    """Whether a letterbox has the image in its middle, and not at its top left."""
    interpolation: str = "bilinear"
    """Pillow's two filters smooth as they shrink. `linear` does not, like OpenCV's default."""
    channel_order: str = "rgb"
    layout: str | None = None
    divisor: float = 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = " or ".join(filter(None, choices))
                raise UsageError(f"'{value}' is not a {name.replace('_', ' ')}. Use {allowed}.")
        if 0 in self.std or not self.divisor > 0:
            raise UsageError("Pixels cannot be divided by 0. Give a --std that is not 0.")
        if not 0.1 <= self.crop_fraction <= 1 or self.fill not in range(256):
            raise UsageError("The crop fraction must be from 0.1 to 1, and the fill from 0 to 255.")

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Recipe":
        return cls(**_parsed(content))

    def overridden(self, options: Mapping[str, object]) -> "Recipe":
        """An option of None keeps the recipe's value. Sizes and numbers may be text: "480x640", "0.5,0.5,0.5"."""
        given = _parsed(options)
        letterbox = given.pop("letterbox", None)
        if letterbox and "crop" in given:
            raise UsageError("--crop and --letterbox exclude each other. Give one of them.")
        return replace(self, **(given | self._refit(given, letterbox) | self._units(given)))

    def _refit(self, given: Mapping[str, object], letterbox: bool | None) -> dict[str, Any]:
        if "crop" in given:
            return {"fit": "crop"}
        if letterbox or (self.fit == "letterbox" and letterbox is None):
            return {"fit": "letterbox", "crop": None}
        both_sides = isinstance(given.get("resize"), tuple)
        if self.fit == "letterbox" or ("resize" in given and (both_sides or self.fit == "exact")):
            return {"fit": "stretch", "crop": None}
        return {}

    def _units(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """New statistics set the scale of the pixels, and one that was not given is carried over to that scale."""
        statistics = [*given.get("mean", ()), *given.get("std", ())]
        if not statistics:
            return {}
        in_pixels = max(map(abs, statistics)) > _LARGEST_UNIT_STATISTIC
        divisor = 1 if in_pixels else 255
        if divisor != self.divisor and ("mean" not in given or "std" not in given):
            units = "pixel values (0 to 255)" if in_pixels else "fractions of white (0 to 1)"
            raise UsageError(f"The mean or std given is in {units}, unlike the preset's. Give both --mean and --std.")
        return {"divisor": divisor}


def _parsed(values: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {name: value for name, value in values.items() if value is not None}
    for name, value in parsed.items():
        if name in ("size", "resize", "crop"):
            parsed[name] = _size(value, name)
        elif name in ("mean", "std"):
            parsed[name] = _numbers(value, name, (1, 3, 4), "one number, or one for each channel: 0.485,0.456,0.406")
        elif isinstance(value, str):
            parsed[name] = value.lower()
    return parsed


def _size(value: object, name: str) -> Size:
    form = f"a side such as 256, or height x width such as 480x640, up to {_LARGEST_SIDE}"
    sides = _numbers(value, name, (1, 2), form)
    if not all(side.is_integer() and 1 <= side <= _LARGEST_SIDE for side in sides):
        raise UsageError(f"--{name} cannot be {value}. Give {form}.")
    return int(sides[0]) if len(sides) == 1 else tuple(map(int, sides))


def _numbers(value: object, name: str, counts: Sequence[int], form: str) -> tuple[float, ...]:
    parts: Any = re.split(r"[\sxX,;]+", value.strip(" ()[]")) if isinstance(value, str) else value
    try:
        numbers = tuple(map(float, parts if hasattr(parts, "__len__") else [parts]))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        raise UsageError(f"--{name} cannot be {value}. Give {form}.")
    return numbers


@dataclass(frozen=True)
class Placement:
    """Where an image lies in its tensor. Pairs are (x, y), and tensor = image * scale + offset."""

    tensor_size: tuple[int, int]
    image_size: tuple[int, int]
    scale: tuple[float, float] = (1.0, 1.0)
    offset: tuple[int, int] = (0, 0)
    load: Callable[[int], Image.Image] | None = field(default=None, compare=False, repr=False)
    """Gives the image again, with this many channels."""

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
        dims: Sequence[int | str] = ("", "", "") if spec.shape is None else spec.shape[-3:]
        if spec.shape is not None and len(spec.shape) == 3 and dims[2] not in MODES and dims[0] != 3:
            dims = (1, *dims[1:])  # A batch of grey images.
            layout = "nchw"
        if len(dims) == 3:
            last = layout == "nhwc" if layout else dims[2] in MODES and dims[0] not in MODES
            channels, *sides = (dims[2], *dims[:2]) if last else dims
            if isinstance(channels, str) or channels in MODES:
                height, width = (side if isinstance(side, int) else None for side in sides)
                return cls(spec, channels if isinstance(channels, int) else 3, last, height, width)
        raise DataError(
            f"Input '{spec.name}' has shape {format_shape(spec.shape or ())}, which is not an image"
            f"{f' in {layout.upper()} layout' if layout else ''}. Give arrays, or use --task FILE.py:NAME."
        )

    def channel_indices(self, recipe: Recipe) -> list[int]:
        """Which channel of an RGB image each of the input's channels takes."""
        return ([2, 1, 0, 3] if recipe.channel_order == "bgr" and self.channels >= 3 else [0, 1, 2, 3])[: self.channels]

    def check_statistics(self, recipe: Recipe, failure: type[HalfstepError]) -> None:
        if not {len(recipe.mean), len(recipe.std)} <= {1, self.channels}:
            raise failure(
                f"Input '{self.spec.name}' has {self.channels} channel(s), which the task's mean and std do not fit. "
                "Give --mean and --std with one value, or one for each channel."
            )


def to_tensor(image: Image.Image, recipe: Recipe, target: ImageInput, name: str) -> tuple[np.ndarray, Placement]:
    fitted, placement = _fit(image, recipe, _tensor_size(image, recipe, target, name))
    pixels = np.atleast_3d(np.asarray(fitted))
    if recipe.channel_order == "bgr":
        pixels = pixels[..., target.channel_indices(recipe)]
    if is_float(target.spec.dtype):
        target.check_statistics(recipe, DataError)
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
        whole = round if recipe.centred else int  # As Ultralytics and YOLOX each round.
        inner = (max(whole(image.width * ratio), 1), max(whole(image.height * ratio), 1))
        corner = ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2) if recipe.centred else (0, 0)
        canvas.paste(_resized(image, inner, recipe.interpolation), corner)
        return canvas, Placement(size, image.size, (ratio, ratio), corner)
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


@dataclass(frozen=True)
class Normalisation:
    """For an engine that takes uint8 RGB pixels in NHWC order.

    The model's input is (pixels[..., order] - offsets) * factors, in the model's layout.
    """

    image: ImageInput
    order: list[int]
    offsets: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec], recipe: Recipe) -> "Normalisation":
        image = _only_image(inputs, recipe.layout)
        image.check_statistics(recipe, UsageError)
        mean, std = np.array(recipe.mean) * recipe.divisor, np.array(recipe.std) * recipe.divisor
        return cls(image, image.channel_indices(recipe), mean.astype(np.float32), (1 / std).astype(np.float32))

    @property
    def name(self) -> str:
        return self.image.spec.name

    def pixel_inputs(self, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        """The model's inputs, with the image as pixels."""
        spec = self.image.spec if self.image.channels_last else transposed(self.image.spec, TO_NHWC)
        assert spec.shape is not None
        pixels = replace(spec, dtype=np.dtype(np.uint8), shape=(*spec.shape[:3], self.image.channels))
        return tuple(pixels if each.name == self.name else each for each in inputs)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """On one image or a batch. It gives the very floats that the engine's own nodes do."""
        floats = ((pixels[..., self.order] - self.offsets) * self.factors).astype(self.image.spec.dtype)
        return floats if self.image.channels_last else np.ascontiguousarray(np.moveaxis(floats, -1, -3))


def transposed(spec: TensorSpec, axes: Shape) -> TensorSpec:
    return replace(
        spec,
        shape=spec.shape and permuted(spec.shape, axes),
        min_shape=spec.min_shape and permuted(spec.min_shape, axes),
        max_shape=spec.max_shape and permuted(spec.max_shape, axes),
    )


def permuted(shape: Sequence[_Dim], axes: Shape) -> tuple[_Dim, ...]:
    return tuple(shape[axis] for axis in axes)


def fitted(shape: Shape, spec: TensorSpec) -> Shape:
    """An image's shape, given in either layout, in the layout of the input."""
    if spec.shape is None or len(shape) != 4 or len(spec.shape) != 4:
        return shape
    layouts = [shape, permuted(shape, TO_NCHW), permuted(shape, TO_NHWC)]
    fixed = {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, int)}
    return next((each for each in layouts if all(each[axis] == size for axis, size in fixed.items())), shape)


def _only_image(inputs: Sequence[TensorSpec], layout: str | None) -> ImageInput:
    images = []
    for spec in inputs:
        if is_float(spec.dtype) and len(spec.shape or ()) == 4:
            try:
                images.append(ImageInput.of(spec, layout))
            except DataError:
                continue
    if len(images) != 1:
        listed = ", ".join(f"'{spec.name}' ({spec.dtype}, {format_shape(spec.shape or ('?',))})" for spec in inputs)
        raise ModelError(
            f"--raw-input needs exactly one input that takes a batch of float images with 1, 3 or 4 channels, and the "
            f"model has {len(images)}. Its inputs are {listed}. Leave out --raw-input."
        )
    return images[0]
