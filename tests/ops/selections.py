"""Models with NonZero, Compress and NMS. Each case gives a model, its feeds, and a function for the right results."""

from functools import partial

import numpy as np

from benchmarks.efficient_nms import OUTPUTS, efficient_nms, ordered
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime

F32 = np.float32


def _against_onnxruntime(net, outputs, feeds):
    model = net.model(*outputs)
    return model, feeds, partial(run_onnxruntime, model)


def non_zero():
    net = Net()
    found = net.NonZero(net.input("x", ["a", 1, "b"]))
    feeds = []
    for rows, columns, share in ((3, 5, 0.5), (41, 53, 0.1), (32, 32, 1), (4, 4, 0), (1, 1, 1), (0, 3, 1)):
        values = net.random.choice(F32([1, -2, np.nan, np.inf]), (rows, 1, columns))
        feeds.append({"x": np.where(net.random.random(values.shape) < share, values, F32(-0.0))})
    return _against_onnxruntime(net, [found], feeds)


def compress():
    net = Net()
    x, keep = net.input("x", [3, "n"]), net.input("keep", ["m"], bool)
    outputs = [net.Neg(net.Compress(x, keep, axis=-1)), net.Compress(x, keep)]
    outputs.append(net.Compress(x, np.array([True, False, True]), axis=0))
    feeds = [
        {"x": net.random.standard_normal((3, n), F32), "keep": net.random.random(m) < share}
        for n, m, share in ((9, 9, 0.6), (9, 4, 0.6), (9, 40, 0.6), (9, 9, 0))
    ]
    return _against_onnxruntime(net, outputs, feeds)


def boxes_of(random, *shape):
    """On a coarse grid, so that overlaps fall on thresholds. Corners are in any order, and some boxes are flat."""
    return random.integers(-1, 7, (*shape, 4)).astype(F32)


def scores_of(random, *shape):
    """With many ties, and zeros of both signs."""
    return random.integers(-2, 9, shape).astype(F32) / 8 * random.choice(F32([1, 1, -1]), shape)


def nms_with_inputs(center_point_box):
    net = Net()
    inputs = net.input("boxes", ["b", "n", 4]), net.input("scores", ["b", "c", "n"])
    limits = net.input("most", [1], np.int64), net.input("iou", [1]), net.input("least", [1])
    kept = net.NonMaxSuppression(*inputs, *limits, center_point_box=center_point_box)
    feeds = []
    for batch, classes, count, most, iou, least in (
        (2, 3, 37, 5, 0.5, 0.25),
        (2, 2, 21, 2**62, 0.25, -1),
        (1, 1, 9, 9, 0, 0),
        (2, 3, 9, 3, 0.5, 5),
        (2, 3, 9, -1, 0.5, 0),
        (1, 2, 0, 3, 0.5, 0),
    ):
        boxes, scores = boxes_of(net.random, batch, count), scores_of(net.random, batch, classes, count)
        boxes[0, :1, 0] = scores[0, 0, 1:2] = np.nan
        feeds.append({"boxes": boxes, "scores": scores, "most": np.array([most]), "iou": F32([iou])})
        feeds[-1]["least"] = F32([least])
    return _against_onnxruntime(net, [kept], feeds)


def nms_without_a_limit():
    """The classes differ in how many scores pass, and in the last feeds none does."""
    net = Net()
    inputs = net.input("boxes", ["b", "n", 4]), net.input("scores", ["b", "c", "n"])
    kept = net.NonMaxSuppression(*inputs, [2**63 - 1], [1.0], [0.25])
    feeds = [
        {"boxes": boxes_of(net.random, batch, count), "scores": scores_of(net.random, batch, classes, count) * factor}
        for batch, classes, count, factor in ((2, 3, 37, 1), (1, 2, 5, 0), (1, 0, 5, 1))
    ]
    return _against_onnxruntime(net, [kept], feeds)


def nms_of_many_boxes():
    """There is no threshold, and most boxes are dropped, so the picks reach far down the list."""
    net, count = Net(), 2300
    kept = net.NonMaxSuppression(net.input("boxes", [1, count, 4]), net.input("scores", [1, 1, count]), [40], [0.1])
    boxes = F32([0, 0, 9, 9]) + net.random.random((1, count, 4), F32)
    boxes[0, ::150] += 20 * np.arange(16, dtype=F32)[:, None]
    return _against_onnxruntime(net, [kept], [{"boxes": boxes, "scores": scores_of(net.random, 1, 1, count)}])


def _plugin(net, op, feeds, settings, oracle):
    inputs = [net.input(name, ("b", "n", *x.shape[2:]), x.dtype) for name, x in feeds[0].items() if name != "anchors"]
    inputs += [net.input("anchors", (1, "n", 4))] if "anchors" in feeds[0] else []
    outputs = net.node(op, *inputs, outputs=list(OUTPUTS), domain="TRT", plugin_version="1", **settings)
    return net.model(*outputs), feeds, lambda feed: oracle(**feed, **settings)


def efficient(box_classes=(), has_anchors=False, **settings):
    net, feeds = Net(), []
    for batch, count in ((2, 23), (3, 2), (2, 0)):
        feeds.append({"boxes": boxes_of(net.random, batch, count, *box_classes)})
        feeds[-1]["scores"] = scores_of(net.random, batch, count, 3)
        if has_anchors:
            feeds[-1]["boxes"] = net.random.standard_normal(feeds[-1]["boxes"].shape, F32) / 2
            feeds[-1]["anchors"] = boxes_of(net.random, 1, count) + net.random.random((1, count, 4), F32)
    settings = {"score_threshold": 0.25, "iou_threshold": 0.25, "max_output_boxes": 12} | settings
    return _plugin(net, "EfficientNMS_TRT", feeds, settings, efficient_nms)


def efficient_of_many_boxes():
    """The boxes that stand apart are on both sides of the last of the candidates."""
    net, count = Net(), 5200
    ranks = net.random.permutation(count)
    boxes = np.tile(F32([0, 0, 9, 9]), (1, count, 1))
    for rank in (1500, 4999, 5000):
        boxes[0, ranks == rank] += rank
    feed = {"boxes": boxes, "scores": (1 - ranks / 8192).astype(F32).reshape(1, count, 1)}
    settings = {"score_threshold": 0.0, "iou_threshold": 0.5, "max_output_boxes": 6}
    return _plugin(net, "EfficientNMS_TRT", [feed], settings, efficient_nms)


def _batched_overlap(a, b, in_pixels, is_caffe):
    a, b = ordered(a), ordered(b)
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    shared = (sides * (sides >= 0).all() + (in_pixels and is_caffe)).prod()
    return shared and shared / ((a[2:] - a[:2] + in_pixels).prod() + (b[2:] - b[:2] + in_pixels).prod() - shared)


def _batched_nms(boxes, scores, count_shape, **settings):
    (batch, count, classes), most = scores.shape[:3], settings["keepTopK"]
    boxes, scores = np.broadcast_to(boxes, (batch, count, classes, 4)), scores.reshape(batch, count, classes)
    overlap = partial(_batched_overlap, in_pixels=not settings["isNormalized"], is_caffe=settings["caffeSemantics"] > 0)
    counts, rows = np.zeros(batch, np.int32), np.tile(F32([0, 0, 0, 0, 0, -1]), (batch, most, 1))
    for image in range(batch):
        found = []
        for label in sorted(set(range(classes)) - {settings["backgroundLabelId"]}):
            kept = []
            for at in np.argsort(-scores[image, :, label], kind="stable")[: settings["topK"]]:
                box, score = boxes[image, at, label], scores[image, at, label]
                is_clear = all(overlap(box, other) <= settings["iouThreshold"] for other in kept)
                if score > settings["scoreThreshold"] and is_clear:
                    kept.append(box)
                    found.append([*(box.clip(0, 1) if settings["clipBoxes"] else box), score, label])
        counts[image] = min(len(found), most)
        rows[image, : counts[image]] = np.reshape(sorted(found, key=lambda row: -row[4])[:most], (-1, 6))
    return dict(zip(OUTPUTS, (counts.reshape(count_shape), rows[..., :4], rows[..., 4], rows[..., 5]), strict=True))


def batched(op, **settings):
    net = Net()
    settings = {
        "shareLocation": 1,
        "backgroundLabelId": -1,
        "numClasses": 3,
        "topK": 9,
        "keepTopK": 8,
        "clipBoxes": 0,
        "scoreThreshold": 0.25,
        "iouThreshold": 0.25,
        "isNormalized": 1,
        "caffeSemantics": 1,
        **settings,
    }
    feeds = [
        {
            "boxes": boxes_of(net.random, batch, count, 1 if settings["shareLocation"] else 3) / 4,
            "scores": scores_of(net.random, batch, count, 3, 1),
        }
        for batch, count in ((2, 30), (3, 4), (2, 0))
    ]
    oracle = partial(_batched_nms, count_shape=(-1, 1) if "Dynamic" in op else -1)
    return _plugin(net, op, feeds, settings, oracle)


STANDARD = {
    "non-zero": non_zero,
    "compress": compress,
    "nms-corners": partial(nms_with_inputs, 0),
    "nms-centres": partial(nms_with_inputs, 1),
    "nms-unlimited": nms_without_a_limit,
    "nms-many": nms_of_many_boxes,
}
PLUGINS = {
    "efficient": partial(efficient, box_coding=1, background_class=1),
    "efficient-many": efficient_of_many_boxes,
    "efficient-agnostic": partial(efficient, (3,), class_agnostic=1, score_activation=1, score_threshold=0.6),
    "efficient-corner-anchors": partial(efficient, (1,), True, iou_threshold=0.0),
    "efficient-centre-anchors": partial(efficient, (3,), True, box_coding=1),
    "batched": partial(batched, "BatchedNMS_TRT", backgroundLabelId=0, clipBoxes=1),
    "batched-pixels": partial(batched, "BatchedNMSDynamic_TRT", shareLocation=0, isNormalized=0),
    "batched-not-caffe": partial(batched, "BatchedNMSDynamic_TRT", isNormalized=0, caffeSemantics=0, iouThreshold=0.1),
}
CASES = STANDARD | PLUGINS


def assert_same(results, expected):
    assert list(results) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(results[name], value, 1e-5, 1e-5, err_msg=name, strict=True)


def check_case(name, device, most_feeds=None):
    model, feeds, oracle = CASES[name]()
    engine = engine_of(model, device, fallback=False)
    for feed in feeds[:most_feeds]:
        assert_same(engine.run(feed), oracle(feed))
