"""TopK. An element's rank is the number of elements that come before it, which needs no sorting."""

import math

from halfstep.backends.cuda.formulas import finish
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, call, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.layers.kinds import TopK
from halfstep.layers.tensor import F32, I32, I64

_CANDIDATES, _RIVALS = 32, 256


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape, (x,) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, TopK) and x
    source, length, last = Source("top_k", machine, placed.places), x.shape[-1], len(shape) - 1
    blocks, width = divide_up(length, _CANDIDATES), min(power_of_two(length), _RIVALS)
    row = Walk(source.let(source.program // source.size(blocks)), tuple(range(last)))

    def keys(walk: Walk) -> Value:
        """No two keys are equal: of equal values the earlier has the higher key."""
        order = call("hs.sort_key", Tile(source, x.shape, (row, walk)).load_whole(x).converted(F32), returns=I32)
        key = ((order if core.largest else ~order).to(I64) << 32) + (source.size(length) - walk.position)
        return source.let(where(walk.mask, key, -(2**63)))

    ours = block_walk(source, source.program % source.size(blocks) * _CANDIDATES, _CANDIDATES, [last], length, DOWN)
    our_keys, counts = keys(ours), source.full(0, I32, (_CANDIDATES, width))
    with source.repeat(divide_up(length, width)) as step:
        theirs = block_walk(source, step * width, width, [last], length, ACROSS)
        source.increase(counts, (keys(theirs) > our_keys).to(I32))
    rank = source.let(source.index(call("hs.row_sum", counts)))
    is_kept = rank < source.size(shape[-1])
    chosen = Walk(rank, (last,), source.let(is_kept & ours.mask if ours.mask else is_kept))
    finish(Tile(source, shape, (row, chosen)), placed, source.let(ours.position.to(I32)))
    return [source.launch(math.prod(shape[:-1]) * blocks)]


GENERATOR = KernelGenerator(lambda layer: Needs(None, (Need(),)), only_tactic("top_k"), _launches)
