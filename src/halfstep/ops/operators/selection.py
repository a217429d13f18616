"""TopK."""

from halfstep.layers.kinds import Gather, TopK
from halfstep.layers.tensor import FLOATS, I64
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.operators.registry import operator

_LONGEST_AXIS = 1 << 16  # The kernel compares every pair of elements.


@operator("TopK")
def top_k(b: Builder) -> list[Value]:
    require_type(b.dtype, FLOATS)
    x = b.input(0)
    order = list(range(len(x.shape)))
    order.append(axis := order.pop(b.attribute("axis", -1)))
    require(x.shape[axis] <= _LONGEST_AXIS, f"it chooses among more than {_LONGEST_AXIS} elements")
    rows, shape = b.floats(x).transpose(order), tuple(b.shape[each] for each in order)
    indices = b.layer(TopK(bool(b.attribute("largest", 1))), (rows,), shape, I64)
    picked = rows.reshape((*rows.shape, 1)), indices.reshape((*shape, 1))
    values = b.layer(Gather(len(shape) - 1), picked, (*shape, 1), rows.dtype).reshape(shape)
    back = [order.index(each) for each in range(len(order))]
    return [Value(values.transpose(back), b.dtype), plain(indices.transpose(back))]
