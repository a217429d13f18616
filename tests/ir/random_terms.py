"""Seeded random formulas, which can be computed on plain numbers and on terms alike."""

import math
import operator
from random import Random

from halfstep.ir.sizes.arithmetic import choose, divide_up, in_float32, largest, smallest
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.sizes.terms import Trace, apply, dimension

DIMENSIONS = 3
_NUMBERS = (-3, -2, -1, 0, 1, 1, 2, 2, 3, 4, 6, 8, 12)
_STEPS = [
    *[operator.add, operator.sub, operator.mul, operator.lt, operator.ge, operator.eq, smallest, largest],
    *[lambda a, b: apply("floor_divide", a, b)] * 4,
    *[lambda a, b: apply("remainder", a, b)] * 2,
    lambda a, b: a * 4 + b,
    lambda a, b: divide_up(a, 2) - b,
    lambda a, b: apply("floor_divide", a * b, b),
    lambda a, b: choose(a > b, abs(a), b),
    lambda a, b: math.floor(in_float32(apply("divide", a, b) * 1.7)),
    lambda a, b: a if a > b else b - a,
    lambda a, b: a if a == b else b,
]


def computed(seed, sizes, steps=14):
    """Every value on the way. The last two kinds of step branch, which on terms records a guard."""
    random, values = Random(seed), list(sizes)
    for _ in range(steps):
        a, b = random.choice(values[-4:]), random.choice(random.choice([values, _NUMBERS]))
        values.append(random.choice(_STEPS)(*random.choice([(a, b), (a, b), (b, a)])) + 0)
    return values


def traced(hints):
    """A trace, and the axes of one input."""
    trace = Trace()
    return trace, [dimension(trace, 0, axis, hint) for axis, hint in enumerate(hints)]


def random_sizes(seed, count):
    random = Random(seed)
    return [
        [random.choice((0, 1, 2, random.randrange(9), random.randrange(40))) for _ in range(DIMENSIONS)]
        for _ in range(count)
    ]


def passes_guards(trace, sizes):
    return [*map(bool, at_shapes(list(trace.guards), [sizes]))] == list(trace.guards.values())
