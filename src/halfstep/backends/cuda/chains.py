"""Finds the layers that one kernel can run together, and puts such kernels in the place of theirs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from halfstep.backends.base import IN_CHAIN, Chain, chain_key
from halfstep.backends.cuda.kernels.chain import Link, chain_launch
from halfstep.backends.cuda.kernels.chain_tilings import chain_tilings
from halfstep.backends.cuda.kernels.generator import is_near_hint
from halfstep.backends.cuda.kernels.pooled_stem import pool_tilings, pooled_stem_launch
from halfstep.backends.cuda.kernels.shortcut import shortcut_launch, shortcut_tilings
from halfstep.backends.cuda.kernels.stem import Staged
from halfstep.backends.cuda.launch import Kernel, Launch, LibraryCall, Machine
from halfstep.backends.cuda.routing import RoutedLayer
from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Convolution, Core, Depthwise, Elementwise, MatMul, Pool, Segment

_Writer = Callable[[Sequence[Link]], Launch]

_LONGEST = 3
_WRITERS: dict[type[Core], tuple[type[Core], ...]] = {
    Convolution: (Convolution, Depthwise, Elementwise),
    MatMul: (MatMul, Elementwise),
    Pool: (Convolution,),
}
"""The kinds of layer that may come before each kind."""


class Planned(NamedTuple):
    placed: PlacedLayer
    tactic: str
    launches: Sequence[Launch | LibraryCall]
    staged: Staged | None = None


def chains_in(network: PlacedNetwork, machine: Machine) -> list[Chain]:
    layers, uses, found = network.layers, uses_of(network), []
    for first in range(len(layers)):
        for positions in _runs_from(first, layers):
            if tactics := _tactics([layers[at] for at in positions], uses, machine):
                found.append(Chain(tuple(layers[at].layer for at in positions), list(tactics)))
    return found


def with_chains(
    network: PlacedNetwork,
    planned: Sequence[Planned],
    tactics: Mapping[str, str],
    machine: Machine,
    barred: Set[Kernel],
) -> list[Planned]:
    """A chain's kernel runs at the turn of its last layer. Far from the tuned sizes, its layers run apart."""
    planned, layers, taken = list(planned), [each.placed for each in planned], set[int]()
    uses = uses_of(network)
    for first, placed in enumerate(layers):
        name = tactics.get(chain_key(placed.layer))
        for positions in _runs_from(first, layers) if name else ():
            write = _tactics([layers[at] for at in positions], uses, machine).get(str(name))
            if write is None or not taken.isdisjoint(positions):
                continue
            launch = write(_links([planned[at] for at in positions], positions, uses))
            if launch.kernel not in barred:
                taken.update(positions)
                when = 1 if is_fixed(size := math.prod(placed.layer.shape)) else is_near_hint(size, 1)
                for at in positions:
                    planned[at] = replaced(planned[at], when, *((str(name), launch) if at == positions[-1] else ()))
    return planned


def uses_of(network: PlacedNetwork) -> Counter[Buffer]:
    return Counter(place.buffer for place in (*network.ends, *(at for each in network.layers for at in each.places)))


def replaced(own: Planned, when: Any, tactic: str = IN_CHAIN, *launches: Launch) -> Planned:
    staging = [each for each in own.launches if own.staged and each is own.staged.launch]
    if same(when, 1):
        return own._replace(tactic=tactic, launches=[*staging, *launches])
    apart = [each.only_if(1 - when) for each in own.launches[len(staging) :] if isinstance(each, Launch)]
    together = [each.only_if(when) for each in launches]
    return own._replace(tactic=f"{tactic} or {own.tactic}", launches=[*staging, *together, *apart])


def _tactics(layers: Sequence[PlacedLayer], uses: Mapping[Buffer, int], machine: Machine) -> dict[str, _Writer]:
    """By name, what writes each kernel for these layers."""
    passed = [_passed(writer, reader) for writer, reader in pairwise(layers)]
    unplaced = [each.layer for each in layers]
    if any(place is not reader.inputs[0] for place, reader in zip(passed, layers[1:], strict=True)):
        return {each.name: partial(shortcut_launch, each, machine) for each in shortcut_tilings(unplaced, machine)}
    if not any(isinstance(each.core, Pool) for each in unplaced):
        return {each.name: partial(chain_launch, each, machine) for each in chain_tilings(unplaced, machine)}
    if len(layers) > 2 or uses[layers[1].places[0].buffer] > 2:
        return {}
    return {
        each.name: partial(pooled_stem_launch, each, machine) for each in pool_tilings(layers[0], layers[1], machine)
    }


def _runs_from(first: int, layers: Sequence[PlacedLayer]) -> Iterator[list[int]]:
    """The positions of layers that each read the one before, where nothing else needs their results meanwhile."""
    if not any(type(layers[first].layer.core) in kinds for kinds in _WRITERS.values()):
        return
    run, written = [first], _written(layers[first])
    for position in range(first + 1, len(layers)):
        placed = layers[position]
        if isinstance(placed.layer.core, Segment) or len(run) == _LONGEST:
            return
        if touched := [place for place in placed.places if place.buffer in written]:
            if len(touched) > 1 or _passed(layers[run[-1]], placed) is None:
                return
            run, written = [*run, position], written | _written(placed)
            yield run


def _written(placed: PlacedLayer) -> set[Buffer]:
    return {place.buffer for place in placed.outputs if place}


def _passed(writer: PlacedLayer, reader: PlacedLayer) -> Strided | None:
    """The first input or the operand that is one of the writer's outputs, with its axes as they were written."""
    if isinstance(writer, RoutedLayer) or type(writer.layer.core) not in _WRITERS.get(type(reader.layer.core), ()):
        return None
    places = (each for each in (reader.inputs[0], *reader.operands) if each and same(each.shape, writer.layer.shape))
    return next((each for each in places if any(same(each, output) for output in writer.outputs)), None)


def _links(members: Sequence[Planned], positions: Sequence[int], uses: Mapping[Buffer, int]) -> list[Link]:
    links = []
    for (writer, reader), position in zip(pairwise(members), positions, strict=False):
        place = _passed(writer.placed, reader.placed)
        assert place
        passed = next(at for at, output in enumerate(writer.placed.outputs) if same(place, output))
        unstored = [passed] if uses[place.buffer] == 2 else []
        links.append(Link(writer.placed, passed, unstored, position - positions[-1], writer.staged))
    return [*links, Link(members[-1].placed, 0, (), 0)]
