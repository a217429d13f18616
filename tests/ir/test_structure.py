from halfstep.ir.graph import Node
from halfstep.ir.structure import downstream


def test_downstream_follows_inputs_and_captures_but_not_absent_tensors():
    nodes = [
        Node("LSTM", "lstm", ("x",), ("", "state")),
        Node("Clip", "unrelated", ("weight", "", "bound"), ("clipped",)),
        Node("If", "branch", ("condition",), ("y",), captures=("state",)),
    ]
    assert downstream(nodes, ["x"]) - {""} == {"x", "state", "y"}
