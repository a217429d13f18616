"""Opens arrays, images and the files of a user's own task as samples."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from halfstep.data.arrays import UNNAMED, Array, file_format, is_float, open_arrays
from halfstep.data.batching import Batching
from halfstep.data.dataset import Dataset, Sample
from halfstep.data.feeds import (
    MAX_CHANNELS,
    Block,
    Data,
    FeedLike,
    as_arrays,
    bind_inputs,
    open_feeds,
    open_sequence,
    open_stack,
)
from halfstep.data.folders import (
    ARRAY_SUFFIXES,
    IMAGE_SUFFIXES,
    check_image_formats,
    in_order,
    list_files,
    with_suffix,
)
from halfstep.data.image_files import image_from_pixels
from halfstep.data.label_folders import without_labels
from halfstep.data.labels import label_key, labels_of_array
from halfstep.data.preprocessing import Normalisation
from halfstep.data.yolo_config import ImageList
from halfstep.errors import DataError
from halfstep.ir.graph import TensorSpec
from halfstep.overwrites import note_read
from halfstep.tasks.classification import PLAIN_IMAGES
from halfstep.tasks.task import Prepared, Task

Inputs = Sequence[TensorSpec]
Names = Sequence[str] | range
Opened = tuple[Dataset, list[str] | None]
"""With each sample's file, where they have files."""


def open_pixels(
    source: Data | ImageList, inputs: Inputs, batching: Batching, task: Task, skipped: Path | None
) -> Opened:
    """A model that still takes floats gets the pixels as the engine will normalise them, or its own floats."""
    plain = replace(task, recipe=replace(task.recipe, channel_order="rgb", layout="nhwc"))
    if any(spec.dtype == np.uint8 and len(spec.shape or ()) == 4 for spec in inputs):
        return open_samples(source, inputs, batching, plain, skipped)
    normalisation = Normalisation.of(inputs, task.recipe)
    try:
        pixels, files = open_samples(source, normalisation.pixel_inputs(inputs), batching, plain, skipped)
    except DataError as error:
        try:
            return open_samples(source, inputs, batching, replace(task, raw_input=False), skipped)
        except DataError:
            raise error from None

    def read(index: int) -> Sample:
        sample, name = pixels.read(index), normalisation.name
        return replace(sample, values={**sample.values, name: normalisation.apply(sample.values[name])})

    return replace(pixels, read=read), files


def open_samples(
    source: Data | ImageList, inputs: Inputs, batching: Batching, task: Task | None, skipped: Path | None
) -> Opened:
    """`skipped` is the file or folder of labels, which may lie among the samples."""
    if isinstance(source, ImageList):
        note_read(*(source.folder / file for file in source.files))
        return _open_files(source.folder, source.files, inputs, batching, task or PLAIN_IMAGES), source.files
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), inputs, batching, task, skipped)
    if isinstance(source, Mapping) or hasattr(source, "__array__"):
        return _open_arrays(as_arrays(source), inputs, batching, task, "the data"), None
    if isinstance(source, Sequence):
        return open_sequence(cast(Sequence[FeedLike], source), inputs, batching, _as_written(task)), None
    raise DataError(f"A {type(source).__name__} is not data. Give a path, arrays by input name, or a list of those.")


def _open_path(path: Path, inputs: Inputs, batching: Batching, task: Task | None, skipped: Path | None) -> Opened:
    if path.is_dir():
        return _open_folder(path, without_labels(path, list_files(path), skipped), inputs, batching, task)
    kind = file_format(path)
    if kind is None and (with_suffix([path.name], IMAGE_SUFFIXES) or (task and task.is_user_code)):
        return _open_files(path.parent, [path.name], inputs, batching, task or PLAIN_IMAGES), [path.name]
    if kind is None:
        raise DataError(
            f"{path} is not an .npz, .npy or IDX file, nor named as an image. Save samples with numpy.savez; pickles "
            "are never loaded. A list of labels goes to --labels, and a calibration cache to --calib-cache."
        )
    arrays = open_arrays(path)
    if kind == "idx" and arrays[UNNAMED].dtype == np.uint8:
        return _open_idx(arrays, inputs, batching, task, str(path)), None
    return _open_arrays(arrays, inputs, batching, task, str(path)), None


def _open_folder(
    folder: Path, files: list[str], inputs: Inputs, batching: Batching, task: Task | None
) -> tuple[Dataset, list[str]]:
    feeds, images = with_suffix(files, ARRAY_SUFFIXES), with_suffix(files, IMAGE_SUFFIXES)
    if feeds and images:
        raise DataError(f"{folder} holds both arrays ({feeds[0]}) and images ({images[0]}). Keep one kind in it.")
    own_code = task is not None and task.is_user_code
    if not feeds and not own_code:
        check_image_formats(folder, files)
    chosen = in_order(feeds or images or (files if own_code else []))
    note_read(*(folder / name for name in chosen))
    if not chosen:
        raise DataError(f"{folder} is empty of data: it holds no .npz files and no images. Check the path.")
    if feeds and not (own_code and not with_suffix(feeds, frozenset({".npz"}))):
        return open_feeds(
            lambda number: open_arrays(folder / chosen[number]), chosen, inputs, batching, _as_written(task)
        )
    return _open_files(folder, chosen, inputs, batching, task or PLAIN_IMAGES), chosen


def _open_files(folder: Path, files: Sequence[str], inputs: Inputs, batching: Batching, task: Task) -> Dataset:
    return open_prepared(
        lambda number: task.preprocess(folder / files[number], inputs, files[number]), files, inputs, batching
    )


def open_prepared(prepare: Callable[[int], Prepared], names: Names, inputs: Inputs, batching: Batching) -> Dataset:
    def block_of(number: int) -> tuple[Block, object]:
        feed, context = prepare(number)
        block = Block(as_arrays(feed), inputs, batching, f"the sample made from {names[number]}")
        if block.count != 1:
            raise DataError(
                f"The task made {block.count} samples from {names[number]}. It must make one from each file."
            )
        return block, context

    def read(number: int) -> Sample:
        block, context = block_of(number)
        return replace(block.sample(0, str(names[number])), context=context)

    return Dataset(read, range(len(names)), batching, array_names=block_of(0)[0].names)


def _open_arrays(
    arrays: Mapping[str, Array], inputs: Inputs, batching: Batching, task: Task | None, origin: str
) -> Dataset:
    """Under a preset, a stack of uint8 pixels for a float input is preprocessed like image files.

    So is one for a raw input, unless the engine can take it as it is.
    """
    if task and task.raw_input:
        with suppress(DataError):
            return open_stack(arrays, inputs, batching, origin, _as_written(task))
    if task and not task.is_user_code and len(inputs) == 1 and (is_float(inputs[0].dtype) or task.raw_input):
        pixels = bind_inputs(arrays, inputs, origin)[inputs[0].name]
        if pixels.dtype == np.uint8 and _is_image_stack(pixels):
            names = range(pixels.shape[0])
            dataset = open_prepared(
                lambda number: task.preprocess_image(partial(image_from_pixels, pixels[number]), inputs, str(number)),
                names,
                inputs,
                batching,
            )
            key = label_key(arrays)
            return dataset.with_labels(
                labels_of_array(arrays[key], len(names), origin, _as_written(task)) if key else None
            )
    return open_stack(arrays, inputs, batching, origin, _as_written(task))


def _is_image_stack(array: Array) -> bool:
    shape = array.shape
    return 0 not in shape and (len(shape) == 3 or (len(shape) == 4 and shape[3] <= MAX_CHANNELS))


def _open_idx(
    arrays: Mapping[str, Array], inputs: Inputs, batching: Batching, task: Task | None, origin: str
) -> Dataset:
    """Pixels / 255, flattened for a model that takes rows."""
    pixels = arrays[UNNAMED]
    if len(pixels.shape) < 2:
        raise DataError(f"{origin} holds labels, not images. Give it to --labels, and the images as the data.")
    if len(inputs) != 1 or not is_float(inputs[0].dtype) or 0 in pixels.shape:
        return open_stack(arrays, inputs, batching, origin, _as_written(task))
    dims = inputs[0].shape
    if _is_image_stack(pixels) and (dims is None or len(dims) > 2):
        return _open_arrays(arrays, inputs, batching, task if task and not task.is_user_code else PLAIN_IMAGES, origin)
    recipe = (task or PLAIN_IMAGES).recipe

    def prepare(number: int) -> Prepared:
        row = pixels[number].reshape(1, -1) / np.float32(recipe.divisor)
        return (row - recipe.mean[0]) / recipe.std[0], None

    return open_prepared(prepare, range(pixels.shape[0]), inputs, batching)


def _as_written(task: Task | None) -> bool:
    return bool(task and task.takes_labels_as_written)
