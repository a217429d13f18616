"""GridSample and RoiAlign against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from tests.backends import sampling_models as models
from tests.engines import engine_of
from tests.models import Net, relative_error, run_onnxruntime

on_each_device = pytest.mark.parametrize("device", ["reference", "cpu"])


@on_each_device
@pytest.mark.parametrize(("rank", "mode"), models.GRIDS)
def test_a_grid_sample_agrees_with_onnx_runtime(device, rank, mode):
    models.check_grid(device, rank, mode)


@on_each_device
def test_a_cubic_in_three_dimensions_agrees_with_onnx(device):
    """ONNX Runtime has none."""
    net, model = models.grid_model(3, "cubic", [("zeros", 0)], channels=1)
    feed = net.feed(n=1, d=3, h=4, w=5)
    (got,) = engine_of(model, device, fallback=False).run(feed).values()
    np.testing.assert_allclose(got, ReferenceEvaluator(model).run(None, feed)[0], atol=1e-5)


@on_each_device
@pytest.mark.parametrize("options", models.POOLINGS, ids=str)
def test_a_roi_align_agrees_with_onnx_runtime(device, options):
    models.check_roi_align(device, *options)


@on_each_device
def test_wild_boxes_end_and_a_bad_batch_index_is_an_error(device):
    models.check_wild_boxes_and_indices(device, 100)


@on_each_device
def test_a_roi_align_takes_halves(device):
    models.check_half_roi_align(device)


def test_a_roi_align_of_no_pixels_is_zero():
    net, model = models.roi_model()
    (pooled,) = engine_of(model, fallback=False).run(models.roi_feed(net, models.BOXES, h=0)).values()
    assert pooled.shape == (6, 5, 2, 3) and (pooled == np.arange(3)).all()


def test_one_program_serves_any_boxes_maps_and_channels(monkeypatch):
    net, model = models.roi_model(*models.POOLINGS[1])
    engine = engine_of(model)
    for count in (2, 3):
        engine.run(models.roi_feed(net, models.BOXES[:count], channels=count + 4))
    monkeypatch.setattr(CpuBackend, "compile", None)
    models.assert_as_onnxruntime(engine, model, models.roi_feed(net, models.BOXES * 9, n=4, channels=19, h=11, w=3))


@pytest.mark.parametrize(("precision", "most_error"), [("fp32", 1e-5), ("fp16", 2e-3), ("int8", 0.05)])
def test_a_head_on_as_many_boxes_as_pass_is_built_and_tuned(precision, most_error):
    """The boxes lie where FP16 could not tell their edges from whole pixels."""
    net = Net()
    maps = net.Relu(net.Conv(net.input("x", [1, 4, 4, 1100]), net.weight(8, 4, 1, 1)))
    boxes = net.Add(net.input("boxes", [9, 4]), [1050.0, 0.0, 1055.0, 3.0])
    boxes = net.Compress(boxes, net.Greater(net.input("scores", [9]), 0.0), axis=0)
    images = net.ConstantOfShape(net.Shape(boxes, end=1), value=numpy_helper.from_array(np.int64([0])))
    pooled = net.RoiAlign(maps, boxes, images, output_height=2, output_width=2)
    model, feeds = net.model(net.Conv(pooled, net.weight(4, 8, 1, 1))), [net.feed() for _ in range(4)]
    calib = feeds if precision == "int8" else None
    engine = halfstep.build(model, precision=precision, calib=calib, threads=1)

    for feed in feeds:
        assert relative_error(*engine.run(feed).values(), *run_onnxruntime(model, feed).values()) < most_error
