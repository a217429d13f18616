from collections import Counter

import onnx

from halfstep.ir.graph import Node
from halfstep.ir.onnx.definitions import TENSORRT_PLUGINS
from halfstep.ops import operators
from halfstep.ops.operators import OPS, op_of


def test_no_operator_has_two_records():
    counts = Counter(op.name for family in operators._FAMILIES for op in family.OPS)
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_record_misspells_its_operator():
    assert {name for name in OPS if "::" not in name and not onnx.defs.has(name)} == set(TENSORRT_PLUGINS)


def test_a_namesake_in_another_domain_is_another_operator():
    assert op_of(Node("Relu", "ours", ("x",), ("y",))).translate
    assert not op_of(Node("Relu", "theirs", ("x",), ("y",), domain="com.example")).translate
