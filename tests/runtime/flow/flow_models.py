"""Small models in which the data decides a size or a branch, each with feeds that take it different ways."""

import numpy as np

from tests.bodies import Body, branch
from tests.models import Net

MODELS = {}


def model(make):
    MODELS[make.__name__] = make
    return make


def feeds(net, *changes):
    """Each change has sizes of free dimensions and values of inputs."""
    return [
        net.feed(**change)
        | {name: np.asarray(change[name], net.inputs[name][1]) for name in net.inputs if name in change}
        for change in changes
    ]


@model
def branches_with_weights_and_shapes_of_their_own():
    net = Net()
    x, flag = net.input("x", ["batch", 16]), net.input("flag", [], np.bool_)
    h = net.Relu(net.MatMul(x, net.weight(16, 16)))
    y = branch(
        net,
        flag,
        lambda b: b.Relu(b.Add(b.MatMul(h, b.weight(16, 12)), b.weight(12))),
        lambda b: b.Sigmoid(b.MatMul(b.Add(h, x), b.weight(16, 7))),
    )
    changes = ({"flag": flag, "batch": batch} for flag, batch in ((True, 2), (False, 3), (True, 1), (False, 3)))
    return net.model(net.Tanh(y), h), feeds(net, *changes)


@model
def a_branch_that_a_size_decides():
    net = Net()
    x = net.input("x", ["batch", "length"])
    is_long = net.Greater(net.Gather(net.Shape(x), np.int64(1)), np.int64(4))
    y = branch(net, is_long, lambda b: b.Slice(x, [0], [4], [1]), lambda b: b.Concat(x, x, axis=1))
    return net.model(net.Exp(y)), feeds(net, *({"length": length} for length in (2, 9, 4, 5, 1, 30)))


@model
def a_branch_that_passes_on_an_input_and_a_constant():
    net = Net()
    x, flag = net.input("x", [3]), net.input("flag", [1], np.bool_)
    outputs = branch(net, flag, lambda b: [x, x], lambda b: [b.weight(3), b.Neg(x)], outputs=2)
    return net.model(*outputs), feeds(net, {"flag": [True]}, {"flag": [False]})


@model
def a_loop_that_carries_and_stacks():
    net = Net()
    x, count, weight = net.input("x", ["batch", 8]), net.input("count", [], np.int64), net.weight(8, 8)
    body = Body(net, loop=True)
    h = body.Tanh(body.Add(body.MatMul(body.input("h"), weight), x))
    last, every = net.Loop(count, None, x, body=body.of(body.condition, h, body.ReduceSum(h, [1])), outputs=2)
    return net.model(net.Relu(last), net.Mul(every, 2.0)), feeds(net, {"count": 3}, {"count": 1, "batch": 5})


@model
def a_loop_that_the_data_ends():
    net = Net()
    x = net.input("x", [4])
    body = Body(net, loop=True)
    grown = body.Add(body.Mul(body.input("h"), 1.5), 1.0)
    goes_on = body.Less(body.ReduceMax(grown, keepdims=0), 100.0)
    y = net.Loop(None, np.bool_(True), net.Abs(x), body=body.of(goes_on, grown))
    return net.model(y), feeds(net, {"x": [0, 1, 2, 3]}, {"x": [90, 0, 0, 0]})


@model
def a_loop_whose_tensor_grows_and_that_slices_by_its_step():
    net = Net()
    x = net.input("x", ["length", 3])
    body = Body(net, loop=True)
    start = body.Unsqueeze(body.step, [0])
    row = body.Slice(x, start, body.Add(start, [1]), [0])
    so_far = body.Concat(body.input("rows"), body.Mul(row, body.Cast(body.step, to=1)), axis=0)
    count = net.Gather(net.Shape(x), np.int64(0))
    y = net.Loop(count, None, np.zeros((0, 3), np.float32), body=body.of(body.condition, so_far))
    return net.model(net.Relu(y)), feeds(net, {"length": 4}, {"length": 1}, {"length": 9})


@model
def a_branch_in_a_loop():
    net = Net()
    x = net.input("x", [2, 4])
    body = Body(net, loop=True)
    h = body.input("h")
    is_low = body.Less(body.ReduceSum(h, keepdims=0), 0.0)
    h = branch(body, is_low, lambda b: b.Add(b.Abs(h), x), lambda b: b.Sub(b.MatMul(h, b.weight(4, 4)), 1.0))
    return net.model(net.Loop(np.int64(5), None, x, body=body.of(body.condition, h))), feeds(net, {}, {})


@model
def a_scan_along_other_axes_and_backwards():
    net = Net()
    x, other = net.input("x", ["batch", "length", 4]), net.input("other", ["length", 4])
    body = Body(net)
    h, row, bias = body.input("h"), body.input("row"), body.input("bias")
    h = body.Tanh(body.Add(body.Add(body.MatMul(h, body.weight(4, 4)), row), bias))
    last, every = net.Scan(
        net.ReduceMean(x, [1], keepdims=0),
        x,
        other,
        body=body.of(h, body.Neg(h)),
        num_scan_inputs=2,
        scan_input_axes=[1, 0],
        scan_input_directions=[1, 0],
        scan_output_axes=[-1],
        scan_output_directions=[1],
        outputs=2,
    )
    return net.model(last, net.Relu(every)), feeds(net, {"length": 3}, {"length": 1, "batch": 4})


@model
def a_range_as_long_as_a_sum():
    net = Net()
    x, lengths = net.input("x", ["batch", 6]), net.input("lengths", ["batch"], np.int64)
    total = net.Cast(net.ReduceSum(net.Cast(lengths, to=1), keepdims=0), to=7)
    steps = net.Cast(net.Range(np.int64(0), total, np.int64(1)), to=1)
    y = net.MatMul(net.Mul(net.Unsqueeze(steps, [0, 2]), net.Unsqueeze(x, [1])), net.weight(6, 5))
    y = net.Reshape(y, net.Concat(net.Shape(net.Relu(x), end=1), [-1], axis=0), allowzero=0)
    return net.model(y), feeds(net, {"lengths": [2, 3]}, {"lengths": [7], "batch": 1}, {"lengths": [1, 0]})


@model
def a_shape_that_is_fed():
    net = Net()
    x, shape = net.input("x", [4, 6]), net.input("shape", [3], np.int64)
    y = net.Softmax(net.Reshape(net.Relu(x), shape))
    return net.model(y), feeds(net, *({"shape": shape} for shape in ([2, 2, 6], [-1, 3, 2], [0, 1, -1], [3, 4, 2])))


@model
def a_slice_that_may_keep_nothing():
    net = Net()
    x, end = net.input("x", ["rows", "width"]), net.input("end", [1], np.int64)
    kept = net.Sigmoid(net.Slice(x, [0], end, [0]))
    outputs = kept, net.ReduceSum(kept, [0]), net.Concat(kept, x, axis=0), net.MatMul(net.Transpose(kept), kept)
    changes = ({"end": [end], "rows": 5, "width": 2 + end % 3} for end in (3, 0, -1, 2**63 - 1, -9, 0, 1))
    return net.model(*outputs), feeds(net, *changes)
