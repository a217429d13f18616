"""TopK. An element's place is the number of elements that come before it, which needs no sorting."""

import math

from halfstep.backends.cuda.formulas import converted, finish
from halfstep.backends.cuda.kernels.planner import Planner, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine, divide_up, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, all_of, block_walk
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.layers.kinds import TopK
from halfstep.layers.tensor import F32, I32

_CANDIDATES, _RIVALS = 32, 256


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, shape, (x,) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, TopK) and x
    source, length, last = Source("top_k", machine, placed.places), x.shape[-1], len(shape) - 1
    blocks, width = divide_up(length, _CANDIDATES), min(power_of_two(length), _RIVALS)
    row = Walk(source.let(f"{source.program} // {blocks}"), tuple(range(last)))

    def keys(walk: Walk) -> str:
        """No two are equal: of equal values the earlier has the higher key."""
        values = converted(Tile(source, x.shape, (row, walk)).load_whole(x), x.dtype, F32)
        order = f"{'' if core.largest else '~'}hs.sort_key({values})"
        key = f"(({order}).to(tl.int64) << 32) + ({length} - {walk.position})"
        return source.let(f"tl.where({walk.mask or True}, {key}, {-(2**63)})")

    ours = block_walk(source, f"{source.program} % {blocks} * {_CANDIDATES}", _CANDIDATES, [last], length, "[:, None]")
    our_keys, counts = keys(ours), source.full(0, I32, (_CANDIDATES, width))
    with source.repeat(divide_up(length, width)) as step:
        theirs = block_walk(source, f"{step} * {width}", width, [last], length, "[None, :]")
        source.line(f"{counts} += ({keys(theirs)} > {our_keys}).to(tl.int32)")
    place = source.let(source.index(f"hs.row_sum({counts})"))
    chosen = Walk(place, (last,), source.let(all_of([f"{place} < {shape[-1]}", ours.mask])))
    finish(Tile(source, shape, (row, chosen)), placed, source.let(f"{ours.position}.to(tl.int32)"), I32)
    return [source.launch(math.prod(shape[:-1]) * blocks)]


PLANNER = Planner(lambda layer: Needs(None, (Need(),)), only_tactic("top_k"), _launches)
