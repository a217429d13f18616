"""A huge, infinite or NaN pixel changes only the outputs that read it."""

from functools import partial

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.kernels.winograd import launches
from halfstep.backends.cpu.kernels.winograd.patches import Axis, PatchShape
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.layers.kinds import Window
from halfstep.layers.tensor import BF16, F16, F32
from halfstep.runtime.introspect import describe_layers
from tests.backends.checks import runs_of
from tests.backends.outliers import (
    CONVOLUTIONS,
    by_definition,
    check_convolution,
    check_named_convolution,
    convolution,
    random_weights,
    with_fills,
)
from tests.models import Net

BACKENDS = {"reference": ReferenceBackend, "cpu": partial(CpuBackend, threads=1)}
SAME = {"pads": [1] * 4}


class WinogradOrFirst(CpuBackend):
    def __init__(self, segments, threads=1):
        super().__init__(segments, threads)

    def tactics(self, layer):
        offered = super().tactics(layer)
        return [each for each in offered if each.startswith("winograd")] or offered[:1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, backend):
    check_named_convolution(name, WinogradOrFirst if backend == "cpu" and "transposed" in name else BACKENDS[backend])


@pytest.mark.parametrize(
    ("shape", "weights", "dtype"),
    [
        ((17, 10, 9), (19, 17, 3, 3), F32),
        ((8, 9, 7), (8, 8, 5, 5), F32),
        ((9, 9, 6), (8, 9, 3, 3), F16),
        ((128, 6, 9), (130, 128, 3, 3), F32),
    ],
)
def test_winograd(shape, weights, dtype):
    x = with_fills(shape, dtype)
    tactics = check_convolution(WinogradOrFirst, "Conv", x, random_weights(*weights), **SAME)
    assert any(each.startswith("winograd") for each in tactics)


@pytest.mark.parametrize(
    ("shape", "kernel", "attributes"),
    [
        ((40,), (3,), {}),
        ((41,), (11,), {"dilations": [2]}),
        ((30,), (7,), {}),
        ((9, 10), (2, 7), {}),
        ((13, 12), (3, 3), {"dilations": [2, 3]}),
        ((19, 21), (3, 4), {"strides": [2, 2]}),
        ((4, 6, 7), (3, 3, 3), {"dilations": [2, 1, 1], "strides": [3, 2, 1]}),
    ],
)
def test_winograd_on_other_axes_and_in_groups_of_taps(shape, kernel, attributes):
    attributes = attributes | {"pads": [taps // 2 for taps in kernel] * 2}
    tactics = check_convolution(
        WinogradOrFirst, "Conv", with_fills((9, *shape)), random_weights(8, 9, *kernel), **attributes
    )
    assert any(each.startswith("winograd") for each in tactics)


@pytest.mark.parametrize("taps", [7, 11])
def test_a_signal_that_grows_loud_at_any_place_spoils_no_window_before_it(taps):
    x = np.random.default_rng(0).standard_normal((20, 8, 32), F32)
    x *= np.where(np.arange(32) >= 12 + np.arange(20)[:, None, None], F32.type(1e8), 1)
    check_convolution(WinogradOrFirst, "Conv", x, random_weights(8, 8, taps))


@pytest.mark.parametrize(("length", "patches"), [(1, 1), (40, 40), (300, 50), (303, 53)])
def test_no_dilated_patch_starts_past_the_end(length, patches):
    window = Window((3,), (1,), (50,), ((50, 50),))
    assert PatchShape((Axis(3, 8, 6),), 8).count(window, (1, 8, length)) == patches
    x = np.random.default_rng(0).standard_normal((2, 8, length), F32)
    check_convolution(WinogradOrFirst, "Conv", x, random_weights(8, 8, 3), dilations=[50], pads=[50, 50])


def test_filters_of_whole_numbers_give_exact_sums():
    random = np.random.default_rng(0)
    x, weights = random.integers(0, 256, (1, 8, 40)).astype(F32), random.integers(-3, 4, (8, 8, 5)).astype(F32)
    ((_, outputs),) = runs_of(convolution("Conv", x, weights), {"x": x}, WinogradOrFirst)
    np.testing.assert_array_equal(outputs["y"], by_definition("Conv", x, weights))


@pytest.mark.parametrize("isa", ["generic", "avx2"])
def test_winograd_with_narrow_vectors_and_bfloat16(isa, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ISA", isa)
    check_convolution(WinogradOrFirst, "Conv", with_fills((11, 7, 9), BF16), random_weights(9, 11, 3, 3), **SAME)


def test_a_channel_in_large_units_hides_no_outlier_in_another():
    x, weights = with_fills((17, 10, 9), fills=[1e5]), random_weights(19, 17, 3, 3)
    x[:, 0], weights[:, 0] = 1e6, weights[:, 0] / 1e6
    check_convolution(WinogradOrFirst, "Conv", x, weights, **SAME)


def test_a_lone_outlier_that_meets_a_weight_of_zero_leaves_no_trace():
    weights = random_weights(19, 17, 3, 3) * np.tri(3, dtype=F32)
    x = with_fills((17, 10, 9), fills=[1e7, 1e12] * 4)[1::4]
    check_convolution(WinogradOrFirst, "Conv", x, weights, **SAME)


def test_threads_do_not_change_which_patches_are_computed_directly():
    x = with_fills((17, 10, 9))
    graph = convolution("Conv", x, random_weights(19, 17, 3, 3), **SAME)
    alone, shared = (runs_of(graph, {"x": x}, partial(WinogradOrFirst, threads=count)) for count in (1, 3))
    for (_, want), (_, got) in zip(alone, shared, strict=True):
        np.testing.assert_array_equal(got["y"], want["y"])


def test_sparse_activations_are_not_computed_directly(monkeypatch):
    """With NaN for the plain weights, each patch that is computed directly shows."""
    monkeypatch.setattr(launches, "_pack_plain", lambda w, *_: np.full(2 * w.size, np.nan, F32))
    x = np.maximum(np.random.default_rng(0).standard_normal((33, 17, 10, 9), F32) - 0.5, 0)
    x[0, 0, 4, 4] = 1e7
    for _, outputs in runs_of(convolution("Conv", x, random_weights(19, 17, 3, 3), **SAME), {"x": x}, WinogradOrFirst):
        assert np.isnan(outputs["y"][0]).any() and not np.isnan(outputs["y"][1:]).any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pools(op, backend):
    x, net = with_fills((3, 7, 9)), Net()
    graph = net.graph(net.node(op, net.input("x", x.shape), outputs=["y"], kernel_shape=[2, 3], strides=[2, 2]))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (2, 3), (2, 3))[:, :, ::2, ::2]
    is_clean = (np.abs(windows) < 10).all(axis=(4, 5))
    want = (np.max if op == "MaxPool" else np.mean)(windows[is_clean], axis=(1, 2))
    for _, outputs in runs_of(graph, {"x": x}, BACKENDS[backend]):
        np.testing.assert_allclose(outputs["y"][is_clean], want, atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resized_pixel_that_falls_on_a_pixel_reads_no_other(mode, backend):
    x, net = with_fills((3, 5, 6)), Net()
    scales, corner = [1.0, 1.0, 2.0, 3.0], {"coordinate_transformation_mode": "asymmetric"}
    graph = net.graph(net.Resize(net.input("x", x.shape), None, scales, outputs=["y"], mode=mode, **corner))
    for _, outputs in runs_of(graph, {"x": x}, BACKENDS[backend]):
        np.testing.assert_array_equal(outputs["y"][:, :, ::2, ::3], x)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_layer_of_a_transposed_convolution_stands_for_its_node(precision):
    net = Net()
    y = net.ConvTranspose(net.input("x", [1, 4, 5, 5]), net.weight(4, 3, 3, 3), strides=[2, 2], name="up")
    layers = describe_layers(halfstep.build(net.model(y), precision=precision, device="reference"))
    assert [layer.nodes for layer in layers if layer.kind == "convolution"] == [("up",)] * 4
