"""The generated functions against float64, more closely than the sweep holds them."""

import math
from functools import partial

import numpy as np
import pytest

from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.isa import host_isas
from halfstep.layers.tensor import F32
from tests.backends.cases import SPECIAL, Case
from tests.backends.checks import runs_of

pytestmark = pytest.mark.parametrize("isa", {isa.lanes: isa for isa in host_isas()}.values(), ids=lambda isa: isa.name)


def computed(isa, op, *inputs):
    case = Case()
    graph = case.graph(case.node(op, *(case.array(each) for each in inputs)))
    ((_, outputs),) = runs_of(graph, case.given, partial(CpuBackend, threads=1, isa=isa))
    return next(iter(outputs.values()))


@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_sines_are_close_at_any_angle_and_beside_their_zeros(op, isa):
    sizes = np.concatenate([np.geomspace(1e-6, 1e6, 20000), np.arange(6000) * math.pi / 2])
    x = np.float32(np.concatenate([sizes, -sizes]))
    found = computed(isa, op, x)
    np.testing.assert_array_max_ulp(found, getattr(np, op.lower())(x.astype(np.float64)).astype(F32), 3)
    assert np.abs(found).max() == 1


def test_powers_are_rounded_once(isa):
    rng = np.random.default_rng(0)
    special = np.concatenate([SPECIAL, np.float32([1e-44, 2**24 + 2, -(2**23) - 1])])
    x = np.concatenate([np.repeat(special, special.size), np.exp(rng.normal(0, 4, 9999)).astype(F32)])
    y = np.concatenate([np.tile(special, special.size), rng.normal(0, 6, 9999).astype(F32)])
    with np.errstate(all="ignore"):
        expected = np.float32([np.float64(a) ** np.float64(b) for a, b in zip(x, y, strict=True)])
    found, is_number = computed(isa, "Pow", x, y), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(found), ~is_number)
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))
    np.testing.assert_array_max_ulp(found[is_number], expected[is_number], 1)


def test_whole_powers_of_whole_numbers_are_exact(isa):
    x, y = np.float32(np.mgrid[-15:16, 0:7])
    np.testing.assert_array_equal(computed(isa, "Pow", x, y), x.astype(int) ** y.astype(int))


def test_gelu_errs_by_a_few_roundings_of_its_input(isa):
    x = np.linspace(-8, 8, 20001, dtype=F32)
    expected = x * np.vectorize(math.erfc)(x.astype(np.float64) * -math.sqrt(0.5)) / 2
    assert (np.abs(computed(isa, "Gelu", x) - expected) <= 3e-7 * np.abs(x)).all()


@pytest.mark.parametrize(("low", "high", "shift", "step"), [(-0.01, 0.01, -0.5, 2e-5), (7, 9, -1.0, 1e-5)])
def test_a_sigmoid_that_a_shift_cancels_is_not_rough(low, high, shift, step, isa):
    case, x = Case(), np.linspace(low, high, 4096, dtype=F32)
    graph = case.graph(case.QuantizeLinear(case.Add(case.Sigmoid(case.array(x)), shift), step, np.int8(0)))
    ((_, outputs),) = runs_of(graph, case.given, partial(CpuBackend, threads=1, isa=isa))
    expected = (1 / (1 + np.exp(-x.astype(np.float64))) + shift) / step
    assert np.abs(next(iter(outputs.values())) - expected).max() < 0.55
