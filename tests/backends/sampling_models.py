"""Models of GridSample and RoiAlign, and the checks that every device takes."""

import itertools

import numpy as np
import pytest

from halfstep.errors import DataError
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime

EDGES = list(itertools.product(("zeros", "border", "reflection"), (0, 1)))
GRIDS = [(2, "linear"), (2, "nearest"), (2, "cubic"), (3, "linear"), (3, "nearest")]
POOLINGS = [
    ("avg", "half_pixel", 0, 67),
    ("avg", "output_half_pixel", 2, "channels"),
    ("max", "half_pixel", 3, 1),
    ("max", "output_half_pixel", 0, 5),
]
BOXES = [[0, 0, 14, 10], [3, 2, 3, 2], [9, 8, 2, 1], [-9, -7, 30, 41], [40, 40, 50, 50], [-2, -2, 0.5, 0.25]]
WILD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e9, -1e9, 1e5, 0]


def grid_model(rank, mode, options, channels=3):
    net = Net()
    x = net.input("x", ["n", channels, *"dhw"[-rank:]])
    grid = net.input("grid", ["n", *[2] * (rank - 1), "points", rank])
    samples = (net.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=on) for padding, on in options)
    return net, net.model(*samples)


def roi_model(mode="avg", coordinates="half_pixel", ratio=0, channels=5, dtype=np.float32):
    net = Net()
    x, boxes = net.input("x", ["n", channels, "h", "w"], dtype), net.input("boxes", ["boxes", 4], dtype)
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "sampling_ratio": ratio}
    images = net.input("images", ["boxes"], np.int64)
    y = net.RoiAlign(x, boxes, images, output_height=2, output_width=3, spatial_scale=0.5, name="pool", **options)
    return net, net.model(net.Add(y, np.arange(3).astype(dtype)))


def roi_feed(net, boxes, **sizes):
    feed = net.feed(**{"h": 5, "w": 7} | sizes)
    boxes = np.array(boxes, feed["x"].dtype).reshape(-1, 4)
    return feed | {"boxes": boxes, "images": np.arange(len(boxes)) % len(feed["x"])}


def assert_as_onnxruntime(engine, model, feed):
    results = engine.run(feed)
    for name, expected in run_onnxruntime(model, feed).items():
        np.testing.assert_allclose(results[name], expected, 2e-5, 2e-5, err_msg=name, strict=True)


def check_grid(device, rank, mode, options=EDGES):
    net, model = grid_model(rank, mode, options, "channels" if mode == "linear" else 3)
    engine = engine_of(model, device, fallback=False)
    for sizes in ({"d": 3, "h": 4, "w": 5, "channels": 35}, {"n": 1, "d": 2, "h": 1, "w": 3}):
        feed = net.feed(points=7, **sizes)
        feed["grid"][0, 0] *= 3
        feed["grid"].flat[-3:] = -1, 0, 1
        assert_as_onnxruntime(engine, model, feed)
    feed["grid"].flat = WILD
    assert all(each.shape[:2] == feed["x"].shape[:2] for each in engine.run(feed).values())


def check_roi_align(device, *options):
    net, model = roi_model(*options)
    engine = engine_of(model, device, fallback=False)
    assert_as_onnxruntime(engine, model, roi_feed(net, BOXES, channels=70))
    feed = roi_feed(net, np.sort(net.random.uniform(-3, 12, (3, 2, 2)), 1), n=3, h=4, w=1)
    assert_as_onnxruntime(engine, model, feed | {"x": -np.abs(feed["x"])})
    assert engine.run(roi_feed(net, []))[model.graph.output[0].name].shape[::2] == (0, 2)


def check_wild_boxes_and_indices(device, count):
    """A huge box's samples are nearly all outside the map, so its mean is next to nothing."""
    net, model = roi_model()
    engine = engine_of(model, device, fallback=False)
    boxes = [[-each, -each, each, each] for each in WILD] + net.random.choice(WILD, (count, 4)).tolist()
    (pooled,) = engine.run(roi_feed(net, boxes)).values()
    np.testing.assert_allclose(pooled - np.arange(3), 0, atol=1e-3)
    feed = roi_feed(net, BOXES[:2])
    for index in (2, -1, 2**40):
        with pytest.raises(DataError, match="pool"):
            engine.run(feed | {"images": np.int64([0, index])})
    assert_as_onnxruntime(engine, model, feed)


def check_half_roi_align(device):
    net, model = roi_model(channels=300, ratio=1, dtype=np.float16)
    feed = roi_feed(net, BOXES[:2])
    wide = {name: value.astype(np.float32) if value.dtype.kind == "f" else value for name, value in feed.items()}
    (expected,) = run_onnxruntime(roi_model(channels=300, ratio=1)[1], wide).values()
    (pooled,) = engine_of(model, device, fallback=False).run(feed).values()
    np.testing.assert_allclose(pooled, expected, 1e-3, 1e-3)
