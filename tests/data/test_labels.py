import json

import numpy as np
import pytest
from PIL import Image

from halfstep.data.labels import check_class_labels
from halfstep.errors import DataError
from tests.data.helpers import labels_of, open_for, spec

INPUTS = [spec("x", "n", 3, 4, 4)]
STACK = {"x": np.zeros((3, 3, 4, 4), np.float32)}


def image_folder(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / name)
    return folder


@pytest.fixture
def images(tmp_path):
    return image_folder(tmp_path / "images", "a.png", "b é.png", "c.PNG")


def read(source, folder, text, encoding="utf-8"):
    (folder / "labels.txt").write_bytes(text.encode(encoding))
    return labels_of(open_for(source, INPUTS, labels=folder / "labels.txt"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(images, tmp_path, encoding, newline):
    assert read(images, tmp_path, "c.PNG 5\na.png 7\nb é.png 0\n".replace("\n", newline), encoding) == [7, 0, 5]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_other_text_is_not_guessed_at(images, tmp_path, encoding):
    with pytest.raises(DataError, match="save it as UTF-8"):
        read(images, tmp_path, "c.PNG 5\na.png 7\nb é.png 0\n", encoding)


@pytest.mark.parametrize(
    "text",
    [
        "c.PNG,5\na.png,7\nb é.png,0",
        "Validation set 2024\n\nFile;Class ID\nc.png;5\n;\nA.PNG;7\nb é.png;0\n",
        'sep=,\n"label","file"\n"5","c.PNG"\n"7","a.png"\n"0","b é.png"\n',
        "# comment\nC:\\val\\c.PNG\t5\n./a.png\t7.0\nval/b é.png\t0\nother.png\t9\n",
        ",file,width,label\n0,c.PNG,4,5\n1,a.png,4,7\n2,b é.png,4,0\n",
        "c | 5\na | 7\nb é | 0\n",
        "7\n0\n5\n",
        json.dumps({"c.PNG": 5, "a.png": 7, "b é.png": 0}),
        json.dumps([{"file": "c", "label": 5}, {"file": "a", "label": 7}, {"file": "b é", "label": 0}]),
    ],
)
def test_lists_that_name_files(images, tmp_path, text):
    assert read(images, tmp_path, text) == [7, 0, 5]


@pytest.mark.parametrize(
    "text",
    [
        "7\n0\n5",
        "Label\n7\n\n0\n5\n\n",
        "Digits of 2024\nanswer\n7\n0\n5\n",
        "7, 0, 5\n",
        "[7, 0, 5]",
        "7.000000000000000000e+00\n0.000000000000000000e+00\n5.000000000000000000e+00\n",
        "ImageId,Label\n1,7\n2,0\n3,5\n",
        "id,answer\n31,7\n17,0\n20,5\n",
        "0,7\n1,0\n2,5\n",
        "x.png 7\ny.png 0\nz.png 5\n",
    ],
)
def test_lists_in_order(tmp_path, text):
    assert read(STACK, tmp_path, text) == [7, 0, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("\n\n", "no labels"),
        ("7\n0\n", "2 labels .* but 3 samples"),
        ("7\nfive\n5\n", "line 2: 'five'"),
        ("7\n0.5\n5\n", "line 2: '0.5'"),
        ("a.png 7\nc.PNG 5\n", "2 of the 3 samples, and none for b é.png"),
        ("x.png 7\ny.png 0\nz.png 5\n", "none for a.png"),
        ("a.png,7\na.png,1\nb é.png,0\nc.PNG,5\n", "twice, on lines 1 and 2"),
        ("a.png,7,1\nb é.png,0,2\nc.PNG,5,3\n", "which column"),
        ("id\n100\n101\n102\n", "which column"),
        ('{"images": []}', "not a COCO"),
        ("{", "not valid JSON"),
    ],
)
def test_lists_that_cannot_be_used(images, tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(images, tmp_path, text)


@pytest.mark.parametrize("labels", [[7, 0, 5], [[7], [0], [5]], [7.0, 0.0, 5.0], np.eye(8)[[7, 0, 5]]])
def test_label_arrays(tmp_path, labels):
    np.save(tmp_path / "labels.npy", labels)
    assert labels_of(open_for(STACK, INPUTS, labels=tmp_path / "labels.npy")) == [7, 0, 5]
    assert labels_of(open_for(STACK | {"labels": labels}, INPUTS)) == [7, 0, 5]


def test_class_folders(tmp_path):
    named = open_for(image_folder(tmp_path / "named", "dog/1.png", "cat/2.png", "cat/1.png"), INPUTS)
    assert (labels_of(named), named.classes) == ([0, 0, 1], ("cat", "dog"))
    numbered = open_for(image_folder(tmp_path / "numbered", "10/1.png", "2/1.png"), INPUTS)
    assert (labels_of(numbered), numbered.classes) == ([2, 10], None)
    assert not open_for(image_folder(tmp_path / "plain", "images/1.png"), INPUTS).labelled


def test_coco_annotations(images, tmp_path):
    content = {
        "images": [{"id": id_, "file_name": name} for id_, name in {9: "c.PNG", 4: "a.png", 6: "b é.png"}.items()],
        "annotations": [{"image_id": 9, "category_id": 3, "bbox": [1, 1, 2, 3], "iscrowd": 1}],
        "categories": [{"id": 3}, {"id": 1}],
    }
    labels = read(images, tmp_path, json.dumps(content), "utf-16")
    assert [(label.image_id, len(label.boxes)) for label in labels] == [(4, 0), (6, 0), (9, 1)]
    assert (labels[2].areas.tolist(), labels[2].crowd.tolist(), labels[2].all_categories) == ([6], [True], (1, 3))


def test_labels_that_cannot_be_the_models():
    answers = np.arange(40) % 5
    check_class_labels(answers, answers, 5)
    check_class_labels(answers + 1, answers + 1, 10)
    for class_count in (5, 10):
        with pytest.raises(DataError, match="counted from 1"):
            check_class_labels(answers + 1, answers, class_count)
    with pytest.raises(DataError, match="classes are 0 to 2"):
        check_class_labels(answers, answers, 3)
    with pytest.raises(DataError, match="name 2 classes but the model has 5"):
        check_class_labels(answers % 2, answers, 5, ("cat", "dog"))


def test_class_names_in_another_case_or_composition_are_one_class(tmp_path):
    assert read(STACK, tmp_path, "class\ndog\nCAFE\u0301\ncaf\xe9\n") == [1, 0, 0]


def test_row_numbers_out_of_order_are_ambiguous(tmp_path):
    with pytest.raises(DataError, match="column 'id', but not in order"):
        read(STACK, tmp_path, "id,label\n1,0\n2,5\n0,7\n")


def coco(**annotation):
    return {
        "images": [{"id": id_, "file_name": name} for id_, name in {4: "a.png", 6: "b é.png", 9: "c.PNG"}.items()],
        "annotations": [{"image_id": 9, "category_id": 3, "bbox": [1, 1, 2, 3]} | annotation],
        "categories": [{"id": 3}],
    }


@pytest.mark.parametrize("image_id", ["9", 9.0])
def test_coco_ids_as_converters_write_them(images, tmp_path, image_id):
    assert [len(label.boxes) for label in read(images, tmp_path, json.dumps(coco(image_id=image_id)))] == [0, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (coco(bbox=[1, None, 2, 3]), "a box of image 9"),
        (coco(category_id=2), "category 2, which is not listed"),
        (coco() | {"images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "A.png"}]}, "a.png twice"),
    ],
)
def test_coco_files_that_cannot_be_used(images, tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(images, tmp_path, json.dumps(content))
