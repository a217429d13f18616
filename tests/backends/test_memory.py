import itertools
from random import Random

import pytest

from halfstep.backends.memory import plan_arena
from halfstep.backends.strided import Buffer
from halfstep.ir.sizes.arithmetic import divide_up, guard
from halfstep.ir.sizes.solving import at_shapes
from halfstep.layers.tensor import F32, U8
from tests.ir.random_terms import passes_guards, random_sizes, traced


@pytest.mark.parametrize("seed", range(12))
def test_buffers_that_are_live_together_never_overlap_at_any_size(seed):
    trace, (a, b, c) = traced([2, 5, 3])
    guard(c <= 30)
    random, sizes = Random(seed), [7, 300, a, 40 * c, a * b, a * b * 9, b * b + c, divide_up(b, 2) * a, (30 - c) * 20]
    buffers = [Buffer(random.choice([F32, U8]), random.choice(sizes)) for _ in range(14)]
    starts = [random.randrange(10) for _ in buffers]
    lives = {buffer: range(start, start + random.randint(1, 5)) for buffer, start in zip(buffers, starts, strict=True)}
    uses = [[buffer for buffer, life in lives.items() if step in (life[0], life[-1])] for step in range(14)]

    offsets, total = plan_arena(uses, 64, 16)

    assert len(trace.guards) == 1
    for shape in (each for each in random_sizes(seed, 12) if passes_guards(trace, each)):
        spans = {buffer: at_shapes((at, at + buffer.nbytes + 16), [shape]) for buffer, at in offsets.items()}
        assert all(start % 64 == 0 and start >= 0 and end <= at_shapes(total, [shape]) for start, end in spans.values())
        for first, second in itertools.combinations(buffers, 2):
            if set(lives[first]) & set(lives[second]):
                assert spans[first][1] <= spans[second][0] or spans[second][1] <= spans[first][0]
