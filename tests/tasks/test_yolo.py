import json
from contextlib import redirect_stdout

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.tasks.yolo import YOLO
from tests.data.helpers import write_files
from tests.models import Net
from tests.tasks.helpers import answers, codes, evaluate, giving, photos

CELLS = 8 * 8 + 4 * 4 + 2 * 2
NAMES = {"names": "{0: 'cat', 1: 'dog', 2: 'owl'}"}
# A photo of 128x64 lies in a tensor of 64x64 at half its size, 16 pixels down.
CORNERS, IN_PHOTO = np.array([[10, 20, 30, 40], [40, 18, 60, 28.0]]), [[20, 8, 40, 40], [80, 4, 40, 20]]
SCORES, CLASSES = np.array([0.9, 0.6]), np.array([2, 0])


def candidates(rows, objectness, classes=3, extras=0):
    """Two objects, and a weaker box on the first that NMS must remove."""
    corners = np.vstack([CORNERS, CORNERS[0] + 1])
    table = np.zeros((rows, 4 + classes))
    table[:, :4] = 32
    table[:3, :4] = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    table[[0, 1, 2], 4 + CLASSES[[0, 1, 0]]] = np.array([*SCORES, 0.5]) / (objectness or 1)
    table = np.insert(table, 4, objectness, axis=1) if objectness else table
    return np.hstack([table, np.full((rows, extras), 3.0)])


def filled(rows, count):
    return np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])


KEPT = np.column_stack([CORNERS, SCORES, CLASSES])
LAYOUTS = {
    "v5": ({"out": candidates(3 * CELLS, 0.95)}, {}),
    "v5 with its raw heads": ({"head": np.zeros((3, 8, 8, 8)), "out": candidates(3 * CELLS, 0.95)}, {}),
    "v5 turned": ({"out": candidates(3 * CELLS, 0.95).T}, NAMES),
    "v5 in v8's layout": ({"out": candidates(3 * CELLS, 0).T}, {}),
    "v5 with as many columns as COCO's v8": ({"out": candidates(3 * CELLS, 0.95, classes=79)}, {}),
    "v6": ({"out": candidates(CELLS, 1)}, {}),
    "v8": ({"out": candidates(CELLS, 0).T}, {}),
    "v8 with names": ({"out": candidates(CELLS, 0).T}, NAMES),
    "v8 with as many columns as COCO's v5": ({"out": candidates(16 * 16 + CELLS, 0, classes=81).T}, {}),
    "v8 with other strides": ({"out": candidates(50, 0).T}, {}),
    "v8 with fewer rows than columns": ({"out": candidates(4, 0).T}, NAMES),
    "v8 turned": ({"out": candidates(CELLS, 0)}, {}),
    "v8 in fractions": ({"out": (candidates(CELLS, 0) / [64, 64, 64, 64, 1, 1, 1]).T}, {}),
    "v8 for masks": ({"out": candidates(CELLS, 0, extras=32).T, "masks": np.zeros((32, 16, 16))}, {}),
    "v8 for poses": ({"out": candidates(CELLS, 0, extras=51).T}, NAMES | {"task": "pose"}),
    "NMS inside": ({"out": filled(KEPT, 300)}, {}),
    "NMS inside, with as many boxes as cells": ({"out": filled(KEPT, CELLS)}, {}),
    "NMS inside, with a box inside out": ({"out": np.vstack([KEPT, [9, 9, 8, 8, 0, 0]])}, {}),
    "NMS inside, in fractions": ({"out": KEPT / [64, 64, 64, 64, 1, 1]}, {}),
    "NMS inside, with a batch axis of its own": ({"out": KEPT[np.newaxis]}, {}),
    "NMS inside, not filled": ({"out": KEPT}, NAMES),
    "NMS inside, for poses": ({"out": np.hstack([KEPT, np.ones((2, 51))])}, NAMES | {"args": "{'nms': True}"}),
    "v7 with NMS": ({"out": np.column_stack([[0, 0], CORNERS, CLASSES, SCORES])}, {}),
    "EfficientNMS": (
        {"n": [2], "b": np.vstack([CORNERS, CORNERS]), "s": np.tile(SCORES, 2), "c": np.tile(CLASSES, 2)},
        {},
    ),
    "BatchedNMS": ({"n": [2], "b": filled(CORNERS, 9), "c": filled(CLASSES * 1.0, 9), "s": filled(SCORES, 9)}, {}),
    "lists before NMS": (
        {
            "boxes": filled(np.vstack([CORNERS, CORNERS + 1]), CELLS),
            "scores": filled(np.r_[SCORES, SCORES / 2], CELLS) + 0.001 * (np.arange(CELLS) > 3),
            "classes": filled(np.tile(CLASSES, 2), CELLS),
        },
        {},
    ),
    "MMDeploy": ({"dets": KEPT[:, :5], "labels": CLASSES}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes_in_the_photos_pixels(layout, tmp_path):
    outputs, properties = LAYOUTS[layout]
    found = answers(giving(properties=properties, **outputs), photos(tmp_path / "photos"), tmp_path, task="yolo")
    assert [(each["image_id"], each["category_id"]) for each in found] == [(7, 2), (7, 0)]
    np.testing.assert_allclose([each["bbox"] for each in found], IN_PHOTO, atol=1e-4)
    assert [each["score"] for each in found] == pytest.approx(SCORES)
    assert [each.get("category_name") for each in found] == (["owl", "cat"] if properties else [None, None])


@pytest.mark.parametrize(("first_name", "categories"), [(None, [3, 1]), ("person", [3, 1]), ("bolt", [2, 0])])
def test_eighty_classes_are_cocos_unless_they_have_other_names(first_name, categories, tmp_path):
    properties = {"names": repr([first_name, *range(79)])} if first_name else {}
    model = giving(properties=properties, out=candidates(CELLS, 0, classes=80).T)
    found = answers(model, photos(tmp_path / "photos"), tmp_path, task="yolo")
    assert [each["category_id"] for each in found] == categories


def test_label_files_beside_the_images_change_no_answer(tmp_path):
    model, folder = giving(out=candidates(CELLS, 0, classes=80).T), photos(tmp_path / "images/val")
    write_files(tmp_path, {"labels/val/0007.txt": "2 0.5 0.5 0.2 0.2"})
    assert [each["category_id"] for each in answers(model, folder, tmp_path, task="yolo")] == [3, 1]


def with_nms(batch):
    """As YOLOv7 ends. The brighter the image, the higher its scores."""
    net = Net()
    level = net.Reshape(net.ReduceMean(net.input("images", [batch, 3, 64, 64]), [1, 2, 3]), [-1, 1, 1])
    boxes = net.Add(net.Mul(level, 0.0), CORNERS.astype(np.float32))
    scores = net.Mul(level, np.array([[0, 0.5], [0, 0], [1, 0]], np.float32))
    kept = net.NonMaxSuppression(boxes, scores, [9], np.float32([0.5]), np.float32([0.4]))
    image, category = (net.Cast(net.Gather(kept, [column], axis=1), to=1) for column in (0, 1))
    corners, score = net.GatherND(boxes, net.Gather(kept, [0, 2], axis=1)), net.GatherND(scores, kept)
    return net.model(net.Concat(image, corners, category, net.Unsqueeze(score, [1]), axis=1))


def test_each_image_gets_its_own_boxes_from_nms_unless_a_fixed_batch_joins_them(tmp_path):
    data = {"images": np.float32([0.1, 0.6, 0.9]).reshape(3, 1, 1, 1) * np.ones((3, 64, 64), np.float32)}
    found = answers(with_nms("batch"), data, tmp_path, task="yolo", batch=2)
    assert [(each["image_id"], each["category_id"]) for each in found] == [(1, 2), (2, 0), (2, 2)]
    with pytest.raises(halfstep.DataError, match="with a batch of 1"):
        answers(with_nms(2), data, tmp_path, task="yolo")
    with pytest.raises(halfstep.DataError, match="with a batch of 1"):
        evaluate(with_nms(2), with_nms(2), data=data, task="yolo")


def test_a_free_size_comes_from_the_metadata_and_stays_in_the_engine(tmp_path):
    model = giving(("height", "width"), NAMES | {"imgsz": "[64, 64]"}, out=candidates(CELLS, 0).T)
    halfstep.build(model, tmp_path / "engine.onnx", task="yolo", device="reference")
    found = answers(tmp_path / "engine.onnx", photos(tmp_path / "photos"), tmp_path)
    assert (found[0]["bbox"], found[0]["category_name"]) == (IN_PHOTO[0], "owl")


@pytest.mark.parametrize("names", ["{2: 'owl', 0: 'cat', 1: 'dog'}", '{"0": "cat", "1": "dog", "2": "owl"}'])
def test_names_go_by_their_numbers(names):
    assert YOLO.for_model({"names": names}).names == ("cat", "dog", "owl")


@pytest.mark.parametrize(
    ("names", "missing"), [({1: "a", 2: "b"}, 0), ({0: "a", 2: "b"}, 1), ({"a": 0, "b": 1}, 0), ({0: "a", "0": "b"}, 1)]
)
def test_names_that_are_not_numbered_from_zero_are_refused(names, missing, tmp_path):
    model = giving(properties={"names": repr(names)}, out=candidates(CELLS, 0).T)
    with pytest.raises(halfstep.ModelError, match=f"2 entries, but none for class {missing}"):
        answers(model, photos(tmp_path / "photos"), tmp_path, task="yolo")


@pytest.mark.parametrize("names", ["", "{0: ", "__import__('os').getpid()", "7", "(" * 5000])
def test_metadata_that_cannot_be_read_is_passed_over(names, tmp_path):
    model = giving(properties={"names": names, "imgsz": names}, out=candidates(CELLS, 0).T)
    assert len(answers(model, photos(tmp_path / "photos"), tmp_path, task="yolo")) == 2


@pytest.mark.parametrize(
    ("outputs", "properties", "message"),
    [
        ({"out": np.zeros(10)}, {}, "not a YOLO's table"),
        (
            {"out": np.tile([32, 32, 8, 8, 0, 0.2, 0.5, 0.3], (3 * CELLS, 1)).T},
            {},
            "3 classes and an objectness, or 4 classes",
        ),
        ({"boxes": filled(CORNERS, CELLS), "scores": np.full((CELLS, 9), 0.5)}, {}, "not a YOLO's table"),
        ({"out": candidates(CELLS, 0, extras=51).T}, {}, "not a YOLO's table"),
        ({"out": candidates(CELLS, 0, classes=9).T}, NAMES, "for the 3 classes that it names"),
        ({"out": candidates(CELLS, 0, extras=1).T}, NAMES | {"task": "obb"}, "rotated boxes"),
        ({"out": KEPT}, {"names": "['cat']"}, "found class 2, but its metadata names only 1"),
    ],
)
def test_other_outputs_are_refused(outputs, properties, message, tmp_path):
    with pytest.raises(halfstep.DataError, match=message):
        answers(giving(properties=properties, **outputs), photos(tmp_path / "photos"), tmp_path, task="yolo")
    assert not (tmp_path / "answers.json").exists()


def test_without_labels_the_baselines_confident_boxes_stand_in(tmp_path):
    pytest.importorskip("pycocotools")
    table, folder = candidates(CELLS, 0), photos(tmp_path / "photos", 10)
    noisy, blind = table.copy(), table.copy()
    noisy[3:, :4], blind[1, 4:] = 5, 0
    models = [giving(out=each.T) for each in (table, noisy, blind)]
    result = evaluate(*models, data=folder, task="yolo", max_drop=1)
    assert [each.metrics["map"] for each in result.engines] == pytest.approx([100, 100, 50])
    assert [(each.budget, each.stand_in_labels) for each in result.comparisons] == [("met", True), ("missed", True)]
    assert result.comparisons[0].answer_error == pytest.approx(0, abs=1e-4)
    assert result.comparisons[1].answer_error == pytest.approx(100 * 0.6 / 2.4)


def test_a_baseline_that_finds_nothing_is_judged_by_divergence(tmp_path):
    model = giving(out=candidates(CELLS, 0).T * 0.1)
    assert evaluate(model, model, data=photos(tmp_path, 2), task="yolo").comparisons[0].metric == "divergence"


def test_with_no_task_the_outputs_are_said_to_look_like_a_yolos(tmp_path):
    model, folder = giving(out=candidates(CELLS, 0).T), photos(tmp_path / "photos", size=(64, 64))
    result = evaluate(model, model, data=folder)
    assert (codes(result), result.findings[0].advice.split()[-2:]) == (["no-task"], ["--task", "yolo"])
    with pytest.raises(halfstep.UsageError, match="Give --task yolo"):
        answers(model, folder, tmp_path)


def as_v8(model):
    """YOLOv5's table, with the objectness multiplied in and a column for each candidate."""
    net = Net(opset=model.opset_import[0].version)
    boxes, objectness, classes = (net.Slice("output0", [a], [b], [2]) for a, b in ((0, 4), (4, 5), (5, 85)))
    net.Transpose(net.Concat(boxes, net.Mul(objectness, classes), axis=2), perm=[0, 2, 1], outputs=["v8"])
    model.graph.node.extend(net.nodes)
    model.graph.initializer.extend(net.initializers)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("v8", onnx.TensorProto.FLOAT, [1, 84, 10647]))
    return model


def test_yolov5n_scores_what_pycocotools_gives_its_answers_in_either_layout(shared, tmp_path):
    coco, scoring = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    model, folder = shared / "data/models/yolov5n.onnx", shared / "data/coco"
    options = {"task": "yolo", "threads": 1}
    result = halfstep.eval(model, data=folder / "val", labels=folder / "instances_val.json", **options)
    halfstep.run(as_v8(onnx.load(model)), folder / "val", tmp_path / "boxes.json", **options)
    with redirect_stdout(None):
        truth = coco.COCO(folder / "instances_val.json")
        judge = scoring.COCOeval(truth, truth.loadRes(json.loads((tmp_path / "boxes.json").read_text())), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    assert result.engines[0].metrics["map"] == pytest.approx(100 * judge.stats[0], abs=0.01)
    assert result.engines[0].metrics["map"] == pytest.approx(29.1, abs=0.2)
