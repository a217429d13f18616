"""Draws a detector's boxes or a segmentation's masks on the images, for `run --draw`."""

import colorsys
import io
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from halfstep.arguments.checks import claim_output
from halfstep.data.dataset import Sample
from halfstep.errors import OutputError, UsageError
from halfstep.files import atomic_write, check_unnamed
from halfstep.ir.graph import Feed
from halfstep.overwrites import FilePath
from halfstep.report.running import BatchResult
from halfstep.tasks.detection import Detections
from halfstep.tasks.resemblance import LOOKS, likely_task
from halfstep.tasks.segmentation import Mask
from halfstep.tasks.task import Task
from halfstep.tasks.user_code import UserTask

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_GOLDEN_RATIO = 0.618034
"""Steps of this much of the colour wheel keep neighbouring classes far apart."""
_LONGEST_NAME = 40


def drawing(results: Iterable[BatchResult], task: Task | None, folder: FilePath) -> Iterator[BatchResult]:
    """Passes each result on, once its images are drawn."""
    for result in results:
        for outputs, sample in result.by_sample():
            _save(_picture(task, outputs, sample), Path(folder), sample.name)
        yield result


def _picture(task: Task | None, outputs: Feed, sample: Sample) -> Image.Image:
    answer = task.decode_sample(outputs, sample) if task and task.picks_outputs else None
    answer = (task.boxes_in(answer) or answer) if isinstance(task, UserTask) else answer
    if not (task and isinstance(answer, Detections | Mask)):
        likely = likely_task(outputs, sample)
        advice = f"The outputs look like {LOOKS[likely]}, so give --task {likely}." if likely else "Give such a --task."
        advice = "Leave it out." if likely in ("embedding", "language") else advice
        raise UsageError(f"--draw needs a task whose answers are boxes or masks. {advice}")
    if (image := task.image_of(sample)) is None:
        raise UsageError("--draw needs the images, and these samples are prepared arrays. Give the image files.")
    return _with_mask(image, answer) if isinstance(answer, Mask) else _with_boxes(image, answer)


def _with_boxes(image: Image.Image, found: Detections) -> Image.Image:
    """The best come last, so that they lie on top."""
    found, pen, line = found.confident(), ImageDraw.Draw(image), max(round(sum(image.size) / 600), 1)
    font = ImageFont.load_default(6 * line + 4)
    for place in np.argsort(found.scores):
        category, corners = int(found.categories[place]), found.boxes[place].reshape(2, 2).clip(0, image.size)
        (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
        name = " ".join(found.names.get(category, str(category)).split())[:_LONGEST_NAME]
        text, colour = f"{name} {found.scores[place]:.2f}", _colour(category)
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        width, height = pen.textbbox((0, 0), text, font)[2:]
        left, top = max(min(left, image.width - width), 0), max(top - height - line, 0)
        pen.rectangle((left, top, left + width, top + height + line), fill=colour)
        pen.text((left, top), text, "black", font)
    return image


def _with_mask(image: Image.Image, mask: Mask) -> Image.Image:
    """Class 0 is the background, and stays as it is."""
    classes = np.asarray(Image.fromarray(mask.classes.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST))
    palette = np.array([_colour(index) for index in range(max(classes.max(), 0) + 1)], np.uint16)
    pixels = np.array(image)
    pixels[classes > 0] = (pixels[classes > 0] + palette[classes[classes > 0]]) // 2
    return Image.fromarray(pixels)


def _colour(category: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(category * _GOLDEN_RATIO % 1, 0.7, 1))


def _save(image: Image.Image, folder: Path, name: str) -> None:
    """Under the sample's own name, and always inside the folder."""
    path = folder.joinpath(*(part for part in PurePosixPath(name).parts if part.strip("/") not in ("", "..")))
    path = path if path.suffix.lower() in _FORMATS else path.with_name(f"{path.name}.png")
    image.save(content := io.BytesIO(), _FORMATS[path.suffix.lower()], quality=90)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot make the folder {path.parent}: {error.strerror}. Choose another.") from error
    claim_output(path, f"the drawing of {name}")
    check_unnamed(path, content.getvalue(), "Give --draw an empty folder.")
    with atomic_write(path, durable=False) as file:
        file.write(content.getvalue())
