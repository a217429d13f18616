"""Caches that are not an attention's: any axis and type, and readers that want them in other layouts."""

import numpy as np
import pytest

from halfstep.ir.state import with_state
from tests.models import Net
from tests.runtime.state.decoders import END, untuned

READERS = {
    "nothing": lambda net, whole, rows, axis: net.Identity("x"),
    "itself": lambda net, whole, rows, axis: net.Identity(whole),
    "its new rows": lambda net, whole, rows, axis: rows,
    "its last row": lambda net, whole, rows, axis: net.Slice(whole, [-1], [END], [axis]),
    "its first row": lambda net, whole, rows, axis: net.Neg(net.Slice(whole, [0], [1], [axis])),
    "a sum": lambda net, whole, rows, axis: net.ReduceSum(whole, [axis]),
    "a flattening": lambda net, whole, rows, axis: net.Abs(net.Flatten(whole)),
    "a concatenation": lambda net, whole, rows, axis: net.Concat(whole, rows, whole, axis=axis),
    "a window": lambda net, whole, rows, axis: net.MaxPool(net.Cast(whole, to=1), kernel_shape=[3], pads=[1, 1]),
    "onnxruntime": lambda net, whole, rows, axis: net.Hardmax(net.Cast(whole, to=1)),
    "its old rows": lambda net, whole, rows, axis: net.ReduceSum("a", [axis]),
}
MAKERS = [
    lambda net: "x",
    lambda net: net.Add("x", "x"),
    lambda net: net.Transpose(net.Neg(net.Transpose("x"))),
    lambda net: net.Cast(net.Hardmax(net.Cast("x", to=1)), to=net.element),
]


def check_odd_cache(reader, seed, device):
    """Two caches get the same rows."""
    random, net = np.random.default_rng(seed), Net(seed=seed)
    axis, (dtype, net.element) = int(random.integers(3)), [(np.float32, 1), (np.int64, 7)][random.integers(2)]
    shape = [int(each) for each in random.integers(1, 3, 3)]

    def sized(length):
        return [*shape[:axis], length, *shape[axis + 1 :]]

    net.input("x", sized("new"), dtype)
    rows = MAKERS[random.integers(len(MAKERS))](net)
    wholes = [net.Concat(net.input(name, sized("old"), dtype), rows, axis=axis, outputs=[f"{name}+"]) for name in "ab"]
    result = READERS[reader](net, wholes[0], rows, axis)
    model = net.model(net.Identity(result, outputs=["y"]), *wholes)
    engines = [
        untuned(model, each, change=lambda graph: with_state(graph, [("*+", "*")])) for each in (device, "reference")
    ]
    context, state = engines[0].context(), dict.fromkeys("ab", np.zeros(sized(0), dtype))
    for count in (2, 1, 1, 0, 1, 3):
        feed = {"x": net.feed(new=count)["x"]}
        expected = engines[1].run(feed | state)
        state = {name: expected[f"{name}+"] for name in "ab"}
        np.testing.assert_allclose(context.run(feed)["y"], expected["y"], atol=1e-5)
        np.testing.assert_equal(context.state(), state)


@pytest.mark.parametrize("reader", READERS)
def test_any_reader_sees_the_whole_cache(reader):
    check_odd_cache(reader, [*READERS].index(reader), "cpu")
