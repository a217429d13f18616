"""Turns placed layers into launches: each on its own, or several together or as a chain."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.cpu.kernels import chain as chain_kernel
from halfstep.backends.cpu.kernels import generator_of
from halfstep.backends.cpu.kernels.blocked.launches import can_follow, product_launches
from halfstep.backends.cpu.kernels.fill import fill_halo
from halfstep.backends.cpu.kernels.together import together
from halfstep.backends.cpu.launch import Argument, Launch, Machine
from halfstep.backends.cpu.overflow import BY_FLAG, BY_VALUES, WORD, has_overflow_flag
from halfstep.backends.cpu.schedule.bands import (
    Candidate,
    Chain,
    Link,
    backwards,
    choose_chains,
    is_worth_planning,
    touched,
)
from halfstep.backends.layer_slices import has_samples, sample_of, sample_strides, within
from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.memory import plan_arena
from halfstep.backends.strided import SLACK, Buffer, Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.kinds import Attention, Concat, Segment
from halfstep.layers.tensor import I64
from halfstep.lowering.overflow import is_watched


class LaunchGroup(NamedTuple):
    """The launches of one layer or of a chain, and the buffers of the arena that they use."""

    layers: range
    launches: list[Launch]
    buffers: list[Buffer]
    ticks: np.ndarray | None = None
    """A chain's count of each layer's cycles."""


class Scheduler:
    def __init__(self, network: PlacedNetwork, tactics: Sequence[str], machine: Machine, overflow: Strided) -> None:
        """`overflow` is the word in which kernels report an FP16 overflow."""
        self._layers = layers = network.layers
        self._tactics, self._machine, self._overflow = tactics, machine, overflow
        self._unfilled = {place.buffer: place for place in network.haloed}
        self._links: list[Link | None] = []
        uses = [
            (place.buffer, index)
            for index, each in enumerate(layers)
            if not isinstance(each.layer.core, Concat)
            for place in each.places
        ]
        firsts = dict(reversed(uses)) | {place.buffer: -1 for place in network.inputs if place}
        lasts = dict(uses) | {place.buffer: len(layers) for place in network.outputs.values() if place}
        self._lives = {buffer: range(firsts[buffer], lasts[buffer] + 1) for buffer, _ in uses}

    def groups(self, in_bands: bool) -> list[LaunchGroup]:
        families = {family.start: family for family in self._families()}
        alone = [launches for family in families.values() for launches in self._family_launches(family)]
        chains = {chain.layers.start: chain for chain in self._chains(alone)} if in_bands else {}
        groups: list[LaunchGroup] = []
        while (index := groups[-1].layers.stop if groups else 0) < len(alone):
            if index in chains:
                groups.append(self._chained(chains[index]))
            elif len(family := families[index]) > 1:
                groups.append(self._together(family, alone[family.start : family.stop]))
            elif isinstance((layer := self._layers[index]).layer.core, Concat):
                groups.append(LaunchGroup(range(index, index + 1), [], []))
            else:
                buffers = [place.buffer for place in layer.places]
                buffers += [buffer for launch in alone[index] for buffer in launch.buffers]
                groups.append(LaunchGroup(range(index, index + 1), self._fills(layer) + alone[index], buffers))
        return groups

    def _families(self) -> Iterator[range]:
        """The layers in runs, of which each is one layer, or products that can share a launch."""
        start = 0
        for index, placed in enumerate(self._layers):
            if index and not can_follow(self._layers[start:index], placed):
                yield range(start, start := index)
        if self._layers:
            yield range(start, len(self._layers))

    def _family_launches(self, family: range) -> list[list[Launch]]:
        layers, tactics = self._layers[family.start : family.stop], self._tactics[family.start : family.stop]
        if len(family) == 1:
            return [self._launches(family.start, layers[0], self._machine)]
        return list(map(self._watched, family, layers, product_launches(layers, tactics, self._machine)))

    def _together(self, family: range, launches: Sequence[list[Launch]]) -> LaunchGroup:
        layers, ticks = self._layers[family.start : family.stop], np.zeros(1 + len(family), I64)
        fills = [fill for each in layers for fill in self._fills(each)]
        cases = [together(members, ticks) for members in zip(*launches, strict=True)]
        return LaunchGroup(family, fills + cases, [place.buffer for each in layers for place in each.places], ticks)

    def _launches(self, index: int, placed: PlacedLayer, machine: Machine) -> list[Launch]:
        if isinstance(placed.layer.core, Concat | Segment):
            return []
        return self._watched(index, placed, generator_of(placed.layer).launches(placed, self._tactics[index], machine))

    def _watched(self, index: int, placed: PlacedLayer, launches: list[Launch]) -> list[Launch]:
        if is_watched(placed.layer):
            # An attention kernel would set the overflow flag whenever it scaled a mask's huge constant.
            by_flag = has_overflow_flag(self._machine.isa) and not isinstance(placed.layer.core, Attention)
            rank = 2 * (len(self._layers) - index)
            watch: dict[str, Argument] = {WORD: self._overflow, BY_FLAG if by_flag else BY_VALUES: rank}
            launches = [replace(launch, arguments=launch.arguments | watch) for launch in launches]
        return launches

    def _fills(self, layer: PlacedLayer) -> list[Launch]:
        """A halo is filled just before the first write to its buffer."""
        haloed = (self._unfilled.pop(place.buffer, None) for place in layer.outputs if place)
        return [fill_halo(place, self._machine) for place in haloed if place]

    def _chains(self, alone: list[list[Launch]]) -> list[Chain]:
        """Bands need fixed rows. A batch that is a term is planned for as one sample, which suits any number."""
        self._links = [
            Link(sample_of(each), generator_of(each.layer).granule(each.layer, tactic, self._machine.isa))
            if has_samples(each)
            else None
            for each, tactic in zip(self._layers, self._tactics, strict=True)
        ]
        candidates = []
        for index, (placed, link) in enumerate(zip(self._layers, self._links, strict=True)):
            planned, launches = placed, alone[index]
            if not is_fixed(*placed.layer.shape, *(place.buffer.size for place in placed.places)):
                planned = link.sample if link else PlacedLayer(placed.layer, (), (), ())
                launches = self._launches(index, planned, self._machine) if link else []
            candidates.append(Candidate(placed, planned, link, sum(each.cycles for each in launches)))
        if not is_worth_planning([each.planned for each in candidates], self._machine.threads):
            return []
        return choose_chains(candidates, self._lives, self._machine)

    def _chained(self, chain: Chain) -> LaunchGroup:
        layers = [self._layers[index] for index in chain.layers if self._links[index]]
        buffers = dict.fromkeys(place.buffer for each in layers for place in each.places)
        own = {
            buffer: self._unfilled.pop(buffer, None)
            for buffer in buffers
            if buffer.data is None and all(self._lives[buffer][end] in chain.layers for end in (0, -1))
        }
        fills = [fill for each in layers for fill in self._fills(each)]
        bands = [self._band(chain, band, own) for band in range(chain.bands)]
        strides = {buffer: stride for each in layers for buffer, stride in sample_strides(each)}
        ticks = np.zeros(1 + len(chain.layers), I64)
        launch = chain_kernel.launch(bands, layers[0].layer.shape[0], strides, ticks)
        return LaunchGroup(chain.layers, [*fills, launch], [buffer for buffer in buffers if buffer not in own], ticks)

    def _band(self, chain: Chain, band: int, own: Mapping[Buffer, Strided | None]) -> chain_kernel.Band:
        """`own` has the buffers that only the chain uses, each with its tensor if that has a halo."""
        found = backwards(self._links, chain.layers.stop, band, chain.bands, self._lives)
        slices = {index: placed for _, (index, placed) in zip(chain.layers, found, strict=False) if placed}
        slices = dict(sorted(slices.items()))
        # A stretch starts on the cache line that it would in the whole buffer, so its pixels are as well aligned.
        stretches = {
            buffer: range(span.start - span.start % (CACHE_LINE // buffer.dtype.itemsize), span.stop)
            for buffer, span in touched(list(slices.values())).items()
            if buffer in own
        }
        stand_ins = {buffer: Buffer(buffer.dtype, len(span)) for buffer, span in stretches.items()}
        uses = [
            [stand_ins[place.buffer] for place in placed.places if place.buffer in own] for placed in slices.values()
        ]
        offsets, size = plan_arena(uses, CACHE_LINE, SLACK)

        one_thread, unfilled = replace(self._machine, threads=1), dict(own)
        launches = []
        for index, placed in slices.items():
            haloed = (unfilled.pop(place.buffer, None) for place in placed.places)
            firsts = (at if is_fixed(*at.shape) else within(at, 0, range(1)) for at in haloed if at)
            fills = [fill_halo(place, one_thread, stretches[place.buffer]) for place in firsts]
            launches += [
                (index - chain.layers.start, each) for each in fills + self._launches(index, placed, one_thread)
            ]
        starts = {b: offsets[stand_ins[b]] - span.start * b.dtype.itemsize for b, span in stretches.items()}
        return chain_kernel.Band(launches, starts, size)
