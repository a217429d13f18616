"""Merges launches in a call for one token, where a launch takes longer than most layers' work.

Matmuls that read one row share a kernel, with the norm that makes the row. So do neighbouring small elementwise
layers and copies, such as a rotary embedding's. Each value is rounded as if it were stored.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from halfstep.backends.base import MERGED
from halfstep.backends.cuda.chains import Planned, replaced, uses_of
from halfstep.backends.cuda.formulas import outputs_of
from halfstep.backends.cuda.kernels.generator import Member
from halfstep.backends.cuda.kernels.matvec import is_held, matvec_for, matvec_launch, rows_of, weights_of
from halfstep.backends.cuda.kernels.rows import LONGEST_IN_REGISTERS
from halfstep.backends.cuda.kernels.small_layers import least_shape, small_layers_launch
from halfstep.backends.cuda.launch import Kernel, Launch, Machine
from halfstep.backends.cuda.routing import RoutedLayer
from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.ir.sizes.terms import hint_of, same
from halfstep.layers.kinds import BlockedMatMul, Concat, Elementwise, MatMul, Normalization
from halfstep.layers.tensor import Tensor

_MOST_ELEMENTS, _MOST_SMALL_LAYERS = 8192, 16
_MOST_MATMULS = 4
_MOST_WAVES_WITH_A_NORM = 16  # Each program repeats the norm.
_BYTES_AHEAD = 16 << 20
_MOST_BYTES_TO_LOOK_AHEAD = 24 << 20  # A kernel with more weights keeps memory busy, and could evict what it fetched.


class _Group(NamedTuple):
    """Positions of layers."""

    maker: int | None
    strands: list[list[int]]

    @property
    def matmuls(self) -> list[int]:
        return sorted(at for strand in self.strands for at in strand)


def with_siblings_together(network: PlacedNetwork) -> PlacedNetwork:
    """A product with weights in blocks moves up to one that has the same input, if it needs nothing else."""
    families: dict[Tensor | int, list[PlacedLayer]] = {}
    for position, placed in enumerate(network.layers):
        x = placed.layer.inputs[0] if isinstance(placed.layer.core, BlockedMatMul) else None
        is_free = all(place.buffer.data is not None for place in placed.operands)
        families.setdefault(x if x and is_free else position, []).append(placed)
    return replace(network, layers=[placed for family in families.values() for placed in family])


def with_merged_launches(
    network: PlacedNetwork, planned: Sequence[Planned], machine: Machine, barred: Set[Kernel]
) -> list[Planned]:
    """A merged kernel runs at the turn of its last layer. At other sizes, its layers run apart."""
    merger = _Merger(planned, uses_of(network), machine, barred)
    merger.merge_matvecs()
    merger.merge_small_layers()
    return merger.planned


class _Merger:
    def __init__(
        self, planned: Sequence[Planned], uses: Mapping[Buffer, int], machine: Machine, barred: Set[Kernel]
    ) -> None:
        self.planned, self._uses, self._machine, self._barred = list(planned), uses, machine, barred
        self._placed = [each.placed for each in planned]
        self._turns = [at for at, each in enumerate(self._placed) if not isinstance(each.layer.core, Concat)]

    def merge_matvecs(self) -> None:
        groups: list[_Group] = []
        for before, at in zip([None, *self._turns], self._turns, strict=False):
            if not self._is_matvec(at):
                continue
            if not (groups and groups[-1].matmuls[-1] == before and self._joins(groups[-1], at)):
                groups.append(_Group(before, [[at]]))
        for group, following in zip(groups, [*groups[1:], None], strict=False):
            is_short = sum(place.buffer.nbytes for place in self._weights(group)) <= _MOST_BYTES_TO_LOOK_AHEAD
            self._merge_group(group, self._ahead(following) if following and is_short else [])

    def merge_small_layers(self) -> None:
        """Only those whose sizes follow from the rows of most matmuls. A cache's length would seldom be 1 too."""
        layers = (each.layer for each in self._placed)
        counts = Counter(rows_of(each) for each in layers if isinstance(each.core, BlockedMatMul | MatMul))
        tokens = next((rows for rows, _ in counts.most_common() if not is_fixed(rows)), 1)
        for is_small, group in groupby(self._turns, lambda at: self._is_small(at, tokens)):
            turns = list(group) if is_small else []
            for start in range(0, len(turns), _MOST_SMALL_LAYERS):
                self._merge_run(turns[start : start + _MOST_SMALL_LAYERS], tokens)

    def _is_matvec(self, at: int) -> bool:
        """Whether its first launch is the one for a single row."""
        layer, first = self._placed[at].layer, self.planned[at].tactic.partition(" or ")[0]
        return first.startswith("matvec") and first == matvec_for([layer], self._machine).name

    def _joins(self, group: _Group, at: int) -> bool:
        """Add the layer to the group, if it has the same input and reads the others' results only as they lie."""
        placed, first = self._placed[at], self._placed[group.matmuls[0]]
        if not same(placed.inputs[0], first.inputs[0]) or len(group.matmuls) == _MOST_MATMULS:
            return False
        if type(placed.layer.core) is not type(first.layer.core):
            return False
        written = [(place, strand) for strand in group.strands for each in strand for place in self._outputs(each)]
        read = [place for place in placed.operands if any(place.buffer is each.buffer for each, _ in written)]
        if not read:
            group.strands.append([at])
            return True
        for strand in group.strands:
            is_within = all(any(same(place, each) for each, own in written if own is strand) for place in read)
            if is_within and same(placed.layer.shape, self._placed[strand[0]].layer.shape):
                strand.append(at)
                return True
        return False

    def _outputs(self, at: int) -> list[Strided]:
        return outputs_of(self._placed[at])

    def _merge_group(self, group: _Group, ahead: Sequence[tuple[Strided, int]]) -> None:
        last, layers = group.matmuls[-1], [[self._placed[at].layer for at in strand] for strand in group.strands]
        tactics = [matvec_for(each, self._machine) for each in layers]
        programs = sum(divide_up(each[0].shape[-1], own.columns) for each, own in zip(layers, tactics, strict=True))
        is_short = programs <= _MOST_WAVES_WITH_A_NORM * self._machine.hardware.sm_count
        takes_maker = is_short and all(map(is_held, layers, tactics)) and self._only_makes_input(group)
        makers = [group.maker] if takes_maker and group.maker is not None else []
        if not (makers or ahead or len(group.matmuls) > 1):
            return
        strands = [(self._members(each, last), own) for each, own in zip(group.strands, tactics, strict=True)]
        launch = matvec_launch(strands, self._machine, next(iter(self._members(makers, last)), None), ahead)
        if launch.kernel not in self._barred:
            for at in group.matmuls:  # The merged launch takes the place of the one for a single row.
                own = self.planned[at]
                self.planned[at] = own._replace(tactic=own.tactic.partition(" or ")[2], launches=own.launches[1:])
            self._replace([*makers, *group.matmuls], rows_of(layers[0][0]) == 1, tactics[-1].name, launch)

    def _only_makes_input(self, group: _Group) -> bool:
        if group.maker is None or not self._is_alone(group.maker, Normalization | Elementwise):
            return False
        layer, (made, *others) = self._placed[group.maker].layer, self._outputs(group.maker)
        if others or not same(made, self._placed[group.matmuls[0]].inputs[0]) or not same(made.shape, layer.shape):
            return False
        return self._uses[made.buffer] == 1 + len(group.matmuls) and layer.shape[-1] <= LONGEST_IN_REGISTERS

    def _weights(self, group: _Group) -> list[Strided]:
        return [place for at in group.matmuls for place in weights_of(self._placed[at], self._machine)]

    def _ahead(self, group: _Group) -> list[tuple[Strided, int]]:
        """The start of each of the group's weights, which its first programs read."""
        places = self._weights(group)
        share = min(_BYTES_AHEAD / sum(place.buffer.nbytes for place in places), 1)
        return [(place, math.ceil(place.buffer.nbytes * share)) for place in places]

    def _is_alone(self, at: int, kinds: Any) -> bool:
        """Whether the layer is of such a kind, with plain addresses and no part in another's kernel."""
        placed, tactic, *_ = self.planned[at]
        is_plain = isinstance(placed.layer.core, kinds) and not isinstance(placed, RoutedLayer)
        return is_plain and tactic.startswith(("elementwise", "rows"))

    def _is_small(self, at: int, tokens: int) -> bool:
        layer = self._placed[at].layer
        if not self._is_alone(at, Elementwise) or not 0 < (least := math.prod(least_shape(layer))) <= _MOST_ELEMENTS:
            return False
        multiple = math.prod(layer.shape) // least
        return hint_of(multiple) > 0 and same(tokens % multiple, 0)

    def _merge_run(self, run: Sequence[int], tokens: int) -> None:
        when = 1 if all(is_fixed(*self._placed[at].layer.shape) for at in run) else tokens == 1
        if len(run) > 1 and not same(when, 0):
            self._replace(run, when, "small_layers", small_layers_launch(self._members(run, run[-1]), self._machine))

    def _members(self, positions: Sequence[int], last: int) -> list[Member]:
        return [Member(self._placed[at], at - last) for at in positions]

    def _replace(self, positions: Sequence[int], when: Any, name: str, launch: Launch) -> None:
        for at in positions[:-1]:
            self.planned[at] = replaced(self.planned[at], when, MERGED)
        self.planned[positions[-1]] = replaced(self.planned[positions[-1]], when, name, launch)
