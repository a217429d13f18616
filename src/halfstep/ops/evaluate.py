"""One node's results: their types, and their values if its inputs are known.

The operator's record is asked first. Where it has no rule, onnx gives the types and ONNX Runtime the values.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from halfstep.errors import HalfstepError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Node, TensorSpec
from halfstep.ir.limits import MAX_RANK, MAX_WINDOW
from halfstep.ir.onnx.nodes import node_to_proto, schema_of, standard_domain
from halfstep.ir.onnx.proto import inner_nodes, untyped
from halfstep.ir.sizes.terms import Term
from halfstep.ir.tensors import numpy_type, onnx_type
from halfstep.ops.onnxruntime.bare_session import BareSession
from halfstep.ops.onnxruntime.known_faults import is_fatal
from halfstep.ops.op import Op
from halfstep.ops.operators import op_of
from halfstep.ops.types import InvalidNodeError, MisfitError, PartialType, Types, Values, signature

_OLDEST_NUMPY_OPSET = 18  # The NumPy functions read their axes from inputs, as operators have since this opset.
_OLDEST_RULE_OPSET = 13
_MOST = dict.fromkeys(("axis", "axes", "perm", "batch_dims"), MAX_RANK)
_MOST |= dict.fromkeys(("kernel_shape", "strides", "dilations", "pads", "output_padding", "blocksize"), MAX_WINDOW)
_PLAIN_TYPES = {"tensor(float)": np.dtype(np.float32), "tensor(int64)": np.dtype(np.int64)}
_MAX_SIZING_ELEMENTS = 4096
_MAX_REMEMBERED = 50_000
_remembered: dict[Hashable, Types] = {}


def draws_noise(node: Node) -> bool:
    """Whether the node draws random numbers, itself or inside a branch or loop."""
    return _draws(node) or bool(inner_random_nodes(node))


def inner_random_nodes(node: Node) -> list[NodeProto]:
    return [
        each
        for each in inner_nodes(node)
        if _draws(Node(each.op_type, each.name, tuple(each.input), (), domain=standard_domain(each.domain)))
    ]


def _draws(node: Node) -> bool:
    """Other domains' operators have no records, but name themselves as ONNX's do."""
    is_training_dropout = node.op.endswith("Dropout") and any(node.inputs[2:])
    return op_of(node).draws_noise or is_training_dropout or node.op.startswith("Random")


def is_repeatable(node: Node) -> bool:
    """Whether equal inputs surely give equal outputs. A subgraph may hold a random node, or never end."""
    return not node.domain and not node.plugins and not op_of(node).has_bodies and not draws_noise(node)


def evaluate(node: Node, inputs: Values, opsets: Mapping[str, int]) -> list[np.ndarray] | None:
    """The node's outputs, or None if nothing can compute them. An index out of range raises IndexError."""
    function = op_of(node).compute if opsets[""] >= _OLDEST_NUMPY_OPSET or node.op == "Constant" else None
    if function:
        try:
            with np.errstate(all="ignore"):
                result = function(*inputs, **node.attributes)
            parts = result if isinstance(result, list) else [result]
            if not any(node.outputs[len(parts) :]):
                return [np.asarray(part, order="C") for part in parts]
        except (NotImplementedError, TypeError, ValueError):
            pass
    if is_fatal(node, inputs):
        return None
    feed = {name: value for name, value in zip(node.inputs, inputs, strict=True) if value is not None}
    specs = tuple(TensorSpec(name, value.dtype, value.shape) for name, value in feed.items())
    graph = Graph((node,), specs, tuple(untyped(name) for name in node.outputs if name), {}, opsets)
    try:
        results = dict(zip(filter(None, node.outputs), BareSession(graph).run(feed), strict=True))
    except HalfstepError:
        return None
    return [results.get(name, np.empty(0)) for name in node.outputs]


def output_types(
    node: Node, types: Types, values: Values, opsets: Mapping[str, int], remembered: dict[Hashable, Types] = _remembered
) -> Types:
    """`types` and `values` follow the node's inputs, with None for what is absent or not known."""
    op, unknown = op_of(node), [None] * len(node.outputs)
    if op.has_bodies:  # onnx's rules for these rest on the bodies' declared shapes.
        return unknown
    if None in types and any(name and known is None for name, known in zip(node.inputs, types, strict=True)):
        return unknown
    if node.plugins:  # Another engine's plugin of the same name may give other types.
        return _derive(op, node, types, values, opsets) or unknown
    key: tuple = signature(node), opsets.get(node.domain), *types
    if op.sized_by == "shapes":
        values = [None] * len(values)
    else:
        values = [value if value is not None and _may_set_sizes(op, value) else None for value in values]
        key += tuple([None if value is None else value.tobytes() for value in values])
    if (found := remembered.get(key)) is None:
        if len(remembered) > _MAX_REMEMBERED:
            remembered.clear()
        found = remembered[key] = _derive(op, node, types, values, opsets) or unknown
    return found


def _may_set_sizes(op: Op, value: np.ndarray) -> bool:
    if value.ndim > 1 or value.size > _MAX_SIZING_ELEMENTS:
        return False
    return value.dtype.kind == "i" or op.sized_by == "numbers"


def _derive(op: Op, node: Node, types: Types, values: Values, opsets: Mapping[str, int]) -> Types | None:
    onnx_rule = partial(_ask_onnx, node, opsets)
    results = op.type_rule(node, types, values, onnx_rule) if op.type_rule else onnx_rule(types, values)
    shapes = [known.shape if known else None for known in types]
    if op.shape_rule and opsets[""] >= _OLDEST_RULE_OPSET and results and results[0] and shapes[0] is not None:
        shape = op.shape_rule(node, shapes, values, results[0].shape)
        return [result and PartialType(result.dtype, shape) for result in results]
    return results


def _check_magnitudes(node: Node) -> None:
    """onnx's rules cut these to 32 bits, or overflow on them."""
    for key in node.attributes.keys() & _MOST.keys():
        numbers = value if isinstance(value := node.attributes[key], tuple | list) else (value,)
        if any(isinstance(number, int) and abs(number) > _MOST[key] for number in numbers):
            raise InvalidNodeError(f"its attribute {key!r} is {value}, and the limit is {_MOST[key]:,}")


def _check_element_types(node: Node, schema: onnx.defs.OpSchema, types: Types) -> None:
    """Of the inputs that take one type only, which onnx's rules read before they check it."""
    for formal, name, known in zip(schema.inputs, node.inputs, types, strict=False):
        wanted = _PLAIN_TYPES.get(formal.type_str)
        if known and wanted is not None and known.dtype != wanted:
            raise InvalidNodeError(
                f"it reads {name!r}, of type {known.dtype}, as its {formal.name}, which must be {wanted}"
            )


def _ask_onnx(node: Node, opsets: Mapping[str, int], types: Types, values: Values) -> Types | None:
    if (schema := schema_of(node, opsets)) is None:
        return None
    _check_magnitudes(node)
    _check_element_types(node, schema, types)
    proto = node_to_proto(node, opsets)
    proto.input[:] = names = [name and f"input {index}" for index, name in enumerate(node.inputs)]
    terms: dict[str, int] = {}
    given = {name: _write_type(known, terms) for name, known in zip(names, types, strict=True)}
    data = {
        name: numpy_helper.from_array(value) for name, value in zip(names, values, strict=True) if value is not None
    }
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, given, data, opset_imports=imports)
    except onnx.checker.ValidationError as error:
        raise InvalidNodeError(str(error).splitlines()[0]) from error
    except (onnx.shape_inference.InferenceError, ValueError, RuntimeError, IndexError) as error:
        kind = InvalidNodeError if "[TypeInferenceError]" in str(error) else MisfitError
        raise kind(str(error).splitlines()[0].split("] ", 1)[-1]) from error
    return [_read_type(found.get(name), terms) for name in node.outputs]


def _write_type(known: PartialType | None, terms: dict[str, Any]) -> onnx.TypeProto:
    """A term becomes a named dimension, which is noted in `terms`."""
    if known is None:
        return onnx.TypeProto()
    sizes: Sequence[Any] | None = known.shape
    terms |= {f"term {size.number}": size for size in sizes or () if isinstance(size, Term)}
    shape = sizes and [f"term {size.number}" if isinstance(size, Term) else size for size in sizes]
    return helper.make_tensor_type_proto(onnx_type(known.dtype), shape)


def _read_type(proto: onnx.TypeProto | None, terms: Mapping[str, int]) -> PartialType | None:
    if proto is None or not (tensor := proto.tensor_type).elem_type:
        return None
    shape = tuple(
        size.dim_value if size.HasField("dim_value") else terms.get(size.dim_param) for size in tensor.shape.dim
    )
    if any(size is not None and size < 0 for size in shape):
        raise MisfitError(f"its output would have the shape {format_shape(shape)}")
    return PartialType(numpy_type(tensor.elem_type), shape if tensor.HasField("shape") else None)
