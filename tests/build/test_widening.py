import pytest

from halfstep.build.repair.widening import Costs, widening_order


def test_the_order_is_by_error_removed_for_each_millisecond_with_conversions():
    edges = {"a": {"b": 1}, "b": {"a": 1}, "c": {}, "d": {}}
    steps = widening_order({"a": 10, "b": 1, "c": 2, "d": 12}, Costs(10, {"a": 1, "b": 1.1, "c": 1, "d": 9}, edges))
    assert [step.layer for step in steps] == ["a", "d", "b", "c"]  # Once a is wide, b costs next to nothing.
    assert [step.time for step in steps] == pytest.approx([1.2, 2.1, 2.11, 2.21])
    assert steps[0].error_left == pytest.approx(149 / 249)


def test_a_cheap_layer_that_hardly_matters_waits_for_the_one_at_fault():
    extra = {"head": -0.001, "bad": 1, "other": 1}
    steps = widening_order({"head": 2, "bad": 9, "other": 1}, Costs(10, extra, {name: {} for name in extra}))
    assert [step.layer for step in steps] == ["bad", "head", "other"]
