import json

import numpy as np
import pytest
from PIL import Image

from halfstep.errors import DataError
from halfstep.tasks.presets import resolve_task
from tests.data.helpers import open_for, spec

INPUTS = [spec("x", 1, 3, 16, 16)]


def labels(folder, size, categories=(1, 2)):
    content = {
        "images": [{"id": 1, "file_name": next(folder.glob("a.*"), folder).name, "width": size[0], "height": size[1]}],
        "annotations": [],
        "categories": [{"id": each} for each in categories],
    }
    (folder / "labels.json").write_text(json.dumps(content))
    return folder / "labels.json"


def opened(folder, listed, orientation=1, suffix="jpg", task="detr", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (40, 20)).save(folder / f"a.{suffix}", exif=exif)
    return open_for(folder, INPUTS, labels=labels(folder, listed, **options), task=resolve_task(task))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("listed", "orientation"), [((40, 20), 1), (("40", 20.0), 3), ((20, 40), 6), ((0, 0), 8)])
def test_listed_sizes_that_fit(tmp_path, listed, orientation, suffix):
    size = opened(tmp_path, listed, orientation, suffix).read(0).context.image_size
    assert size == ((20, 40) if orientation > 4 else (40, 20))


@pytest.mark.parametrize(
    ("listed", "orientation", "message"),
    [
        ((80, 40), 1, r"a\.jpg as 80x40 .* but it is 40x20"),
        ((20, 40), 1, "as 20x40 .* but it is 40x20"),
        ((40, 20), 6, "as 40x20, but its EXIF rotation makes it 20x40"),
    ],
)
def test_listed_sizes_that_do_not(tmp_path, listed, orientation, message):
    with pytest.raises(DataError, match=message):
        opened(tmp_path, listed, orientation)


def decoded(data, task, logits):
    outputs = {"logits": np.float32([logits]), "boxes": np.full((1, len(logits), 4), 0.5)}
    return resolve_task(task).decode(outputs, next(data.batches()))[0]


def test_arrays_of_another_size_than_is_listed(tmp_path):
    data = open_for(np.zeros((1, 3, 16, 16), np.float32), INPUTS, labels=labels(tmp_path, (40, 20)))
    with pytest.raises(DataError, match=r"as 40x20 .* but it is 16x16"):
        decoded(data, "detr", [[0, 0, 0, 9]])


@pytest.mark.parametrize(
    ("task", "logits", "other"),
    [
        ("detr", [[-4, -4, 4]], "dino"),
        ("detr", [[-6, 3, -4, -6, -6]] + [[-6, -3, -4, -6, -6]] * 19, "dino"),
        ("dino", [[0, 5, 0, 0]] + [[0, 0, 0, 5]] * 19, "detr"),
    ],
)
def test_a_detector_of_the_other_kind_is_refused(tmp_path, task, logits, other):
    data = opened(tmp_path, (40, 20))
    with pytest.raises(DataError, match=f"--task {other}"):
        decoded(data, task, logits)
    found = decoded(data, other, logits)
    assert found.categories[found.scores.argmax()] == np.argmax(logits[0])


def test_dino_classes_that_are_numbered_without_gaps(tmp_path):
    assert decoded(opened(tmp_path, (40, 20), categories=(1, 7)), "dino", [[-4, 4]]).categories.tolist() == [7, 1]
