"""The table of native operators."""

from collections.abc import Callable, Mapping, Sequence

from halfstep.layers.builder import Builder, require
from halfstep.layers.value import Value
from halfstep.model.graph import Node

Translator = Callable[[Builder], Value | Sequence[Value]]

TRANSLATORS: dict[str, Translator] = {}
_OLDEST_OPSET = 21  # Translators know only the forms that operators have from here on.


def operator(*op_types: str) -> Callable[[Translator], Translator]:
    def register(translate: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(op_types, translate))
        return translate

    return register


def translator_of(node: Node, opsets: Mapping[str, int]) -> Translator:
    is_plugin = node.op.endswith("_TRT")  # TensorRT's plugins are known by name, in any domain.
    require(node.op in TRANSLATORS and (is_plugin or not node.domain), "there is no native layer for this operator")
    opset = opsets.get("", _OLDEST_OPSET)
    require(opset >= _OLDEST_OPSET, f"the model could not be raised from opset {opset}")
    return TRANSLATORS[node.op]
