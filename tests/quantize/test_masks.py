import numpy as np
import pytest

from halfstep.quantize.planning.structure import Structure, masked_tensors
from tests.models import Net
from tests.quantize.models import error_of, narrow

TOKENS, WIDTH = 8, 16
FORMS = {
    "Mul": lambda net, x, keep, value: net.Add(x, net.Mul(net.Sub(1.0, keep), value)),
    "Add": lambda net, x, keep, value: net.Add(x, net.Where(net.Cast(keep, to=9), 0.0, value)),
    "Where": lambda net, x, keep, value: net.Where(net.Cast(keep, to=9), x, value),
}


def attention(net, x, keep, masked):
    q, k, v = (net.MatMul(x, net.weight(WIDTH, WIDTH)) for _ in range(3))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), 0.25)
    return net.MatMul(net.MatMul(net.Softmax(masked(scores)), v), net.weight(WIDTH, 4))


def pooling(net, x, keep, masked):
    """Windows that are all padding keep the constant, and are then zeroed."""
    hidden = net.Transpose(net.MatMul(x, net.weight(WIDTH, WIDTH)), perm=[0, 2, 1])
    pooled, kept = (net.MaxPool(each, kernel_shape=[2], strides=[2]) for each in (masked(hidden), keep))
    return net.Transpose(net.Conv(net.Mul(pooled, kept), net.weight(4, WIDTH, 1)), perm=[0, 2, 1])


CASES = [(use, form, value) for use in (attention, pooling) for form in FORMS for value in (-1e4, -1e9, -3.4e38)]
CASES += [(attention, form, -np.inf) for form in ("Add", "Where")]


@pytest.mark.parametrize(("precision", "bound"), [("fp16", 0.003), ("int8", 0.04)])
@pytest.mark.parametrize(("use", "form", "value"), CASES)
def test_a_mask_constant_is_never_rounded(use, form, value, precision, bound):
    net = Net()
    x, keep = net.input("x", ["batch", TOKENS, WIDTH]), net.input("keep", ["batch", 1, TOKENS])
    graph = net.graph(use(net, x, keep, lambda values: FORMS[form](net, values, keep, value)))
    lengths = np.arange(32).reshape(-1, 1, 1) % TOKENS + (value == -np.inf)
    feed = net.feed(batch=32) | {"keep": (np.arange(TOKENS) < lengths).astype(np.float32)}
    plan, explicit = narrow(graph, precision, feed)

    assert {plan.nodes[node.name].precision for node in Structure(graph).weighted} == {precision}
    assert error_of(graph, explicit, feed, axis=-1) < bound


def test_a_large_factor_on_all_of_the_data_is_no_mask():
    net = Net()
    structure = Structure(net.graph(net.Mul(net.Relu(net.MatMul(net.input("x", [1, 4]), net.weight(4, 4))), -1e4)))
    assert masked_tensors(structure.graph, structure.roles, structure.features) == set()
