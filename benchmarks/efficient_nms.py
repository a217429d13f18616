"""TensorRT's EfficientNMS plugin in plain NumPy, one candidate at a time, and YOLOv5 with that plugin as its tail."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

OUTPUTS = ("num_dets", "det_boxes", "det_scores", "det_classes")
YOLO_SETTINGS = {"score_threshold": 0.25, "iou_threshold": 0.45, "max_output_boxes": 100, "box_coding": 1}
CANDIDATES = 5000


def ordered(boxes):
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def overlap(a, b):
    a, b = ordered(a), ordered(b)
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    union = (a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared
    return shared / union if shared > 0 and union > 0 else 0


def corners_of(boxes, anchors, box_coding):
    if not box_coding:
        return boxes if anchors is None else ordered(boxes) + ordered(anchors)
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        centres, sizes = centres * anchors[..., 2:] + anchors[..., :2], anchors[..., 2:] * np.exp(sizes)
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def efficient_nms(boxes, scores, anchors=None, **settings):
    (batch, count, classes), most = scores.shape[:3], settings["max_output_boxes"]
    boxes = boxes if boxes.ndim == 4 else boxes[:, :, None]
    boxes = corners_of(boxes, None if anchors is None else anchors[:, :, None], settings.get("box_coding"))
    boxes, raw = np.broadcast_to(boxes, (batch, count, classes, 4)), scores.reshape(batch, count, classes)
    scores = 1 / (1 + np.exp(-raw)) if settings.get("score_activation") else raw
    counts, labels = np.zeros((batch, 1), np.int32), np.zeros((batch, most), np.int32)
    kept_boxes, kept_scores = np.zeros((batch, most, 4), np.float32), np.zeros((batch, most), np.float32)
    for image in range(batch):
        passing = np.argwhere(scores[image] >= np.float32(settings["score_threshold"]))
        candidates = [(box, label) for box, label in passing if label != settings.get("background_class")]
        kept = 0
        for box, label in sorted(candidates, key=lambda place: -raw[image][place])[:CANDIDATES]:
            rivals = (at for at in range(kept) if settings.get("class_agnostic") or labels[image, at] == label)
            overlaps = (overlap(kept_boxes[image, at], boxes[image, box, label]) for at in rivals)
            if kept < most and all(each < np.float32(settings["iou_threshold"]) for each in overlaps):
                kept_boxes[image, kept], kept_scores[image, kept] = boxes[image, box, label], scores[image, box, label]
                labels[image, kept] = label
                kept += 1
        counts[image] = kept
    return dict(zip(OUTPUTS, (counts, kept_boxes, kept_scores, labels), strict=True))


def yolo_detections(rows, **settings):
    """`rows` are YOLOv5's output: a box, its objectness, and a score for each class."""
    return efficient_nms(rows[..., :4], rows[..., 4:5] * rows[..., 5:], **YOLO_SETTINGS | settings)


def with_nms(path, **settings):
    model = onnx.load(path)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array([4, 1, 80]), "nms/widths"))
    parts = ["nms/boxes", "nms/objectness", "nms/classes"]
    attributes = YOLO_SETTINGS | settings
    graph.node.extend(
        [
            helper.make_node("Split", [graph.output[0].name, "nms/widths"], parts, "nms/split", axis=2),
            helper.make_node("Mul", parts[1:], ["nms/scores"], "nms/score"),
            helper.make_node("EfficientNMS_TRT", [parts[0], "nms/scores"], OUTPUTS, "nms", domain="TRT", **attributes),
        ]
    )
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in OUTPUTS)
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    return model
