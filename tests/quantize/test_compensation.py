import numpy as np
import pytest

from halfstep.quantize.calibration import input_moments as moments_module
from halfstep.quantize.calibration.input_moments import input_moments
from halfstep.quantize.calibration.statistics import Samples
from halfstep.quantize.compensation import Feedback, compensated
from halfstep.quantize.formats.int8_rounding import choose_flips, flipped
from halfstep.quantize.planning.structure import Structure
from tests.models import Net, relative_error, run_onnxruntime


def correlated(rng, rows, count):
    return (rng.standard_normal((rows, 4)) @ rng.standard_normal((4, count)) + 0.1 * rng.random((rows, count))).astype(
        np.float32
    )


def test_each_error_is_spread_as_least_squares_would_spread_it():
    """In a format that is not INT8: four bits, with a scale for each block of inputs."""
    rng, count = np.random.default_rng(0), 70
    weights, inputs = rng.standard_normal((2, 5, count)), [correlated(rng, 300, count) for _ in range(2)]
    moments = np.stack([each.T @ each for each in inputs])
    steps = np.abs(weights).reshape(2, 5, -1, 10).max(axis=3).repeat(10, axis=2) / 7

    def to_four_bits(places, wanted):
        step = steps[[0, 1], :, places]
        return np.clip(np.rint(wanted / step), -8, 7) * step

    found = compensated(weights, Feedback.of(moments, 0.01), to_four_bits)
    for group, rows in enumerate(inputs):
        damped = moments[group] + 0.01 * np.diag(moments[group]).mean() * np.eye(count)
        expected, left = weights[group].copy(), list(np.argsort(-np.diag(damped)))
        while left:
            place, *left = left
            step = steps[group, :, place]
            error = expected[:, place] - np.clip(np.rint(expected[:, place] / step), -8, 7) * step
            expected[:, place] -= error
            expected[:, left] += np.outer(error, np.linalg.solve(damped[np.ix_(left, left)], damped[left, place]))
        np.testing.assert_allclose(found[group], expected, atol=1e-5)
        nearest, exact = np.rint(weights[group] / steps[group]) * steps[group], rows @ weights[group].T
        assert relative_error(rows @ found[group].T, exact) < relative_error(rows @ nearest.T, exact) / 2


@pytest.mark.parametrize("moments", [np.eye(6), np.zeros((6, 6)), np.ones((6, 6)) - 3 * np.eye(6)[::-1]])
def test_inputs_that_predict_nothing_leave_the_nearest_levels(moments):
    weights = 5 * np.random.default_rng(0).standard_normal((1, 3, 6))
    found = compensated(weights, Feedback.of(moments[None], 0.01), lambda _, wanted: np.rint(wanted))
    np.testing.assert_array_equal(found, np.rint(weights))


@pytest.mark.parametrize(
    ("op", "shape", "weight", "attributes"),
    [
        ("Conv", [1, 6, 12, 12], (8, 6, 3, 3), {"pads": [1] * 4}),
        ("Conv", [1, 6, 12, 12], (8, 3, 3, 2), {"group": 2, "dilations": [2, 1], "strides": [1, 2]}),
        ("Conv", [1, 6, 12, 12], (6, 1, 3, 3), {"group": 6}),
        ("Conv", [1, 6, 99], (8, 6, 5), {}),
        ("MatMul", [1, 50, 40], (40, 8), {}),
        ("Gemm", [50, 40], (8, 40), {"transB": 1}),
    ],
)
def test_flips_shrink_a_layers_error_on_other_data(op, shape, weight, attributes, monkeypatch):
    monkeypatch.setattr(moments_module, "_WIDEST", 28)
    rng = np.random.default_rng(0)
    values = rng.standard_normal(weight).astype(np.float32) * (rng.random(weight) > 0.1)

    def network(weights):
        net = Net()
        return net, net.node(op, net.input("x", shape), weights, name="layer", outputs=["y"], **attributes)

    def smooth_feed():
        return {"x": (rng.standard_normal() + 0.1 * rng.standard_normal(shape)).astype(np.float32)}

    net, result = network(values)
    (layer,) = Structure(graph := net.graph(result)).weighted.values()
    feeds = [smooth_feed() for _ in range(8)]
    feeds[0]["x"].flat[0] = np.nan
    nearest, scales = layer.quantize()
    flips = choose_flips(layer, input_moments(graph, [layer], Samples(feeds, 1))["layer"], None)
    levels, feed = flipped(layer, nearest, scales, flips), {"x": smooth_feed()["x"] + 2}

    def error(blocks):
        other, _ = network(layer.unblock(blocks * scales.reshape(layer.groups, -1, 1, 1)))
        return relative_error(*(run_onnxruntime(each.model(result), feed)["y"] for each in (other, net)))

    assert error(levels) < 0.7 * error(nearest)
    assert np.abs(levels - nearest.astype(int)).max() == 1
    assert not levels[layer.blocks == 0].any()
    assert (np.abs(levels).max(axis=(2, 3)) == 127).all()
