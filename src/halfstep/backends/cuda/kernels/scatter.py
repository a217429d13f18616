"""Scatters. Each result fetches its own updates, so the order in which threads run changes nothing.

Without a reduction, an atomic maximum finds each result's last update. With one, the indices are sorted, and a result
combines its updates in their order.
"""

from halfstep.backends.cuda.formulas import COMBINERS, finish, outputs_of
from halfstep.backends.cuda.kernels.gather import checked_index
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.kernels.sorting import bisect, sort_rows
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import flat_tile, without_axes
from halfstep.backends.cuda.values import all_of, call, cast, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import allocate
from halfstep.ir.sizes.arithmetic import upper_bound
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Scatter
from halfstep.layers.tensor import I32, I64


def _replacing(placed: PlacedLayer, axis: int, machine: Machine) -> list[Launch]:
    shape, (data, indices, updates) = placed.layer.shape, placed.inputs
    assert data and indices and updates
    latest = allocate((*shape[:-1], 1), I32, tuple(range(len(shape))))

    source = Source("clear_updates", machine, [latest])
    tile, block, programs = flat_tile(source, latest.shape, latest.order, 4)
    tile.store(latest, source.full(-1, I32, (block,)))
    clearing = source.launch(programs)

    source = Source("find_last_updates", machine, [indices, latest])
    tile, _, programs = flat_tile(source, indices.shape, latest.order, 1)
    index, inside = checked_index(tile, indices, shape[axis])
    target = tile.address(without_axes(latest, indices.shape, [axis])) + index * source.size(latest.strides[axis])
    source.run("hs.raise_to", target, cast(tile.coordinate(axis), I32), all_of([inside, *tile.masks]))
    finding = source.launch(programs)

    source = Source("scatter", machine, [*placed.places, latest])
    tile, _, programs = flat_tile(source, shape, outputs_of(placed)[0].order, 4)
    last = source.let(source.index(tile.load_whole(latest)))
    shift, is_updated = last * source.size(updates.strides[axis]), source.let(last >= 0)
    update = tile.load_whole(without_axes(updates, shape, [axis]), shift, is_updated)
    finish(tile, placed, source.let(where(is_updated, update, tile.load_whole(data))))
    return [clearing, finding, source.launch(programs)]


def _combining(placed: PlacedLayer, axis: int, op: str, machine: Machine) -> list[Launch]:
    shape, (data, indices, updates) = placed.layer.shape, placed.inputs
    assert data and indices and updates
    count, others = indices.shape[axis], [each for each in range(len(shape)) if each != axis]
    order = (*others, axis)
    targets = allocate(indices.shape, I32 if upper_bound(shape[axis]) < 2**31 else I64, order)

    source = Source("check_indices", machine, [indices, targets])
    tile, _, programs = flat_tile(source, indices.shape, order, 4)
    index, inside = checked_index(tile, indices, shape[axis])
    tile.store(targets, where(inside, index, -1).to(targets.dtype))
    checking = source.launch(programs)

    sorting, in_order = sort_rows(targets.transposed(order), count, False, machine)
    back = [order.index(each) for each in range(len(order))]
    source = Source("scatter", machine, [*placed.places, *in_order])
    tile, _, programs = flat_tile(source, shape, outputs_of(placed)[0].order, 1)
    keys, positions = (
        source.let(tile.address(without_axes(each.transposed(back), shape, [axis]), whole=True)) for each in in_order
    )
    shorter = [each for each in others[:-1] if not same(indices.shape[each], shape[each])]
    has_updates = all_of([*tile.masks, *(tile.coordinate(each) < source.size(indices.shape[each]) for each in shorter)])
    length = source.let(where(has_updates, tile.walks[0].position * 0 + source.size(count), 0))
    place = source.let(tile.coordinate(axis))
    first = bisect(source, keys, length, count, lambda key: key < place)
    end = bisect(source, keys, length, count, lambda key: key <= place)

    total = source.let(tile.load_whole(data))
    with source.loop(call("tl.max", end - first, 0)) as step:
        is_due = source.let(first + step < end)
        shift = source.index(source.load(positions + (first + step), is_due, 0)) * source.size(updates.strides[axis])
        update = tile.load_whole(without_axes(updates, shape, [axis]), shift, is_due)
        source.assign(total, where(is_due, COMBINERS[op](total, update), total))
    finish(tile, placed, total)
    return [checking, *sorting, source.launch(programs)]


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core = placed.layer.core
    assert isinstance(core, Scatter)
    return _combining(placed, core.axis, core.op, machine) if core.op else _replacing(placed, core.axis, machine)


GENERATOR = KernelGenerator(lambda layer: Needs(None, (Need(),) * 3), only_tactic("scatter"), _launches)
