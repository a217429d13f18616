"""State whose batch or positions are not where a language model has them."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from halfstep.errors import UsageError
from halfstep.ir.state import with_state
from tests.models import Net, run_onnxruntime
from tests.runtime.state.decoders import END, untuned
from tests.runtime.state.sessions import assert_fails_and_keeps_its_state


def context_of(model, start=None):
    return untuned(model, "reference", change=lambda graph: with_state(graph, [("*+", "*")])).context(start)


def lstm(steps):
    net = Net()
    x, state = net.input("x", [steps, "batch", 4]), [net.input(name, [1, "batch", 3]) for name in "hc"]
    weights = net.weight(1, 12, 4), net.weight(1, 12, 3)
    return net, net.model(*net.LSTM(x, *weights, None, None, *state, hidden_size=3, outputs=["y", "h+", "c+"]))


def cache(rows, old, axis, before=None, prepends=False, window=False):
    """`before` is the shape of another input, which is listed first."""
    net = Net()
    others = [net.input("before", before)] if before else []
    pieces = [net.input("h", old), net.input("x", rows)]
    whole = net.Concat(*pieces[:: -1 if prepends else 1], axis=axis)
    kept = net.Slice(whole, [-20], [END], [axis]) if window else whole
    y = net.Sum(net.ReduceSum(whole, [axis]), *(net.ReduceSum(each, keepdims=0) for each in others), outputs=["y"])
    return net, net.model(y, net.Identity(kept, outputs=["h+"]))


ROWS, OLD = ["batch", "new", 4], ["batch", "old", 4]
CASES = {  # Each with its state's first shape for a batch of two, and its axes of the batch and of positions.
    "an LSTM": (lambda: lstm("new"), (1, 2, 3), 1, None),
    "an LSTM of one step": (lambda: lstm(1), (1, 2, 3), 1, None),
    "time first": (lambda: cache(["new", "batch", 4], ["old", "batch", 4], 0), (0, 2, 4), 1, 0),
    "a window, time first": (lambda: cache(["new", "batch"], ["old", "batch"], 0, window=True), (0, 2), 1, 0),
    "channels first": (lambda: cache(["batch", 4, "new"], ["batch", 4, "old"], 2, window=True), (2, 4, 0), 0, 2),
    "after a setting": (lambda: cache(ROWS, OLD, 1, before=[1]), (2, 0, 4), 0, 1),
    "after positions": (lambda: cache(ROWS, OLD, 1, before=["new"]), (2, 0, 4), 0, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_a_context_finds_its_axes(name):
    make, first_shape, batch_axis, length_axis = CASES[name]
    net, model = make()
    context = context_of(model)
    state = {each: np.zeros(first_shape, np.float32) for each in "hc" if each in net.inputs}

    def run(**sizes):
        feed = {each: value for each, value in net.feed(**sizes).items() if each not in state}
        expected = run_onnxruntime(model, feed | state)
        np.testing.assert_allclose(context.run(feed)["y"], expected["y"], atol=1e-5)
        return {each: expected[f"{each}+"] for each in state}

    state = run(batch=2, new=5)
    context.reorder([1, 0, 0])
    state = {each: value.take([1, 0, 0], batch_axis) for each, value in state.items()}
    state = run(batch=3, new=1)
    assert context.length == (0 if length_axis is None else 6)
    if length_axis is not None:
        context.truncate(2)
        state = {"h": state["h"].take(range(2), length_axis)}
        run(batch=3, new=2)


def test_a_cache_that_no_concat_extends_has_a_length_though_its_depth_is_named():
    net = Net()
    x, old = net.input("x", ["batch", 1, 4]), net.input("h", ["batch", "old", "depth"])
    model = net.model(net.Neg(x), net.Add(net.Pad(old, [0, 0, 0, 0, 1, 0]), x, outputs=["h+"]))
    model.graph.output[1].CopyFrom(helper.make_tensor_value_info("h+", TensorProto.FLOAT, ["batch", "total", "depth"]))
    context = context_of(model, {"h": np.zeros((2, 3, 4), np.float32)})
    context.run({"x": net.feed()["x"]})
    assert context.length == 4


def test_a_length_that_state_shares_with_an_encoder_is_not_the_batch():
    net = Net()
    x, memory, covered = net.input("x", [1, 1]), net.input("memory", [1, "encoded"]), net.input("h", [1, "encoded"])
    context = context_of(net.model(net.Neg(covered), net.Add(covered, net.Mul(x, memory), outputs=["h+"])))
    context.run({"x": np.float32([[2]]), "memory": np.float32([[1, 2, 3]])})
    context.reorder([0])
    assert context.state()["h"].tolist() == [[2, 4, 6]]


@pytest.mark.parametrize("name", ["batch_size x num_heads", "2*batch"])
def test_heads_on_the_batchs_axis_are_not_taken_for_rows(name):
    net = Net()
    rows = net.Reshape(net.Transpose(net.input("x", ["batch", "new", 2]), perm=[0, 2, 1]), [4, -1])
    whole = net.Concat(net.input("h", [name, "old"]), rows, axis=1, outputs=["h+"])
    context = context_of(net.model(net.Neg(whole), whole), {"h": np.zeros((4, 0), np.float32)})
    context.run({"x": net.feed(batch=2, new=3)["x"]})
    assert_fails_and_keeps_its_state(context, lambda: context.reorder([1, 0]), UsageError, "no clear batch axis")


def running_sum(next_shape, is_hidden):
    """`h` has the rows of `x` on its last axis. Inference does not see through a reshape to computed sizes."""
    net = Net()
    x, old = net.Transpose(net.input("x", ["batch", "width"])), net.input("h", ["a", "b"])
    model = net.model(net.Neg(x), net.Add(old, net.Reshape(x, net.Shape(old)) if is_hidden else x, outputs=["h+"]))
    model.graph.output[1].CopyFrom(helper.make_tensor_value_info("h+", TensorProto.FLOAT, next_shape))
    context = context_of(model, {"h": np.zeros((2, 2), np.float32)})
    context.run({"x": np.float32([[1, 2], [3, 4]])})
    return context


@pytest.mark.parametrize(("next_shape", "is_hidden"), [(["c", "d"], False), (["c", "batch"], True)])
def test_without_a_shared_name_the_nodes_or_the_output_show_the_batch(next_shape, is_hidden):
    context = running_sum(next_shape, is_hidden)
    context.reorder([1, 1, 0])
    assert context.state()["h"].tolist() == [[3, 3, 1], [4, 4, 2]]


def test_rows_are_not_moved_along_a_guessed_axis():
    context = running_sum(["c", "d"], is_hidden=True)
    assert_fails_and_keeps_its_state(context, lambda: context.reorder([1, 0]), UsageError, "which axis of state 'h'")


@pytest.mark.parametrize("window", [False, True])
def test_a_cache_that_grows_at_its_start_is_not_cut_back(window):
    net, model = cache(ROWS, OLD, 1, prepends=True, window=window)
    context = context_of(model)
    context.run({"x": net.feed(new=3)["x"]})
    assert_fails_and_keeps_its_state(context, lambda: context.truncate(2), UsageError, "new rows before its old")
