"""An Einsum that is written as a matrix product, at free sizes."""

import pytest

from tests.engines import engine_of
from tests.models import Net
from tests.passes.expansions import check_native


@pytest.mark.parametrize(
    ("equation", "left", "right", "sizes"),
    [
        ("ij,jk->ik", [3, 1], ["n", 5], [{"n": 4}, {"n": 1}]),
        ("ijl,jlk->ik", [3, "a", "b"], ["c", "d", 5], [{}, {"a": 1, "b": 6, "c": 6, "d": 1}]),
    ],
)
def test_a_summed_axis_of_one_broadcasts(equation, left, right, sizes):
    net = Net()
    model = net.model(net.Einsum(net.input("left", left), net.input("right", right), equation=equation))
    check_native(model, [net.feed(**each) for each in sizes])


def test_several_summed_axes_take_an_empty_batch():
    net = Net()
    y = net.Einsum(net.input("x", ["batch", 2, 3]), net.weight(2, 3, 5), equation="bhd,hdn->bn")
    assert engine_of(net.model(y), "reference").run(net.feed(batch=0))[y].shape == (0, 5)
