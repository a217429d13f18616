"""Terms must give what plain integers give, at every size that passes their guards."""

import numpy as np
import pytest

from halfstep.ir.sizes.arithmetic import arange, divide_up, guard, lower_bound, upper_bound
from halfstep.ir.sizes.solving import Solver, at_shapes
from halfstep.ir.sizes.terms import hint_of, same
from tests.ir.random_terms import computed, passes_guards, random_sizes, traced


@pytest.mark.parametrize("part", range(4))
def test_terms_their_bounds_and_their_solutions_agree_with_integers(part):
    passed = 0
    for seed in range(100 * part, 100 * part + 100):
        hints, *others = random_sizes(seed, 16)
        trace, dimensions = traced(hints)
        guard(dimensions[0] >= seed % 2)
        terms, solver = computed(seed, dimensions), Solver(trace)
        solver.solve()
        solved = list(map(solver.simplified, terms))

        assert list(map(hint_of, terms)) == list(map(hint_of, solved)) == computed(seed, hints), seed
        for sizes in (each for each in others if passes_guards(trace, each)):
            expected, passed = computed(seed, sizes), passed + 1
            assert at_shapes(terms, [sizes]) == at_shapes(solved, [sizes]) == expected, (seed, sizes)
            pairs = zip(terms + solved, expected * 2, strict=True)
            assert all(lower_bound(term) <= value <= upper_bound(term) for term, value in pairs), (seed, sizes)
    assert passed > 500


def test_a_size_that_two_paths_reach_is_one_term():
    trace, (batch, height, width) = traced([2, 64, 48])
    guard(batch > 0), guard(width > 0)

    assert same(((height - 1) // 2 + 1 - 1) // 2 + 1, divide_up(height, 4))
    assert same(batch * height * width * 12 // (batch * width * 3), 4 * height)
    assert same((6 * height + 2) % 3, 2)
    assert len(trace.guards) == 2


def test_whatever_needs_a_real_value_holds_the_program_to_it():
    for use in (int, repr, range, lambda size: f"{size}", lambda size: np.asarray(arange(size))):
        trace, (size,) = traced([5])
        use(size + 1)

        assert trace.is_pinned and passes_guards(trace, [5]) and not passes_guards(trace, [6])


def test_the_solver_writes_a_mask_as_the_sum_of_a_past_and_new_tokens():
    trace, (new, mask, past) = traced([2, 7, 5])
    solver = Solver(trace)
    guard(mask == past + new)
    solver.solve()

    assert same(solver.simplified(mask * 3), 3 * new + 3 * past)


def test_halves_that_are_equal_before_their_wholes_are():
    """The later equation turns what replaced one half back into that half."""
    trace, (first, second) = traced([6, 6])
    halves, solver = (second // 2, first // 2), Solver(trace)
    for a, b in (halves, (first, second)):
        guard(a == b)
        solver.solve()

    assert same(*map(solver.simplified, halves))
