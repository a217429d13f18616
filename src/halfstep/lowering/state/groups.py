"""Sorts an engine's state into groups of like tensors, so that a call handles a few blocks and not every tensor."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from halfstep.ir.graph import OPSET, Graph, Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ir.state import BRANCH_SWITCH, cache_masks, check_pairs, state_pairs
from halfstep.layers.tensor import NATIVE_DTYPES
from halfstep.lowering.flow.branches import SizedBranches
from halfstep.lowering.flow.cutting import cut
from halfstep.lowering.state.appending import Appending, appending, concat_axis, is_unchanged, prepends, rounding_of
from halfstep.lowering.state.axes import Tokens, state_axes
from halfstep.ops.shapes import declared_shapes, needs_equal
from halfstep.ops.types import PartialShape


class Change(Enum):
    """What a call does to a tensor."""

    NOTHING = auto()
    APPENDS = auto()
    REPLACES = auto()


@dataclass(frozen=True)
class Group:
    """Inputs of one shape. A context holds them stacked in one block, and axes are counted without the stack's."""

    specs: tuple[TensorSpec, ...]
    change: Change
    dtype: np.dtype
    """In which they are held."""
    shape: tuple[int | str, ...]
    batch_axis: int | None
    length_axis: int | None
    is_batch_guessed: bool
    """Such a guess may give a first shape, which the nodes then check, but no rows are moved by it."""

    @cached_property
    def max_shape(self) -> Shape | None:
        limits = [spec.max_shape for spec in self.specs if spec.max_shape]
        return tuple(map(min, zip(*limits, strict=True))) or None

    @property
    def grows(self) -> bool:
        return self.length_axis is not None and self.change is not Change.NOTHING


class StatePlan:
    """All that the graph tells of its state. `held` are inputs with no partner, which the context keeps as given."""

    def __init__(self, graph: Graph, held: Collection[str], appends_in_place: bool) -> None:
        self.pairs = state_pairs(graph)
        check_pairs(graph, self.pairs)
        self.switch = next((spec for spec in graph.inputs if spec.name == BRANCH_SWITCH), None)
        self.graph = graph = _with_cache(graph, self.switch) if self.switch else graph
        """As it is in a call that has a cache."""
        state = [spec for spec in graph.inputs if spec.name in self.pairs or spec.name in held]
        self.inputs = tuple(spec for spec in graph.inputs if spec not in state)
        self.outputs = tuple(spec for spec in graph.outputs if spec.name not in self.pairs.values())
        is_native = all(spec.dtype in NATIVE_DTYPES for spec in state) and graph.opsets.get("", OPSET) >= OPSET
        has_tensors = all(spec.onnx_type is None and not spec.value_range for spec in self.inputs)
        self.is_in_place = appends_in_place and is_native and has_tensors and cut(graph) is None
        """If not, the state passes through the engine's own inputs and outputs."""
        paired = (spec for spec in state if spec.name in self.pairs)
        found = {spec.name: appending(graph, spec, self.pairs[spec.name]) for spec in paired}
        self.appendings: Mapping[str, Appending] = {name: each for name, each in found.items() if each}
        self._declared = {spec.name: spec.shape for spec in graph.outputs}
        self._uses = Counter(size for spec in graph.inputs for size in spec.shape or ())
        self._fed_sizes = {size for spec in self.inputs for size in spec.shape or () if isinstance(size, str)}
        self._changes = {spec.name: self._change_of(spec) for spec in state}
        self.tokens = Tokens.among(self.inputs, {size for spec in state for size in self._steady_sizes(spec)})
        self.groups = self._grouped(state)

    @cached_property
    def masks(self) -> list[tuple[TensorSpec, int, int]]:
        """The inputs that must be as long as a cache and its new rows: each with its axis, and the cache's group."""
        caches = {group.specs[0].name: at for at, group in enumerate(self.groups) if group.change is Change.APPENDS}
        found: dict[tuple[TensorSpec, int], int] = {}
        for spec, axis, cache, _ in cache_masks(self.graph):
            if cache.name in caches and spec in self.inputs:
                found.setdefault((spec, axis), caches[cache.name])
        return [(*mask, number) for mask, number in found.items()]

    @cached_property
    def prepended(self) -> list[str]:
        """The state whose first positions are not its oldest."""
        growing = (spec for group in self.groups if group.grows for spec in group.specs)
        return [spec.name for spec in growing if prepends(self.graph, spec, self.pairs[spec.name])]

    def token_count(self, shapes: Mapping[str, Shape]) -> int:
        """Of a call whose inputs have these shapes."""
        return shapes[self.tokens.name][self.tokens.axis] if self.tokens and self.tokens.axis is not None else 1

    def _new_length_name(self, group: Group) -> int | str | None:
        shape = self._declared[self.pairs[group.specs[0].name]]
        return shape[group.length_axis] if shape and group.length_axis is not None else None

    def _change_of(self, spec: TensorSpec) -> tuple[Change, int | None]:
        """With the axis along which a call adds rows, if it is seen to."""
        if appended := self.appendings.get(spec.name):
            return Change.APPENDS, appended.axis
        if spec.name not in self.pairs or is_unchanged(self.graph, spec, self.pairs[spec.name]):
            return Change.NOTHING, None
        return Change.REPLACES, concat_axis(self.graph, spec)

    def _steady_sizes(self, spec: TensorSpec) -> list[int | str]:
        """Those that it keeps while a call changes it."""
        change, joined = self._changes[spec.name]
        return [size for axis, size in enumerate(spec.shape or ()) if axis != joined and change is not Change.NOTHING]

    def _grouped(self, state: Sequence[TensorSpec]) -> tuple[Group, ...]:
        alike: dict[Hashable, list[Group]] = defaultdict(list)
        for alone in map(self._group_of, state):
            alike[self._likeness(alone) if self.is_in_place else alone].append(alone)
        return tuple(replace(same[0], specs=tuple(each.specs[0] for each in same)) for same in alike.values())

    def _likeness(self, alone: Group) -> Hashable:
        """Caches that grow together mostly have names for their sizes. Those of one name alone say nothing."""
        is_cache = alone.change is Change.APPENDS
        shape = [None if is_cache and isinstance(size, str) and self._uses[size] == 1 else size for size in alone.shape]
        window = self._new_length_name(alone) if alone.grows and not is_cache else None
        return replace(alone, specs=(), shape=()), *shape, window

    def _group_of(self, spec: TensorSpec) -> Group:
        graph, present = self.graph, self.pairs.get(spec.name)
        appended, (change, joined) = self.appendings.get(spec.name), self._changes[spec.name]
        is_rounded = self.is_in_place and change is not Change.REPLACES
        dtype = (rounding_of(graph, spec, present) if is_rounded else None) or spec.dtype
        shape = spec.shape or ()
        if appended and sum(isinstance(size, str) for size in shape) > 2:  # A head's depth may have a name too.
            known = self._known_shapes.get(appended.rows) or shape
            pairs = enumerate(zip(shape, known, strict=False))
            shape = tuple(new if isinstance(new, int) and axis != joined else old for axis, (old, new) in pairs)
        next_shape, follows_batch = self._declared.get(present or "") or (), partial(self._follows_batch, spec)
        axes = state_axes(shape, next_shape, joined, self.tokens, self._fed_sizes, follows_batch)
        return Group((spec,), change, dtype, shape, *axes)

    def _follows_batch(self, spec: TensorSpec, axis: int) -> bool:
        assert self.tokens
        fed = next(each for each in self.inputs if each.name == self.tokens.name)
        return needs_equal(self.graph, (fed, self.tokens.batch_axis), (spec, axis))

    @cached_property
    def _known_shapes(self) -> dict[str, PartialShape | None]:
        return declared_shapes(self.graph)


def _with_cache(graph: Graph, switch: TensorSpec) -> Graph:
    inputs = tuple(spec for spec in graph.inputs if spec is not switch)
    constants = {**graph.constants, switch.name: switch_value(switch, True)}
    return SizedBranches(replace(graph, inputs=inputs, constants=constants)).graph_at({})


def switch_value(switch: TensorSpec, has_cache: bool) -> np.ndarray:
    return np.full((1,) * len(switch.shape or ()), has_cache, switch.dtype)
