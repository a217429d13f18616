"""What keeps a layer out of any narrow precision, in words. An empty string means that nothing does."""

from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.quantize.formats.table import format_named
from halfstep.quantize.planning.structure import Layer, Structure


def why_exact_input_is_needed(structure: Structure, layer: Layer) -> str:
    """These reasons hold whatever calibration saw: it may have met no empty sample, and only the first positions."""
    if (weighted := structure.weighted.get(layer.anchor)) is None:
        return ""
    if weighted.source in structure.masked and weighted.source in structure.downstream:
        return (
            f"its input {weighted.source!r} can hold a mask's huge constant, which no narrow format holds beside data"
        )
    if weighted.source not in structure.downstream and _feeds_a_wave(structure, layer):
        return "it turns positions into angles, and a sine feels their absolute error"
    return ""


def why_layer_reads_floats(structure: Structure, layer: Layer, precision: str) -> str:
    """For a layer that has no weights to narrow, and reads no narrow tensor."""
    node, name = layer.anchor, precision.upper()
    if layer.role is Role.PRODUCT:
        if format_named(precision).is_integer:
            return f"attention, like any product with no constant weight matrix, stays float in {name} engines"
        return "one of its operands is a constant, a mask or a statistic, and stays FP32"
    if layer.role is Role.EMBEDDING:
        return "its table is looked up, not multiplied, and its rows are read as floats"
    if layer.role is Role.NORMALISATION:
        return "normalisation reads floats, and keeps its statistics in FP32"
    if layer.role is Role.OTHER:
        if op_of(node).has_weights:
            return "only a product of an untransposed input with constant FP32 weights is narrowed"
        return f"{node.op} has no {name} form"
    if structure.features.isdisjoint(name for member in layer.nodes for name in member.inputs):
        return "it works on inputs, masks, indices or statistics, which are not rounded"
    return f"it is not between two {name} layers, so rounding here would lose accuracy and save nothing"


def _feeds_a_wave(structure: Structure, layer: Layer) -> bool:
    waiting, seen = [layer.anchor], set()
    while waiting:
        for reader in (each for name in waiting.pop().outputs for each in structure.graph.consumers.get(name, ())):
            if reader.op in ("Sin", "Cos"):
                return True
            if reader not in seen and structure.roles[reader] in (Role.ELEMENTWISE, Role.MOVE):
                seen.add(reader)
                waiting.append(reader)
    return False
