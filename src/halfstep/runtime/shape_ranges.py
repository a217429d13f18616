"""The least and greatest input shapes that an engine accepts."""

from collections.abc import Mapping
from dataclasses import replace

from halfstep.errors import UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape
from halfstep.ops.shapes import check_shapes


def with_ranges(graph: Graph, least: Mapping[str, Shape], most: Mapping[str, Shape]) -> Graph:
    if not least and not most:
        return graph
    unlimited = replace(graph, inputs=tuple(replace(spec, min_shape=None, max_shape=None) for spec in graph.inputs))
    for limits in (least, most):
        check_shapes(unlimited, limits)
    inputs = []
    for spec in graph.inputs:
        low = tuple(least[spec.name]) if spec.name in least else spec.min_shape
        high = tuple(most[spec.name]) if spec.name in most else spec.max_shape
        if low and high and any(a > b for a, b in zip(low, high, strict=False)):
            raise UsageError(
                f"Input {spec.name!r} has a minimum shape of {format_shape(low)} and a maximum of "
                f"{format_shape(high)}. Make --min-shapes no larger than --max-shapes."
            )
        inputs.append(replace(spec, min_shape=low, max_shape=high))
    return replace(graph, inputs=tuple(inputs))
