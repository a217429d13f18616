"""Two ways to touch less memory, found once tensors have their places."""

from collections.abc import Collection
from dataclasses import replace

from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.strided import Buffer
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import Formula
from halfstep.layers.kinds import BlockedMatMul, Convolution, Elementwise, MatMul

_MOST_MERGED_OUTPUTS = 8


def merge_neighbours(network: PlacedNetwork) -> PlacedNetwork:
    """Elementwise layers that fill parts of one buffer become one, which passes over that buffer once."""
    merged: list[PlacedLayer] = []
    for layer in network.layers:
        if merged and _can_merge(merged[-1], layer):
            layer = _merged(merged.pop(), layer)
        merged.append(layer)
    return replace(network, layers=merged)


def _can_merge(first: PlacedLayer, second: PlacedLayer) -> bool:
    if not all(isinstance(each.layer.core, Elementwise) for each in (first, second)):
        return False
    written = {(place.buffer, place.strides) for place in first.outputs + second.outputs if place}
    is_alike = same(first.layer.shape, second.layer.shape) and len(written) == 1
    is_apart = all(place.buffer is not buffer for place in second.operands for buffer, _ in written)
    return is_alike and is_apart and len(first.outputs) < _MOST_MERGED_OUTPUTS


def _merged(first: PlacedLayer, second: PlacedLayer) -> PlacedLayer:
    a, b = first.layer, second.layer
    shift = len(a.epilogue.steps)
    steps = tuple(
        step._replace(number=step.number + len(a.operands))
        if step.op == "load"
        else step._replace(args=tuple(arg + shift for arg in step.args))
        for step in b.epilogue.steps
    )
    epilogue = Formula(a.epilogue.steps + steps, a.epilogue.results + tuple(r + shift for r in b.epilogue.results))
    nodes = tuple(dict.fromkeys(a.nodes + b.nodes))
    layer = replace(a, nodes=nodes, epilogue=epilogue, operands=a.operands + b.operands, outputs=a.outputs + b.outputs)
    return PlacedLayer(layer, (), first.operands + second.operands, first.outputs + second.outputs)


def overwritable(network: PlacedNetwork, able: Collection[int]) -> dict[Buffer, Buffer]:
    """The buffers that can take the place of another: a GEMM's result, that of the residual that it adds.

    The layers at the indices `able` compute each element once, and read its operands before they store it.
    A buffer with a halo, such as a concatenation's, takes no place: filling the halo would spoil the residual.
    """
    layers, ends = network.layers, {place.buffer for place in network.ends}
    barred = ends | {place.buffer for place in network.haloed}
    first_use = {place.buffer: each for each in reversed(layers) for place in each.places}
    last_use = {place.buffer: each for each in layers for place in each.places}
    hosts: dict[Buffer, Buffer] = {}
    for each in (layers[index] for index in sorted(able)):
        result = each.outputs[0] if isinstance(each.layer.core, BlockedMatMul | Convolution | MatMul) else None
        if not result or result.buffer in barred or first_use[result.buffer] is not each:
            continue
        for operand in each.operands:
            buffer = operand.buffer
            is_twin = (
                same((operand[1:], buffer.size), (result[1:], result.buffer.size)) and buffer.dtype == result.dtype
            )
            is_spent = buffer.data is None and buffer not in ends and last_use[buffer] is each
            if is_twin and is_spent and sum(place.buffer is buffer for place in each.places) == 1:
                hosts[result.buffer] = hosts.get(buffer, buffer)
                break
    return hosts
