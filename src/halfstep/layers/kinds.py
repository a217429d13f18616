"""The kinds of fused layer. A layer computes its core, then its epilogue on the core's result.

Float inputs may be float32, float16, bfloat16 or, in a GEMM or convolution, FP8; the core is float32. A core that
multiplies bytes is the exact int32 sum of (input - zero_point) * weight. Scales appear only in epilogues.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, Literal, NamedTuple, TypeGuard, TypeVar

import numpy as np

from halfstep.ir.blocks import bits_of
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.quantization import PRECISION_OF
from halfstep.ir.sizes.arithmetic import arange, clamped, divide_up, upper_bound
from halfstep.ir.sizes.terms import Term, closure, same
from halfstep.layers.cells import CellStage
from halfstep.layers.expression import Formula
from halfstep.layers.tensor import BYTES, F32, FLOATS, Tensor
from halfstep.layers.value import Value

T = TypeVar("T")


class Abilities(NamedTuple):
    """What lowering may ask of a backend, beyond the layers that all of them run."""

    fp8: bool = False
    """Whether it stores and multiplies FP8. If not, FP8 values are held in FP16, which has them all."""
    joins_gemms: bool = False
    """Whether GEMMs that share their left side are quicker as one."""
    zero_taps: bool = False
    """Whether a float transposed convolution may be one layer, with weights of zero for missing taps, as in INT8."""
    moves_operands: bool = True
    """Whether a formula's operands may be moved so that it joins a layer behind views. The first release moved none."""
    moves_products: bool = False
    """Whether an FP32 1x1 convolution may go before an upsampling or after an average, where it has less to do."""
    channel_vectors: bool = False
    """Whether its vectors run along the channels. Group norms, resizes and transposed convolutions then suit that."""
    blocked_weights: bool = False
    """Whether it multiplies and gathers weights in blocks as they are. If not, they are expanded to floats."""
    rounds_blocks: bool = False
    """Whether such a product can round its own input to bytes. If not, the rounding is a layer of its own."""


@dataclass(frozen=True)
class Window:
    """Pads are (before, after) on each spatial axis, and cover every position that the output needs."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[tuple[int, int], ...]

    @property
    def is_unpadded(self) -> bool:
        """At any size."""
        return same(self.pads, ((0, 0),) * len(self.pads))

    @property
    def most_pads(self) -> tuple[tuple[int, int], ...]:
        """At any size. Only the padding before an axis can be a term, where `auto_pad` meets a stride."""
        return tuple((upper_bound(before), after) for before, after in self.pads)

    def taps_within(self, axis: int, outputs: int, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """For each output along a spatial axis, the first and the end of its taps that lie from `low` up to `high`."""
        starts = arange(outputs) * self.strides[axis] - self.pads[axis][0]
        first, end = (
            clamped(divide_up(edge - starts, self.dilations[axis]), 0, self.kernel[axis]) for edge in (low, high)
        )
        return first, end


@dataclass(frozen=True)
class Core:
    kind: ClassVar[str]
    takes_epilogue: ClassVar[bool] = True


@dataclass(frozen=True)
class Convolution(Core):
    """Inputs: x [N, C, ...], constant weights [M, C / groups, ...]. Padding holds the zero point."""

    kind = "convolution"
    window: Window
    groups: int = 1
    zero_point: int = 0


@dataclass(frozen=True)
class Depthwise(Core):
    """Inputs: x [N, C, ...], constant weights [C, 1, ...], which for bytes are int8 or int16."""

    kind = "depthwise"
    window: Window
    zero_point: int = 0


@dataclass(frozen=True)
class MatMul(Core):
    """Inputs: a [..., M, K], b [..., K, N], with leading axes that broadcast. For bytes, b is constant int8."""

    kind = "matmul"
    zero_point: int = 0


@dataclass(frozen=True)
class Blocked(Core):
    """The inputs after the first are constants: levels [N, K] of 4 or 8 bits, scales [N, blocks], and any zero points.

    They stand for (levels - zero_points) * scales, with a scale for each `block` values of a row, or for its last few.
    """

    block: int


@dataclass(frozen=True)
class BlockedMatMul(Blocked):
    """Floats [..., K] times the transpose of the weights.

    With `rounds_input` they are first rounded to bytes in the same blocks, as `ir/blocks.py` says.
    """

    kind = "blocked matmul"
    rounds_input: bool


@dataclass(frozen=True)
class BlockedGather(Blocked):
    """The rows of the weights at positions [R, 1]."""

    kind = "blocked gather"


@dataclass(frozen=True)
class Attention(Core):
    """softmax(scores(q @ k)) @ v. Inputs: q [..., M, D], k [..., D, S], v [..., S, E], then what `scores` loads."""

    kind = "attention"
    scores: Formula
    zero_nan: bool = False
    """A row whose softmax is NaN, as when all of it is masked with -inf, attends to nothing."""


class RecurrenceInputs(NamedTuple, Generic[T]):
    projected: T
    """[steps, batch, directions, gates * hidden], in float32."""
    weights: T
    """[directions, hidden, gates * hidden]. They may be int8, and the products are still those of floats."""
    initial: Sequence[T]
    vectors: Sequence[T]
    lengths: T | None
    """These three broadcast to [batch, directions, hidden]."""


@dataclass(frozen=True)
class Recurrence(Core):
    """Runs a cell over the steps. Result: [steps and last states, batch, directions, hidden].

    A sample's result is zero past its length, and so are its last states if that is 0. A length outside the
    sequence is a bad index.
    """

    kind = "recurrence"
    stages: tuple[CellStage, ...]
    backwards: tuple[bool, ...]
    """For each direction. A backward one comes last."""
    has_lengths: bool
    gives_steps: bool
    """Whether the result starts with the hidden state at each step."""
    last_states: tuple[int, ...]
    """The states whose last values the result ends with."""

    @property
    def gates(self) -> int:
        return self.stages[-1].gates.stop

    @property
    def states(self) -> int:
        return len(self.stages[-1].formula.results)

    def named(self, inputs: Sequence[T]) -> RecurrenceInputs[T]:
        middle, end = 2 + self.states, len(inputs) - self.has_lengths
        lengths = inputs[end] if self.has_lengths else None
        return RecurrenceInputs(inputs[0], inputs[1], inputs[2:middle], inputs[middle:end], lengths)


@dataclass(frozen=True)
class Pool(Core):
    """Input: x [N, C, ...], padded with `fill`. On bytes, a max gives bytes and a sum int32."""

    kind = "pooling"
    op: Literal["max", "sum"]
    window: Window
    fill: float


@dataclass(frozen=True)
class Reduction(Core):
    """Reduces `terms`, a formula of the inputs broadcast to `extent`, over `axes`, which are kept."""

    kind = "reduction"
    op: Literal["sum", "prod", "max", "min"]
    axes: tuple[int, ...]
    extent: Shape
    terms: Formula


def identity_for(op: str, dtype: np.dtype) -> float:
    """What a reduction starts from."""
    lowest, highest = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[op]


@dataclass(frozen=True)
class Elementwise(Core):
    """No core: the epilogue is all."""

    kind = "elementwise"


@dataclass(frozen=True)
class Normalization(Core):
    """No core, and an epilogue with row operations. An output has the layer's shape, or one value a row."""

    kind = "normalization"


@dataclass(frozen=True)
class Concat(Core):
    """Joins the inputs into the one output. It has no epilogue."""

    kind = "concat"
    takes_epilogue = False
    axis: int


@dataclass(frozen=True)
class Append(Concat):
    """A cache that grows where it lies. Inputs: a block of caches with room along `axis`, and any new rows.

    The result is the start of cache `index`, and the layer writes the new rows at the end of that.
    """

    kind = "append"
    index: int


@dataclass(frozen=True)
class Gather(Core):
    """NumPy's take_along_axis. Inputs: data, and indices whose last axis has size 1 and is not `axis`."""

    kind = "gather"
    axis: int
    divider: str = field(default="", repr=False)
    """If it only checks an integer divisor: the node that divides. An index is then outside where that is 0."""


@dataclass(frozen=True)
class Scatter(Core):
    """NumPy's put_along_axis, on a copy. It has no epilogue.

    Inputs: data, indices whose last axis has size 1 and is not `axis`, and updates. Updates replace the data, or are
    combined with it by `op`, in their order. The indices may cover only the start of the other axes.
    """

    kind = "scatter"
    takes_epilogue = False
    axis: int
    op: Literal["sum", "prod", "max", "min"] | None


@dataclass(frozen=True)
class CumulativeSum(Core):
    """Input: x [A, N, B], of floats, int32 or int64. Result: its running sums along N."""

    kind = "cumulative sum"
    exclusive: bool
    reverse: bool


@dataclass(frozen=True)
class TopK(Core):
    """Input: x [..., N]. Result: the positions [..., K] of each row's largest or least, in order.

    Of equal values the earlier comes first, and NaN is the largest.
    """

    kind = "top k"
    largest: bool


@dataclass(frozen=True)
class Compaction(Core):
    """Input: a mask. Result [axes, elements + 1]: its true elements' coordinates, zeros, and their count at the end."""

    kind = "compaction"
    takes_epilogue = False


@dataclass(frozen=True)
class Suppression(Core):
    """Greedy non-maximum suppression, in each group of each image. Of equal scores the earlier comes first.

    Inputs: corners [B, G, N, C, 4] and scores [B, G, N, C] of N boxes in C classes, a threshold for the scores, one for
    the intersection over union, and the most to keep. The corners and the first threshold broadcast to the scores.
    Result: the box and the class of each pick [B, G, K, 2], or only its box [B, G, K, 1], and -1 after the last.
    """

    kind = "nms"
    takes_epilogue = False
    orders_corners: bool = True
    """If not, a box that ends before it starts meets no other."""
    takes_equal_score: bool = False
    drops_equal_overlap: bool = False
    across_classes: bool = False
    most_candidates: int | None = None
    """Only so many of the highest scores take part."""
    area_margin: int = 0
    """What is added to each side of a box, where coordinates count pixels."""
    overlap_margin: int = 0
    """The same for an intersection, even an empty one."""


@dataclass(frozen=True)
class Resample(Core):
    """Inputs: x, then constant indices [size, taps] and weights [size, taps] for each of `axes`.

    Each output position is the weighted sum of its taps. With `nearest`, values are copied from the one tap.
    At least one axis is left alone.
    """

    kind = "resize"
    axes: tuple[int, ...]
    nearest: bool


@dataclass(frozen=True)
class GridSample(Core):
    """Inputs: x [N, C, H, W] and grid [N, H', W', 2], or the same in three dimensions, as in ONNX."""

    kind = "grid sample"
    mode: Literal["nearest", "linear", "cubic"]
    padding: Literal["zeros", "border", "reflection"]
    align_corners: bool


@dataclass(frozen=True)
class RoiAlign(Core):
    """Inputs: x [N, C, H, W], boxes [R, 4], and each box's image [R]. Result: [R, C, H', W'].

    As in ONNX Runtime, `max` takes the largest of the samples' weighted corners, and does not interpolate.
    """

    kind = "roi align"
    mode: Literal["avg", "max"]
    scale: float
    sampling_ratio: int
    """Samples along each axis of a bin. With 0, there is one for each pixel that the bin spans."""
    half_pixel: bool


@dataclass(frozen=True)
class DeformableAttention(Core):
    """Inputs: value [N, S, M, D], locations [N, Q, M, L, P, 2], weights [N, Q, M, L, P]. Result: [N, Q, M, D]."""

    kind = "deformable attention"
    levels: tuple[tuple[int, int, int], ...]
    """The height, width and first row in S of each level."""
    is_centred: bool = False
    """Whether locations run from -1 to 1 across a level, as a grid's do, and not from 0."""


@dataclass(frozen=True)
class Segment(Core):
    """Nodes that ONNX Runtime runs. The names are those of the layer's inputs and outputs inside them."""

    kind = "segment"
    takes_epilogue = False
    runner: ClassVar[str] = "onnxruntime"
    nodes: tuple[Node, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    reason: str
    graph: Graph = field(repr=False)
    """The one that the nodes belong to."""


@dataclass(frozen=True)
class PluginCall(Segment):
    """One node, which its Python plugin runs. The layer's inputs are all that the node reads, constants too."""

    kind = runner = "plugin"


def is_fallback(core: Core) -> TypeGuard[Segment]:
    return isinstance(core, Segment) and not isinstance(core, PluginCall)


@dataclass(frozen=True)
class Remainder(Core):
    """All that follows the first point where the data decides a size or a branch. No backend meets this layer."""

    kind = "remainder"
    nodes: tuple[Node, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]


@dataclass(frozen=True)
class ControlFlow(Core):
    """Stands for an If, Loop or Scan in a list of layers, before those of its bodies."""

    kind = "control flow"


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    nodes: tuple[Node, ...]
    core: Core
    inputs: tuple[Tensor, ...]
    shape: Shape
    epilogue: Formula
    operands: tuple[Tensor, ...]
    """What the epilogue loads."""
    outputs: tuple[Tensor, ...]

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return self.inputs + self.operands

    @property
    def precision(self) -> str:
        """The type of what the layer multiplies, or else the narrowest that it reads or writes."""
        if isinstance(self.core, Recurrence):
            return PRECISION_OF.get(self.inputs[1].dtype, "fp32")
        if isinstance(self.core, Blocked):
            return f"int{bits_of(self.inputs[1].dtype)}"
        if self.macs:
            dtypes = {tensor.dtype for tensor in self.inputs[:2]}
            if dtypes & set(BYTES):
                return "int8"
            return PRECISION_OF.get(dtypes.pop(), "fp32") if len(dtypes) == 1 else "fp32"
        dtypes = {tensor.dtype for tensor in self.reads + self.outputs}
        return next((name for dtype, name in PRECISION_OF.items() if dtype in dtypes), "fp32")

    @property
    def is_scaled_by_row(self) -> bool:
        """Whether it is an INT8 matmul with float results and scales that are found at run time. It is not static."""
        if not isinstance(self.core, MatMul) or self.inputs[0].dtype not in BYTES or self.epilogue.uses("quantize"):
            return False
        return any(not each.is_known and each.dtype == F32 and same(each.shape[-1:], (1,)) for each in self.operands)

    @property
    def macs(self) -> int:
        size = math.prod(self.shape)
        if isinstance(self.core, Convolution | Depthwise):
            return size * math.prod(self.inputs[1].shape[1:])
        if isinstance(self.core, MatMul | BlockedMatMul):
            return size * self.inputs[0].shape[-1]
        if isinstance(self.core, Recurrence):
            return self.inputs[0].size * self.shape[-1]
        if isinstance(self.core, Attention):
            depth, length = self.inputs[1].shape[-2:]
            return size // self.shape[-1] * length * (depth + self.shape[-1])
        return 0

    @property
    def bytes_moved(self) -> int:
        """The least traffic that the layer needs. A gather reads only the rows that it picks."""
        if isinstance(self.core, BlockedGather):
            rows = sum(tensor.nbytes // tensor.shape[0] for tensor in self.inputs[1:]) * self.shape[0]
            return rows + sum(tensor.nbytes for tensor in self.inputs[:1] + self.operands + self.outputs)
        reads = self.reads[1:] + self.outputs[:1] if isinstance(self.core, Gather) else self.reads
        return sum(tensor.nbytes for tensor in reads + self.outputs)


@dataclass(frozen=True, eq=False)
class StatePorts:
    """How the network of a context's call meets the state."""

    kept: tuple[Tensor, ...]
    """The inputs that are blocks of the context's own memory, with slack after them. `Append` writes into some."""
    spent: tuple[Tensor, ...]
    replacements: tuple[str, ...]
    """The inputs that a call replaces, and the outputs that do so."""
    lengths: tuple[int, ...]
    """Of each block of caches, after the call."""
    steady_axes: frozenset[tuple[int, int]]
    """The inputs' dimensions that are mostly the same from one call to the next: the batch and the new tokens."""
    _varying: dict[Term, bool] = field(default_factory=dict)

    def varies(self, value: object) -> bool:
        """Whether a size or a table follows any other dimension, such as a cache's length."""
        for term in closure([value], self._varying):
            parts = (self._varying[each] for each in (*term.args, *term.shape) if isinstance(each, Term))
            self._varying[term] = term.args not in self.steady_axes if term.op == "dimension" else any(parts)
        return isinstance(value, Term) and self._varying[value]


@dataclass(frozen=True, eq=False)
class Network:
    """A graph lowered for one set of input shapes, which may have terms. Layers are in running order."""

    inputs: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    outputs: dict[str, Tensor]
    tensors: dict[str, Value]
    """Where each ONNX tensor that survived fusion is to be found."""
    state: StatePorts | None = field(default=None, kw_only=True)
