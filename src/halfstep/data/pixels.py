"""An image input that takes uint8 RGB pixels in NHWC order, and normalises them itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from halfstep.data.columns import is_float
from halfstep.data.images import ImageInput
from halfstep.data.preprocessing import Recipe
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Shape, TensorSpec

Dims = TypeVar("Dims", bound=tuple)

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


@dataclass(frozen=True)
class Normalisation:
    """The model's input is (pixels[..., order] - offsets) * factors, in the model's layout."""

    image: ImageInput
    order: list[int]
    offsets: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec], recipe: Recipe) -> "Normalisation":
        image = _only_image(inputs, recipe.layout)
        if not {len(recipe.mean), len(recipe.std)} <= {1, image.channels}:
            raise UsageError(
                f"Input '{image.spec.name}' has {image.channels} channel(s), which the task's mean and std do not fit. "
                "Give --mean and --std with one value, or one for each channel."
            )
        order = [2, 1, 0, 3] if recipe.channel_order == "bgr" and image.channels >= 3 else [0, 1, 2, 3]
        mean, std = np.array(recipe.mean) * recipe.divisor, np.array(recipe.std) * recipe.divisor
        return cls(image, order[: image.channels], mean.astype(np.float32), (1 / std).astype(np.float32))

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


def permuted(shape: Dims, axes: Shape) -> Dims:
    return tuple(shape[axis] for axis in axes)  # type: ignore[return-value]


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
