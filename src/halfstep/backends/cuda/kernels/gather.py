"""Rows picked by indices. A bad index reads nothing and sets the layer's status."""

import numpy as np

from halfstep.backends.cuda.formulas import finish, outputs_of
from halfstep.backends.cuda.kernels.block_weights import BlockWeights, blocked_needs
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine, Status
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, flat_tile, without_axes
from halfstep.backends.cuda.values import Value, all_of, literal, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import lower_bound
from halfstep.layers.kinds import Gather
from halfstep.layers.tensor import I32


def checked_index(tile: Tile, indices: Strided, size: int) -> tuple[Value, Value]:
    """The tile's indices, counted from the start of an axis, and which lie inside it. The others set the status."""
    source, given = tile.source, tile.load_whole(indices)
    index = source.let(source.index(where(given < 0, given + source.size(size), given)))
    inside = source.let((index >= 0) & (index < source.size(size)))

    known, least = indices.buffer.data, lower_bound(size)
    if not isinstance(known, np.ndarray) or np.any((known < -least) | (known >= least)):
        status = source.pointer(Strided(Status(I32, 1), 0, (), ()))
        source.store(status + tile.walks[0].position * 0, literal(1), ~inside)
    return index, inside


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    data, indices = placed.inputs
    assert isinstance(core, Gather) and data and indices
    source = Source("gather", machine, placed.places)
    tile, _, programs = flat_tile(source, shape, outputs_of(placed)[0].order, 8)
    index, inside = checked_index(tile, indices, data.shape[core.axis])
    shift = index * source.size(data.strides[core.axis])
    finish(tile, placed, tile.load_whole(without_axes(data, shape, [core.axis]), shift, inside))
    return [source.launch(programs)]


def _blocked_launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    weights, positions = BlockWeights(placed.layer), placed.inputs[0]
    assert positions
    source = Source("blocked_gather", machine, [*placed.places, *weights.places])
    tile, _, programs = flat_tile(source, placed.layer.shape, (0, 1), 4)
    row, inside = checked_index(tile, positions, weights.columns)
    finish(tile, placed, weights.values_at(source, row, source.let(tile.coordinate(1)), all_of([inside, *tile.masks])))
    return [source.launch(programs)]


BLOCKED_GENERATOR = KernelGenerator(blocked_needs, only_tactic("gather"), _blocked_launches)
GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(), Need())), only_tactic("gather"), _launches)
