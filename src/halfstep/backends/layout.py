"""Gives every tensor its place in memory, so that each layer finds its data as it needs it, with the fewest copies.

A stored tensor takes the order of axes, and the halo, that suit most of its readers. A piece of a concatenation is
written straight into its place there. What is still not met gets a copy, which is a layer like any other.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import NamedTuple

from halfstep.backends.split_axes import split_through_views
from halfstep.backends.strided import Buffer, Halo, Order, Strided, allocate, of_constant, of_known
from halfstep.ir.sizes.arithmetic import all_indices, always, indices, typical
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Append, Concat, Elementwise, Layer, Network, Segment
from halfstep.layers.tensor import Tensor


class Need(NamedTuple):
    """`axis`, counted from the end, must be contiguous. With `loose`, it may be broadcast instead."""

    axis: int | None = None
    loose: bool = False
    halo: Halo | None = None
    dense: bool = False

    def met_by(self, place: Strided | None) -> bool:
        if place is None or (self.dense and not place.is_dense):
            return False
        if self.halo and not (place.halo and place.halo.covers(self.halo)):
            return False
        if self.axis is None or -self.axis > len(place.shape) or is_one(place.shape[self.axis]):
            return True
        return is_one(place.strides[self.axis]) or (self.loose and same(place.strides[self.axis], 0))


class Needs(NamedTuple):
    """A layer writes its outputs and reads its epilogue's operands along `axis`. An input with no need is packed."""

    axis: int | None
    inputs: tuple[Need | None, ...]


@dataclass(frozen=True)
class PlacedLayer:
    """An input that is packed, and an opaque tensor, have no place."""

    layer: Layer
    inputs: tuple[Strided | None, ...]
    operands: tuple[Strided, ...]
    outputs: tuple[Strided | None, ...]
    cut_from: tuple[int, ...] | None = None
    """The whole layer's shape, if this is only some of its rows."""

    @property
    def places(self) -> list[Strided]:
        return [place for place in self.inputs + self.operands + self.outputs if place]


@dataclass(frozen=True)
class PlacedNetwork:
    inputs: tuple[Strided | None, ...]
    layers: list[PlacedLayer]
    outputs: dict[str, Strided | None]
    haloed: list[Strided]
    """The tensors with a border, which must be filled before anything else is written to their buffers."""
    caches: frozenset[Buffer] = frozenset()
    """The inputs that layers append to. Kernels must use them where the caller has them, and the host never does."""

    @property
    def ends(self) -> list[Strided]:
        return [place for place in (*self.inputs, *self.outputs.values()) if place]

    @property
    def in_segments(self) -> list[Strided]:
        return [place for each in self.layers if isinstance(each.layer.core, Segment) for place in each.places]


_DENSE = Need(dense=True)


def place_network(network: Network, needs_of: Callable[[Layer], Needs], splits_axes: bool = False) -> PlacedNetwork:
    """With `splits_axes`, views that no strides give take one copy between them, and not one for each reshape."""
    needs = {layer: _needs(layer, needs_of) for layer in network.layers}
    homes = _Chooser(network, needs, splits_axes).choose()
    caches = frozenset(homes[layer.inputs[0]].buffer for layer in network.layers if isinstance(layer.core, Append))
    placer = _Placer(homes, caches, splits_axes)
    for layer in network.layers:
        placer.add(layer, needs[layer])
    writers = {tensor: layer for layer in network.layers for tensor in layer.outputs}
    outputs = {name: placer.find(tensor, _DENSE, writers.get(tensor.root)) for name, tensor in network.outputs.items()}
    return PlacedNetwork(tuple(map(homes.get, network.inputs)), placer.layers, outputs, placer.haloed, caches)


def _needs(layer: Layer, needs_of: Callable[[Layer], Needs]) -> Needs:
    if isinstance(layer.core, Segment | Concat):
        return Needs(None, (_DENSE if isinstance(layer.core, Segment) else Need(),) * len(layer.inputs))
    return needs_of(layer)


def _c_order(tensor: Tensor) -> Order:
    return tuple(range(len(tensor.shape)))


@lru_cache(maxsize=256)
def _with_last(order: Order, axis: int | None) -> Order:
    if axis is None or -axis > len(order):
        return order
    last = axis % len(order)
    return (*(each for each in order if each != last), last)


def _through_views(tensor: Tensor, home: Strided) -> Strided | None:
    if tensor.source is None or tensor.view is None:
        return home
    source = _through_views(tensor.source, home)
    return source and source.viewed(tensor.view)


def _back_through_views(tensor: Tensor, place: Strided | None) -> Strided | None:
    """Where the root must lie for the tensor to lie at `place`."""
    while place and tensor.source and tensor.view:
        place, tensor = place.unviewed(tensor.view, tensor.source.shape), tensor.source
    return place


def _slots(layer: Layer, whole: Strided) -> Iterator[tuple[Tensor, Strided]]:
    """Each piece of a concatenation, and its part of the result."""
    assert isinstance(layer.core, Concat)
    ranges, axis = [*map(all_indices, layer.shape)], layer.core.axis
    pieces = layer.inputs[1:] if isinstance(layer.core, Append) else layer.inputs
    start = layer.shape[axis] - sum(piece.shape[axis] for piece in pieces) if isinstance(layer.core, Append) else 0
    for piece in pieces:
        ranges[axis], start = indices(start, piece.shape[axis]), start + piece.shape[axis]
        yield piece, whole.sliced(ranges, keeps_halo=True)


class _Chooser:
    """Chooses the home of each stored tensor."""

    def __init__(self, network: Network, needs: dict[Layer, Needs], splits_axes: bool) -> None:
        self._network, self._needs, self._splits_axes = network, needs, splits_axes
        self._readers: dict[Tensor, list[tuple[Tensor, Need]]] = defaultdict(list)
        self._slots: dict[Tensor, Strided] = {}
        self._homes = {t: allocate(t.shape, t.dtype, _c_order(t)) for t in network.inputs if not t.opaque}
        for layer in network.layers:
            along = Need(needs[layer].axis, loose=True)
            for tensor, need in zip(layer.reads, needs[layer].inputs + (along,) * len(layer.operands), strict=True):
                if need is not None and not tensor.is_known:
                    self._readers[tensor.root].append((tensor, need))
        for tensor in network.outputs.values():
            self._readers[tensor.root].append((tensor, _DENSE))
        for layer in network.layers:
            if type(layer.core) is Concat:
                self._readers[layer.outputs[0]] += self._halos_of_pieces(layer, layer.core.axis)

    def _halos_of_pieces(self, layer: Layer, axis: int) -> list[tuple[Tensor, Need]]:
        """A window that reads a piece, as after a U-Net's skip connection, finds its halo around the whole."""
        (whole,), ranges, found = layer.outputs, [*map(all_indices, layer.shape)], []
        for piece in (each for each in layer.inputs if each not in self._homes):
            ranges[axis] = all_indices(piece.shape[axis])
            needs = (need for view, need in self._readers[piece] if view is piece)
            found += [(whole, need) for need in needs if need.halo and need.halo.survives(whole.shape, ranges)]
        return found

    def choose(self) -> dict[Tensor, Strided]:
        for layer in self._network.layers:
            order = self._natural_order(layer)
            if isinstance(layer.core, Append):
                block = self._homes[layer.inputs[0]]
                cache = block.with_axes(layer.shape, block.strides[1:], layer.core.index * block.strides[0])
                self._homes[layer.outputs[0]] = cache
                continue
            for tensor in layer.outputs:
                if not tensor.opaque:
                    own = _c_order(tensor) if isinstance(layer.core, Segment) else order
                    self._homes[tensor] = allocate(tensor.shape, tensor.dtype, own)
        # Backwards, so that a concatenation has its place before its pieces look for theirs.
        for layer in reversed(self._network.layers):
            if not isinstance(layer.core, Segment | Append):
                for tensor in layer.outputs:
                    self._homes[tensor] = self._best_home(tensor, Need(self._needs[layer].axis))
            if isinstance(layer.core, Concat):
                for piece, slot in _slots(layer, self._homes[layer.outputs[0]]):
                    if root_slot := _back_through_views(piece, slot):
                        self._slots[piece.root] = root_slot
        return self._homes

    def _natural_order(self, layer: Layer) -> Order:
        """The order that the layer writes fastest: its own, or else that of the largest tensor that it reads."""
        order, axis = tuple(range(len(layer.shape))), self._needs[layer].axis
        if axis is not None:
            return _with_last(order, axis)
        alike = [t for t in layer.reads if t.root in self._homes and len(t.shape) == len(layer.shape)]
        if largest := max(alike, key=lambda tensor: typical(tensor.size), default=None):
            return _order_of(largest, self._homes[largest.root], self._splits_axes)
        return order

    def _best_home(self, tensor: Tensor, writer: Need) -> Strided:
        readers, natural, slot = self._readers[tensor], self._homes[tensor], self._slots.get(tensor)

        def copies(home: Strided) -> int:
            unmet = {(view, need) for view, need in readers if not need.met_by(_through_views(view, home))}
            return len(unmet) + (slot is not None and home is not slot)

        if slot is None and not copies(natural):
            return natural
        orders = [natural.order, _c_order(tensor)]
        for view, need in readers:
            orders.append(_with_last(_c_order(tensor), need.axis if view is tensor else None))
            if view.views and view.views[0].op == "transpose":  # This order makes the transpose dense.
                orders.append(view.views[0].detail)
            elif dense := _back_through_views(view, allocate(view.shape, view.dtype, _c_order(view))):
                orders.append(dense.order)
        halos: dict[float, list[Halo]] = defaultdict(list)
        for view, need in readers:
            if halo := need.halo and _halo_of_root(view, need.halo):
                halos[halo.fill].append(halo)
        borders = [None, *(reduce(Halo.joined, alike) for alike in halos.values())]
        homes = [allocate(tensor.shape, tensor.dtype, o, halo) for o in dict.fromkeys(orders) for halo in borders]
        return min(filter(writer.met_by, [*([slot] if slot else []), natural, *homes]), key=copies)


def _halo_of_root(view: Tensor, halo: Halo) -> Halo | None:
    """A border survives transposes and slices of its other axes, and no other view."""
    while (source := view.source) and (step := view.view):
        if step.op == "transpose":
            halo = halo.transposed([step.detail.index(axis) for axis in range(len(step.detail))])
        elif step.op != "slice" or not halo.survives(source.shape, step.detail):
            return None
        view = source
    return halo


def _order_of(tensor: Tensor, home: Strided, splits_axes: bool) -> Order:
    """The tensor's order of axes. If no strides give it, that of its root is the likeliest to suit."""
    if place := _through_views(tensor, home):
        return place.order
    while splits_axes and tensor.source and tensor.view and tensor.view.op == "slice":
        tensor = tensor.source
    if splits_axes and (split := split_through_views(tensor, home)):
        return split.order
    return home.order if len(home.shape) == len(tensor.shape) else _c_order(tensor)


def _has_own_halo(place: Strided) -> bool:
    if place.halo is None:
        return False
    sizes = (size + sum(pads) for size, pads in zip(place.shape, place.halo.pads, strict=True))
    return same(math.prod(sizes), place.buffer.size)


class _Placer:
    """Resolves each layer's tensors to memory, and adds the copies."""

    def __init__(self, homes: dict[Tensor, Strided], caches: frozenset[Buffer], splits_axes: bool) -> None:
        self.homes, self._caches, self._splits_axes = homes, caches, splits_axes
        self.layers: list[PlacedLayer] = []
        self._copies: dict[tuple[Tensor, Need], Strided] = {}
        self._constants: dict[tuple[Tensor, Order], Strided] = {}

    @property
    def haloed(self) -> list[Strided]:
        """A piece of a concatenation shares the halo of the whole."""
        return [place for place in (*self.homes.values(), *self._copies.values()) if _has_own_halo(place)]

    def add(self, layer: Layer, needs: Needs) -> None:
        outputs = tuple(map(self.homes.get, layer.outputs))
        if isinstance(layer.core, Concat):
            whole = self.homes[layer.outputs[0]] = self._rejoined(layer) or self.homes[layer.outputs[0]]
            self.layers.append(PlacedLayer(layer, (), (), (whole,)))
            for piece, slot in _slots(layer, whole):
                place = None if piece.is_known else self._resolve(piece, slot.order)
                if place is None or not same(place.bare, slot.bare):
                    self._copy(piece, slot.bare, layer)
            return
        pairs = zip(layer.inputs, needs.inputs, strict=True)
        inputs = tuple(None if need is None else self.find(tensor, need, layer) for tensor, need in pairs)
        order = next((place.order for place in outputs if place and same(place.shape, layer.shape)), ())
        operands = [self.find(tensor, Need(needs.axis, loose=True), layer, order) for tensor in layer.operands]
        self.layers.append(PlacedLayer(layer, inputs, tuple(filter(None, operands)), outputs))

    def _rejoined(self, layer: Layer) -> Strided | None:
        """Where a concatenation already lies, if its pieces are neighbouring slices of one tensor."""
        assert isinstance(layer.core, Concat)
        first, own = layer.inputs[0], self.homes[layer.outputs[0]]
        if isinstance(layer.core, Append):
            return None
        if first.is_known or own.halo or any(piece.root is not first.root for piece in layer.inputs):
            return None
        places = [place and place.bare for place in (self._resolve(piece, own.order) for piece in layer.inputs)]
        if not (places[0] and places[1]) or places[0].buffer is own.buffer:
            return None
        axis, strides = layer.core.axis, list(places[0].strides)
        strides[axis] = places[1].offset - places[0].offset if is_one(first.shape[axis]) else strides[axis]
        whole = places[0].with_axes(layer.shape, strides)
        slots = [slot for _, slot in _slots(layer, whole)]
        return whole if always(strides[axis] > 0) and same(tuple(slots), tuple(places)) else None

    def find(self, tensor: Tensor, need: Need, reader: Layer | None, like: Order = ()) -> Strided | None:
        """The tensor in a place that meets the need. A constant is laid out in the order `like`, if there is one."""
        if tensor.opaque or tensor.dtype.hasobject or same(tensor.size, 0):
            return None
        if tensor.value is not None and len(tensor.shape) < 2 and not need.dense:
            return of_constant(tensor.value, _c_order(tensor))
        missing = len(like) - len(tensor.shape)
        order = tuple(axis - missing for axis in like if axis >= missing) if like else _c_order(tensor)
        place = self._resolve(tensor, _with_last(order, need.axis))
        is_outside = (tensor.is_known and tensor.value is None) or (place and place.buffer in self._caches)
        if need.met_by(place) and not (need.dense and is_outside):  # The host reads only the arena and constants.
            return place
        if (tensor, need) not in self._copies:
            if need == Need() and tensor.value is None:
                order = _order_of(tensor, self._home(tensor.root), self._splits_axes)
            order = _c_order(tensor) if need.dense else _with_last(order, need.axis)
            self._copies[tensor, need] = allocate(tensor.shape, tensor.dtype, order, need.halo)
            self._copy(tensor, self._copies[tensor, need], reader)
        return self._copies[tensor, need]

    def _home(self, root: Tensor) -> Strided:
        if root not in self.homes:
            self.homes[root] = of_known(root)
        return self.homes[root]

    def _resolve(self, tensor: Tensor, order: Order) -> Strided | None:
        if tensor.value is None:
            return _through_views(tensor, self._home(tensor.root))
        if (tensor, order) not in self._constants:
            self._constants[tensor, order] = of_constant(tensor.value, order)
        return self._constants[tensor, order]

    def _copy(self, tensor: Tensor, target: Strided, reader: Layer | None) -> None:
        source = self._resolve(tensor, target.order)
        if source is None and self._splits_axes and (split := split_through_views(tensor, self._home(tensor.root))):
            source = split.place
            tensor, target = tensor.reshape(source.shape), target.split_to(source.shape)
        if source is None:
            assert tensor.source and tensor.view
            if earlier := target.unviewed(tensor.view, tensor.source.shape):
                return self._copy(tensor.source, earlier, reader)
            dense = self.find(tensor.source, _DENSE, reader)
            source = dense and dense.viewed(tensor.view)
            assert source
        name, nodes = (f"{reader.name} (copy)", reader.nodes) if reader else (f"{tensor.name} (copy)", ())
        formula = Formula((Step("load", (), tensor.dtype),), (0,))
        result = replace(tensor, value=None, source=None, view=None, table=None)
        layer = Layer(name, nodes, Copy(), (), tensor.shape, formula, (tensor,), (result,))
        self.layers.append(PlacedLayer(layer, (), (source,), (target,)))


@dataclass(frozen=True)
class Copy(Elementwise):
    """An elementwise layer that only changes where a tensor lies."""

    kind = "copy"
