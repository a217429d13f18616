"""Inputs that have a default value: from IR version 4, an initializer that the model also lists as an input.

Such an input is a constant of the graph until a feed overrides it, so a call that leaves it out pays nothing for it.
"""

from collections.abc import Callable, Collection, Container
from dataclasses import replace

from halfstep.errors import DataError
from halfstep.ir.graph import Graph, TensorSpec
from halfstep.ir.quantization import CONVERSION_OPS
from halfstep.ir.writer import GraphWriter

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "QLinearConv", "QLinearMatMul")
_BEFORE_A_WEIGHT = (*CONVERSION_OPS, "Identity", "Reshape", "Transpose")
_SIZED_BY_FLOATS = ("Cast", "OneHot", "Range", "Resize", "Upsample")


def overridable(graph: Graph) -> tuple[TensorSpec, ...]:
    """The inputs with defaults, but for weights that a plan has since replaced with narrow ones."""
    return tuple(spec for spec in graph.defaults if spec.name in graph.constants)


def with_defaults_fed(graph: Graph, names: Container[str]) -> Graph:
    """The graph in which those of the named inputs that had defaults are ordinary inputs."""
    fed = {spec.name: spec for spec in overridable(graph) if spec.name in names}
    known = {*fed, *(spec.name for spec in graph.inputs)}
    if folded := next(
        (name for name in graph.header.inputs_with_defaults if name in names and name not in known), None
    ):
        raise DataError(
            f"Input {folded!r} has a default value, which the engine has folded into its layers, as the model lists "
            "its weights as inputs. Leave it out, or list only the inputs that vary and build again."
        )
    if not fed:
        return graph
    return replace(
        graph,
        inputs=(*graph.inputs, *fed.values()),
        constants={name: value for name, value in graph.constants.items() if name not in fed},
        defaults=tuple(spec for spec in graph.defaults if spec.name not in fed),
    )


def keeping_defaults(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """`rewrite(graph)`, without any default folded into something else.

    Some exporters list every weight as an input. There the weights are folded as usual, and only those that come
    through untouched can be overridden.
    """
    if not graph.defaults:
        return rewrite(graph)
    names = [spec.name for spec in graph.defaults]
    if _lists_its_weights(graph, set(names)):
        rewritten = rewrite(graph)
        kept = tuple(spec for spec in graph.defaults if _is_untouched(spec.name, graph, rewritten))
        return replace(rewritten, defaults=kept)
    rewritten = rewrite(with_defaults_fed(graph, names))
    restored = replace(
        rewritten,
        inputs=tuple(spec for spec in rewritten.inputs if spec.name not in names),
        constants={**rewritten.constants, **{name: graph.constants[name] for name in names}},
        defaults=graph.defaults,
    )
    return _read_through_copies(restored, names)


def without_stray_defaults(graph: Graph) -> Graph:
    """For a plain model. If only some of a model's listed weights are left, a reader would take them for settings."""
    left = overridable(graph)
    if len(left) == len(graph.header.inputs_with_defaults):
        return graph
    readers = {spec.name: graph.consumers.get(spec.name, []) for spec in left}
    is_weight = {
        name: any(name in node.inputs and node.user_names for node in nodes) for name, nodes in readers.items()
    }
    return replace(graph, defaults=tuple(spec for spec in left if not is_weight[spec.name]))


def _lists_its_weights(graph: Graph, listed: Collection[str]) -> bool:
    weights = set()
    for node in graph.nodes:
        for name in node.inputs[1:4] if node.op in _WEIGHTED else ():
            while name in graph.producers and graph.producers[name].op in _BEFORE_A_WEIGHT:
                name = (*graph.producers[name].inputs, "")[0]
            if name in graph.constants and graph.constants[name].ndim > 1:
                weights.add(name)
    return 2 * len(weights.intersection(listed)) > len(weights)


def _is_untouched(name: str, before: Graph, after: Graph) -> bool:
    """Whether one node reads the constant, as it did, and nothing else can have been worked out from its value."""
    value = before.constants[name]
    old, new = (graph.consumers.get(name, []) for graph in (before, after))
    if after.constants.get(name) is not value or value.dtype.kind != "f" or not len(old) == len(new) == 1:
        return False
    (reader,) = new
    # Two nodes whose constants are equal are merged into one.
    twins = [node for node in before.nodes if node.op == reader.op and node.name in reader.user_names]
    return twins == old and reader.op not in _SIZED_BY_FLOATS and name not in reader.captures


def _read_through_copies(graph: Graph, names: Collection[str]) -> Graph:
    """An Identity hides each default from plans, which round and rescale the constants that a layer reads."""
    writer = GraphWriter(graph)
    read = [name for name in names if any(name in node.inputs for node in graph.nodes)]
    copies = {name: writer.insert("Identity", f"{name}/value", name) for name in read}
    for node in graph.nodes:
        writer.keep(node.reading(copies))
    return writer.graph()
