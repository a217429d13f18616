import json

import numpy as np
import pytest
from PIL import Image

from halfstep.arguments.data import open_calibration
from halfstep.errors import DataError
from halfstep.ir.graph import Graph
from halfstep.tasks.classification import IMAGENET
from halfstep.tasks.yolox import YOLOX
from tests.data.helpers import labels_of, open_for, spec, write_files

INPUTS = [spec("x", "batch", 3, 32, 32)]
WIDE = Image.new("RGB", (40, 20))
LINES = "1 0.5 0.25 0.5 0.5\n0 0.25 0.5 0.1 1\n"
BOXES = [[10, 0, 20, 10], [8, 0, 4, 20]]


def opened(source, labels=None, task=YOLOX):
    return open_for(source, INPUTS, labels=labels, task=task)


def test_labels_are_found_beside_the_images_and_become_pixels_of_the_upright_image(tmp_path):
    files = {f"images/val/{name}": WIDE for name in ("007.jpg", "empty.png", "none.png")}
    write_files(tmp_path, files | {"labels/val/007.txt": LINES, "labels/val/empty.txt": "", "labels/val/t.txt": LINES})
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (20, 40)).save(tmp_path / "images/val/t.jpg", exif=exif)
    first, empty, none, turned = labels_of(dataset := opened(tmp_path / "images/val"))
    np.testing.assert_allclose([first.boxes, turned.boxes], [BOXES, BOXES])
    np.testing.assert_allclose(first.areas, [200, 80])
    assert (first.image_id, first.categories.tolist(), first.all_categories, dataset.classes) == (7, [1, 0], (), None)
    assert [(each.image_id, each.boxes.shape) for each in (empty, none)] == [("empty", (0, 4)), ("none", (0, 4))]
    assert not opened(tmp_path / "images/val", task=IMAGENET).labelled


@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.replace(" ", "\t").encode("utf-16"),
        LINES.replace(" ", ","),
        LINES.replace(" ", ";").replace(".", ","),
        "# Boxes\n\n 1.0  5e-1 .25 0.5 0.5 \n0 0.25 0.5 0.1 1",
        LINES * 2,
        "1 0.25 0 0.75 0.1 0.5 0.5\n0 0.2 0 0.3 0 0.3 1 0.2 1\n",
    ],
)
def test_other_spellings_and_polygons_give_the_same_boxes(content, tmp_path):
    write_files(tmp_path, {"a.b.JPG": WIDE, "A.b.TXT": content, "classes.txt": "cat\r\nhot dog\r\n\r\n"})
    (label,) = labels_of(dataset := opened(tmp_path, labels=tmp_path))
    np.testing.assert_allclose(label.boxes, BOXES, atol=1e-9)
    assert (label.all_categories, dataset.classes) == ((0, 1), ("cat", "hot dog"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 20 10 4 4", ": 20 is not a fraction"),
        ("2 0.5 0.5 0.1 0.1", r": class 2 is out of range, as .*classes\.txt has classes 0 to 1"),
        ("cat 0.5 0.5 0.1 0.1", ": 'cat' is not a class index"),
        ("0 0.5 0.5 0.1 0.1 0.9", " has 6 values"),
        ("0 0.5 nan 0.1 0.1", ": 'nan' is not a number"),
        ("0 0.5 0.5 -0.01 0.1", ": a box cannot have a negative size"),
    ],
)
def test_a_faulty_line_is_named(line, message, tmp_path):
    write_files(tmp_path, {"images/a.png": WIDE, "labels/a.txt": LINES + line, "classes.txt": "cat\ndog"})
    with pytest.raises(DataError, match=r"a\.txt, line 3" + message):
        opened(tmp_path / "images")
    assert not open_for(tmp_path / "images", INPUTS, task=YOLOX).labelled


def test_files_that_match_no_image_are_an_error_and_kittis_are_left_alone(tmp_path):
    write_files(tmp_path, {"images/a.png": WIDE, "labels/b.txt": LINES})
    for labels in (None, tmp_path / "labels"):
        with pytest.raises(DataError, match=r"has the stem of any sample, such as a\.png"):
            opened(tmp_path / "images", labels)
    write_files(tmp_path, {"labels/a.txt": "Car 0 0 0 1 2 3 4 0 0 0 0 0 0 0"})
    assert not opened(tmp_path / "images").labelled


def test_sub_folders_keep_images_of_one_name_apart(tmp_path):
    write_files(tmp_path, {"images/a/1.png": WIDE, "images/b/1.png": WIDE, "boxes/b/1.txt": LINES, "flat/1.txt": LINES})
    labels = labels_of(opened(tmp_path / "images", tmp_path / "boxes"))
    assert [len(each.boxes) for each in labels] == [0, 2]
    assert labels[0].image_id != labels[1].image_id
    with pytest.raises(DataError, match="could label"):
        opened(tmp_path / "images", tmp_path / "flat")


@pytest.mark.parametrize(
    "config",
    [
        "path: .\nval: valid/images\nnames:\n  1: no\n  0: cat\ndownload: !!python/name:missing.module ''",
        "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['cat', 'no']",
        "path: pets\nval: [valid/images]\ntest:\nnames: [cat, no]",
        "\ufeffpath: C:\\Users\\me\\pets\r\nval: valid\\images\r\nnames: [cat, no]\r\n",
        "val: val.txt\nnames: [cat, no]\nkpt_shape: [1, 3]",
    ],
)
def test_data_yaml_gives_the_images_the_labels_and_the_classes(config, tmp_path):
    lines = LINES.replace("\n", " 0.5 0.5 2\n") if "kpt_shape" in config else LINES
    files = {"valid/images/a.png": WIDE, "valid/labels/a.txt": lines, "val.txt": ".\\valid\\images\\a.png\r\n"}
    write_files(tmp_path / "pets", files | {"data.yaml": config})
    (label,) = labels_of(dataset := opened(tmp_path / "pets/data.yaml"))
    np.testing.assert_allclose(label.boxes, BOXES)
    assert (dataset.read(0).name, dataset.classes, label.all_categories) == ("a.png", ("cat", "no"), (0, 1))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("val: images\nnc: 3\nnames: [a, b]", "nc: 3, but 2 names"),
        ("val: images\nnames: {1: a, 2: b}", "from 0, with no gaps"),
        ("val: images\nnc: 1", "class 1 is out of range"),
        ("val: images\nnc: many", "'nc' in .* must be a whole number"),
        ("val: other", "other, which does not exist"),
        ("val: list.txt", r"list\.txt, line 2: b\.png does not exist"),
        ("train: images", "has no 'val'"),
        ("val: images\n  names: [a", "line 2, is not valid YAML"),
        ("- images", "is not a YOLO data set's file"),
    ],
)
def test_a_faulty_data_yaml_gets_a_message(config, message, tmp_path):
    files = {"images/a.png": WIDE, "labels/a.txt": LINES, "list.txt": "images/a.png\nb.png", "data.yaml": config}
    with pytest.raises(DataError, match=message):
        opened(write_files(tmp_path, files) / "data.yaml")


def test_calibration_takes_a_seeded_sample_of_the_training_images_if_they_exist(tmp_path, monkeypatch):
    def names(seed):
        dataset = open_calibration(tmp_path / "data.yml", Graph((), tuple(INPUTS), (), {}, {}), YOLOX, seed)
        return [dataset.read(index).name for index in dataset.indices]

    monkeypatch.setattr("halfstep.data.yolo_config.CALIBRATION_IMAGES", 3)
    write_files(tmp_path, {"data.yml": "train: images/train\nval: images/val", "images/val/v.png": WIDE})
    assert names(0) == ["v.png"]
    write_files(tmp_path, {f"images/train/{number}.png": WIDE for number in range(9)})
    assert names(0) == names(0) != names(1)
    assert len(set(names(0)) - {"v.png"}) == 3


def test_coco_written_as_yolo_files_gives_cocos_boxes(shared, tmp_path):
    coco = shared / "data/coco"
    content = json.loads((coco / "instances_val.json").read_text())
    expected = opened(coco / "val", coco / "instances_val.json")
    stems = {image["id"]: image["file_name"].partition(".")[0] for image in content["images"]}
    truth = [expected.read(index).label for index in range(8)]
    for label in truth:
        fractions = np.c_[label.boxes[:, :2] + label.boxes[:, 2:] / 2, label.boxes[:, 2:]] / np.tile(label.size, 2)
        np.savetxt(tmp_path / f"{stems[label.image_id]}.txt", np.c_[label.categories, fractions])
    for label, found in zip(truth, labels_of(opened(coco / "val", tmp_path).subset(range(8))), strict=True):
        np.testing.assert_allclose(found.boxes, label.boxes, atol=1e-6)
        assert (found.image_id, found.categories.tolist()) == (label.image_id, label.categories.tolist())
