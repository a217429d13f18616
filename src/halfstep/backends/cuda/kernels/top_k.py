"""TopK. A short row takes one kernel, and a longer one is sorted as far as K needs."""

from halfstep.backends.cuda.formulas import finish, outputs_of
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.kernels.sorting import SHORT_RUN, rank_in_runs, sort_rows
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, flat_tile
from halfstep.backends.cuda.values import Value
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import always
from halfstep.layers.kinds import TopK


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape, (x,) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, TopK) and x
    if always(x.shape[-1] <= SHORT_RUN):
        source = Source("top_k", machine, placed.places)

        def store(row: Walk, place: Walk, key: Value, position: Value) -> None:
            finish(Tile(source, shape, (row, place)), placed, position)

        return [rank_in_runs(source, x, shape[-1], core.largest, store)]

    launches, (_, positions) = sort_rows(x, shape[-1], core.largest, machine)
    source = Source("top_k", machine, [*placed.places, positions])
    tile, _, programs = flat_tile(source, shape, outputs_of(placed)[0].order, 4)
    finish(tile, placed, tile.load_whole(positions.with_axes(shape, positions.strides)))
    return [*launches, source.launch(programs)]


GENERATOR = KernelGenerator(lambda layer: Needs(None, (Need(),)), only_tactic("top_k"), _launches)
