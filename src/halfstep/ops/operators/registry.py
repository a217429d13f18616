"""The table of native operators."""

from collections.abc import Callable, Mapping, Sequence

from halfstep.ir.graph import Node
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder

Translator = Callable[[Builder], Value | Sequence[Value]]

TRANSLATORS: dict[str, Translator] = {}
_OLDEST_OPSET = 21  # Translators know only the forms that operators have from here on.


def operator(*op_types: str) -> Callable[[Translator], Translator]:
    def register(translate: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(op_types, translate))
        return translate

    return register


def why_foreign(node: Node, opsets: Mapping[str, int]) -> str:
    """Empty if the node's operator has a translator."""
    is_plugin = node.op.endswith("_TRT")  # TensorRT's plugins are known by name, in any domain.
    if node.op not in TRANSLATORS or (node.domain and not is_plugin):
        return "there is no native layer for this operator"
    opset = opsets.get("", _OLDEST_OPSET)
    return "" if opset >= _OLDEST_OPSET else f"the model could not be raised from opset {opset}"
