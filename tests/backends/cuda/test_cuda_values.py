"""The typed values that kernels are written with. These tests need neither Triton nor a GPU."""

import math

import numpy as np
import pytest

from halfstep.backends.cuda.driver import Hardware
from halfstep.backends.cuda.launch import Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.values import Address, Value, all_of, call, literal, sum_of, where
from halfstep.layers.tensor import BOOL, F16, F32, I32, I64


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: (a + b) * (a - b),
        lambda a, b: a - (b - 3) - (20 - a),
        lambda a, b: a * 7 // (b * 2) % (b + np.int64(1)),
        lambda a, b: (-(a + b) << 2) + ~(a * -1),
        lambda a, b: (a >= 0) & (b > a) | (1.0 / (1 + a) < 0.01),
    ],
)
def test_an_expression_means_what_the_python_that_built_it_does(formula):
    text = formula(Value("a", I32), Value("b", I32)).text
    assert eval(text, {"a": 11, "b": 4}) == formula(11, 4)


def test_values_know_their_types():
    narrow, wide = Value("a", I32), Value("b", I64)
    assert [each.dtype for each in (narrow * 2, 2 - wide, narrow + wide, narrow < wide)] == [I32, I64, I64, BOOL]
    assert (Address("p", F16) + wide).load().dtype == F16


def test_a_value_of_the_wrong_type_is_not_stored():
    source = Source("kernel", Machine(Hardware(80, 2, 1 << 16), "fp16"), [])
    with pytest.raises(AssertionError, match="float32 stored as float16"):
        source.store(Address("p", F16), source.full(0, F32), None)


def test_absent_masks_and_terms_leave_no_trace():
    mask, address = Value("m", BOOL), Address("p", F32)
    assert all_of([None, None]) is None and all_of([None, mask]) is mask
    assert sum_of([]).text == "0"
    assert address.load(None, fill=1).text == "tl.load(p)"
    assert address.load(mask, fill=-math.inf).text == 'tl.load(p, mask=m, other=float("-inf"))'


@pytest.mark.parametrize(
    "use", [lambda x, name: x + name, lambda x, name: where(None, x, name), lambda x, name: call("f", x, [name])]
)
def test_a_string_cannot_be_an_operand(use):
    with pytest.raises(TypeError):
        use(literal(1), "a name from a model")
