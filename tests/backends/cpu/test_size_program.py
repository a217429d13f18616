"""Native code must compute what `at_shapes` does."""

import ctypes
from random import Random

import numpy as np
import pytest

from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.ir.sizes.arithmetic import arange, as_array, choose, guard, joined, largest, stacked
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.sizes.terms import Table, Term, apply
from halfstep.layers.tensor import BOOL, F32, I32, I64
from tests.ir.random_terms import computed, passes_guards, random_sizes, traced


def evaluate(workspace, program, sizes, words=None):
    return workspace.evaluate([sizes[axis] for _, axis in program.axes], 0 if words is None else words.ctypes.data)


def assert_computes(terms, all_sizes):
    """One workspace serves all the sizes, so its memory for tables grows and is used again."""
    terms = [each for each in terms if isinstance(each, Term)]
    program, words = SizeProgram(dict(enumerate(terms))), np.zeros(len(terms), I64)
    workspace = program.workspace()
    for sizes in all_sizes:
        assert evaluate(workspace, program, sizes, words) == 0
        for term, word, expected in zip(terms, words, at_shapes(terms, [sizes]), strict=True):
            if isinstance(term, Table):
                got = np.frombuffer(ctypes.string_at(int(word), expected.nbytes), expected.dtype).reshape(
                    expected.shape
                )
            else:
                got = word.view(np.float64) if term.is_real else word
            np.testing.assert_array_equal(got, expected, f"{term.op} at {sizes}")


@pytest.mark.parametrize("part", range(2))
def test_guards_and_sizes(part):
    for seed in range(40 * part, 40 * part + 40):
        hints, *others = random_sizes(seed, 10)
        trace, dimensions = traced(hints)
        terms = computed(seed, dimensions)
        guards = SizeProgram({}, trace.guards)

        passing = [sizes for sizes in others if not evaluate(guards.workspace(), guards, sizes)]

        assert passing == [sizes for sizes in others if passes_guards(trace, sizes)], seed
        assert_computes(terms, [hints, *passing])


@pytest.mark.parametrize("seed", range(12))
def test_tables(seed):
    _, (a, b, c) = traced([3, 4, 5])
    pick = Random(seed).choice
    rows, columns = arange(a)[:, None] * pick([1, -2, c]) + pick([0, -3, b]), arange(b + 1) - pick([0, 2, c])
    ops = "add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "maximum", "less", "equal", "divide"
    tables = [
        apply(op, *pick([(rows, columns), (columns, rows), (rows, c), (np.array([[2], [-3]]), columns)])) for op in ops
    ]
    reals = [columns / 3, abs(rows * 0.7 - columns), apply("sqrt", abs(columns) * 1.0), largest(columns * 0.5, c / 4)]
    built = [
        choose(rows < columns, rows, 0.5),
        joined([c, rows, 7, columns]),
        joined([0.5, columns]),
        stacked([columns, -columns]),
    ]
    narrow = [pick(tables[:-1]).astype(I32), (rows > columns).astype(BOOL), pick(reals).astype(F32), rows.astype(F32)]
    single = [
        as_array(c / 7).astype(F32),
        as_array(a + b),
        pick(tables[:-1]).sum(),
        abs(columns - c).argmin(),
        reals[2].argmin(),
    ]

    assert_computes(
        [*tables, *reals, *built, *narrow, *single, a / b, apply("sqrt", c)], [*random_sizes(seed, 6), [90, 70, 2]]
    )


def test_a_table_whose_size_a_guard_holds_at_one_is_broadcast():
    _, (a, b) = traced([1, 4])

    assert_computes([arange(a) + arange(b)], [[1, 4], [1, 9]])


def test_a_product_that_would_overflow_fails_the_guards():
    trace, (a, b, c) = traced([2, 2, 2])
    guard(a * b * c < 2**35)
    guards = SizeProgram({}, trace.guards)

    assert not evaluate(guards.workspace(), guards, [2**11] * 3)
    assert evaluate(guards.workspace(), guards, [2**22, 2**21, 2**21])


def test_no_division_ends_the_process():
    _, (a, b) = traced([2, 3])
    least = -(2**63) + a

    assert_computes([apply(op, least, b - 1) for op in ("floor_divide", "remainder")], [[1, 0], [0, 1], [0, 2]])
