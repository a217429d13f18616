import numpy as np

from halfstep.ir.graph import Graph, Node, TensorSpec
from halfstep.ir.writer import GraphWriter

F32 = np.dtype(np.float32)
ADD = Node("Add", "add", ("x", "w"), ("y",))
GRAPH = Graph((ADD,), (TensorSpec("x", F32, (2,)),), (TensorSpec("y", F32, (2,)),), {"w": np.ones(2, F32)}, {"": 21})


def test_new_names_clash_with_no_tensor_node_or_reserved_name():
    writer = GraphWriter(GRAPH, reserved=["inner"])
    names = [writer.insert("Relu", hint, "x") for hint in ("x", "w", "y", "add", "inner", "new", "new")]
    assert names == ["x_1", "w_1", "y_1", "add_1", "inner_1", "new", "new_1"]


def test_equal_constants_are_shared_unless_a_new_one_is_asked_for():
    writer = GraphWriter(GRAPH)
    values = np.float32(1), np.float32(1), np.float32(2), np.int8(1)
    assert [writer.constant("c", value) for value in values] == ["c", "c", "c_1", "c_2"]
    assert writer.new_constant("c", 1, F32) == "c_3"


def test_a_following_node_takes_over_the_tensor_and_finishing_drops_unread_constants():
    writer = GraphWriter(GRAPH)
    writer.keep(ADD.reading({"w": "x"}))
    writer.follow_with("Mul", "scale", np.array(2, F32))
    add, mul = writer.finish().nodes
    assert (add.outputs, mul.inputs, mul.outputs) == (("y/before_scale",), ("y/before_scale", "y/scale/value"), ("y",))
    assert list(writer.graph().constants) == ["w", "y/scale/value"]
    assert list(writer.finish().constants) == ["y/scale/value"]


def test_a_scope_keeps_its_nodes_apart_and_shares_the_names():
    writer = GraphWriter(GRAPH)
    with writer.scope() as inner:
        writer.insert("Relu", "step", "x")
    writer.insert("Relu", "step", "x")
    assert ([node.name for node in inner], [node.name for node in writer.nodes]) == (["step"], ["step_1"])
