"""An engine's preprocessing in DeepStream's terms: a frame is scaled, and becomes scale * (pixel - offsets)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from halfstep.arguments.engines import Source
from halfstep.data.image_files import MODES
from halfstep.data.preprocessing import ImageInput, Recipe, to_tensor
from halfstep.errors import DataError, ModelError
from halfstep.findings import Finding
from halfstep.ir.feeds import check_shape, format_shape
from halfstep.ops.shapes import default_shapes

_BILINEAR, _CUBIC = 1, 2
"""Of NvBufSurfTransform_Inter. DeepStream's default is the nearest pixel."""
_INPUT_TYPES = ("float32", "float16", "uint8")


@dataclass(frozen=True)
class Frames:
    image: ImageInput
    height: int
    width: int
    color: str
    """RGB, BGR or GRAY."""
    scale: float
    offsets: tuple[float, ...]
    """In the order of `color`."""
    keeps_aspect: bool
    is_centred: bool
    filter: int
    findings: tuple[Finding, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        sides, channels = (self.height, self.width), self.image.channels
        return (*sides, channels) if self.image.channels_last else (channels, *sides)


def frames_for(source: Source, recipe: Recipe) -> Frames:
    is_raw = bool(source.file.metadata.raw_input)
    image = _image_input(source, "nhwc" if is_raw else recipe.layout)
    scale, offsets = (1.0, (0.0,) * image.channels) if image.spec.dtype == np.uint8 else _scaling(source, image, recipe)
    width, height = _size(source, image, recipe)
    if recipe.fit == "crop" and not is_raw:
        raise ModelError(
            f"The task of {source.name} crops an image, and DeepStream only scales it. Build with --resize "
            f"{height}x{width}, so that accuracy is measured as it will be, or with --raw-input."
        )
    return Frames(
        image=image,
        height=height,
        width=width,
        color="GRAY" if image.channels == 1 else "RGB" if is_raw else recipe.channel_order.upper(),
        scale=scale,
        offsets=offsets,
        keeps_aspect=recipe.fit == "letterbox",
        is_centred=recipe.fit == "letterbox" and recipe.centred,
        filter=_CUBIC if recipe.interpolation == "bicubic" else _BILINEAR,
        findings=tuple(_differences(recipe, height, width)),
    )


def _image_input(source: Source, layout: str | None) -> ImageInput:
    inputs = source.file.graph.inputs
    if len(inputs) == 1 and len(shape := inputs[0].shape or ()) == 4 and inputs[0].dtype.name in _INPUT_TYPES:
        image = ImageInput.of(inputs[0], layout)
        if image.channels in (1, 3) and (shape[0] == 1 or isinstance(shape[0], str)):
            return image
    listed = ", ".join(f"{spec.name!r} ({spec.dtype}, {format_shape(spec.shape or ('?',))})" for spec in inputs)
    raise ModelError(
        "DeepStream fills one input, with grey or colour images in FP32, FP16 or UINT8, and a batch that is free or 1. "
        f"{source.name} takes {listed}. Use --format triton, and feed it from your own code."
    )


def _scaling(source: Source, image: ImageInput, recipe: Recipe) -> tuple[float, tuple[float, ...]]:
    image.check_statistics(recipe, ModelError)
    if len(set(recipe.std)) > 1:
        raise ModelError(
            f"The task of {source.name} divides each channel by its own std, and DeepStream has one scale for them "
            "all. Build with --raw-input, so that the engine normalises the pixels itself."
        )
    means = np.resize(recipe.mean, image.channels) * float(recipe.divisor)
    return 1 / (recipe.divisor * recipe.std[0]), tuple(means.tolist())


def _size(source: Source, image: ImageInput, recipe: Recipe) -> tuple[int, int]:
    """Width and height: what the task makes of an image that has the tuned size."""
    tuned = default_shapes(source.file.graph, source.file.metadata.shapes)[image.spec.name]
    height, width = tuned[1:3] if image.channels_last else tuned[2:]
    is_sized = (image.height and image.width) or recipe.size or recipe.resize or recipe.crop
    if not is_sized and tuned == default_shapes(source.file.graph)[image.spec.name]:
        raise ModelError(f"DeepStream needs one size of image, which {source.name} leaves free. Build with --resize.")
    tensor, placement = to_tensor(Image.new(MODES[image.channels], (width, height)), recipe, image, "A frame")
    try:
        check_shape(image.spec, (1, *tensor.shape))
    except DataError as error:
        raise ModelError(f"{source.name} does not take one image of its task's size. {error}") from error
    return placement.tensor_size


def _differences(recipe: Recipe, height: int, width: int) -> Iterator[Finding]:
    if recipe.fit == "crop":
        yield Finding(
            "deepstream-framing",
            f"The task crops the middle of an image, and DeepStream scales all of it to {height}x{width}.",
            f"Measure what that costs, by `eval` with --resize {height}x{width}.",
        )
    elif recipe.fit == "letterbox" and recipe.fill:
        yield Finding(
            "deepstream-framing",
            f"The task pads an image with the grey {recipe.fill}, and DeepStream pads it with black.",
            "Check the accuracy in the pipeline, unless its frames have the input's aspect ratio.",
        )
