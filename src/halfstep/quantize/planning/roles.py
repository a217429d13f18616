"""What each ONNX operator does to the precision of the values that pass through it."""

from enum import Enum, auto

from halfstep.ir.graph import Graph, Node
from halfstep.quantize.weighted import as_weighted


class Role(Enum):
    WEIGHTED = auto()
    """A convolution or linear layer with constant FP32 weights."""
    PRODUCT = auto()
    """Attention, or another product of tensors computed at run time."""
    EMBEDDING = auto()
    ELEMENTWISE = auto()
    MOVE = auto()
    """Selects or rearranges values, so rounding before it is the same as rounding after it."""
    AVERAGE = auto()
    NORMALISATION = auto()
    OTHER = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _names("Reshape Transpose Flatten Squeeze Unsqueeze Identity")
_MOVES = RESHAPES | _names("Slice Split Concat Gather Pad Expand Tile DepthToSpace SpaceToDepth MaxPool GlobalMaxPool")
_NORMALISATIONS = _names("LayerNormalization RMSNormalization InstanceNormalization GroupNormalization")
_STEADY_UNARY = _names(
    "Relu LeakyRelu PRelu Clip Sigmoid HardSigmoid HardSwish Swish Tanh Gelu Elu Selu Celu Mish Softplus Softsign "
    "Abs Neg Div BatchNormalization"
)
_STEADY_VARIADIC = _names("Add Sub Mul Max Min Sum Mean")
_ELEMENTWISE = (
    _STEADY_UNARY
    | _STEADY_VARIADIC
    | _names("Erf Exp Log Sqrt Pow Reciprocal Sin Cos Floor Ceil Round Sign Where IsNaN IsInf Cast Not And Or")
    | _names("Equal Less LessOrEqual Greater GreaterOrEqual")
)


def role_of(graph: Graph, node: Node) -> Role:
    if node.domain:
        return Role.OTHER
    if as_weighted(graph, node):
        return Role.WEIGHTED
    if node.op in ("MatMul", "Attention"):
        return Role.PRODUCT
    if node.op == "Gather" and _is_table(graph, node):
        return Role.EMBEDDING
    if node.op in _ELEMENTWISE:
        return Role.ELEMENTWISE
    if node.op == "Resize":
        return Role.MOVE if node.attributes.get("mode", "nearest") == "nearest" else Role.AVERAGE
    if node.op in _MOVES and not (node.op == "MaxPool" and any(node.outputs[1:])):
        return Role.MOVE
    if node.op in ("AveragePool", "GlobalAveragePool") or _is_spatial_mean(graph, node):
        return Role.AVERAGE
    return Role.NORMALISATION if node.op in _NORMALISATIONS else Role.OTHER


def data_inputs(node: Node, role: Role) -> tuple[str, ...]:
    """The inputs in which a small error stays small: no index, size, condition, divisor, exponent or square."""
    if role is Role.ELEMENTWISE:
        if node.op in _STEADY_VARIADIC:
            return () if node.op == "Mul" and len(set(node.inputs)) == 1 else node.inputs
        return node.inputs[:1] if node.op in _STEADY_UNARY | RESHAPES else ()
    if role is Role.PRODUCT:
        return node.inputs[:3]
    if role in (Role.OTHER, Role.EMBEDDING):
        return ()
    return node.inputs if node.op == "Concat" else node.inputs[:1]


def _is_table(graph: Graph, node: Node) -> bool:
    table = graph.constants.get(node.inputs[0])
    return table is not None and table.dtype == "float32" and table.ndim == 2 and not node.attributes.get("axis")


def _is_spatial_mean(graph: Graph, node: Node) -> bool:
    """A mean over one axis is taken for a statistic, and over several for pooling."""
    if node.op != "ReduceMean":
        return False
    axes = graph.constants.get(node.inputs[1], ()) if len(node.inputs) > 1 else node.attributes.get("axes", ())
    return len(axes) > 1
