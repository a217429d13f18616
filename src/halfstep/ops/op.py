"""The record that holds everything Halfstep knows of one operator."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ir.writer import GraphWriter
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder
from halfstep.ops.types import ShapeRule, Shapes, SizeRule, TypeRule, Values

ALL_INPUTS = sys.maxsize

Translator = Callable[[Builder], Value | Sequence[Value]]
NumPyFunction = Callable[..., np.ndarray | list[np.ndarray]]


class Role(Enum):
    """What a node does to the precision of the values that pass through it.

    A layer of several nodes takes whichever of their roles is listed first.
    """

    WEIGHTED = auto()
    """A convolution or linear layer with constant FP32 weights."""
    PRODUCT = auto()
    """Attention, or another product of tensors computed at run time."""
    EMBEDDING = auto()
    NORMALISATION = auto()
    SAMPLING = auto()
    """Reads a map of floats at computed positions, which are never rounded."""
    OTHER = auto()
    AVERAGE = auto()
    ELEMENTWISE = auto()
    MOVE = auto()
    """Selects or rearranges values, so rounding before it is the same as rounding after it."""


class BatchRule(Enum):
    """When an operator keeps the samples of a batch apart."""

    UNKNOWN = auto()
    SHOWN_BY_SHAPES = auto()
    """If it mixed samples, the batch axis would vanish from its result or appear in it twice."""
    RESHAPE = auto()
    FIRST_AXIS = auto()
    """The batch is the first axis of its first input, and no other input has one."""
    WINDOW = auto()
    """As `FIRST_AXIS`, and a window slides along the axes after the second."""
    FIRST_AXIS_OF_ALL = auto()
    RECURRENT = auto()


@dataclass(frozen=True)
class Op:
    """Every default is the safe one: an operator with only a name runs in ONNX Runtime, in FP32."""

    name: str
    """`domain::name` outside ONNX's own domain."""
    translate: Translator | None = None
    """Builds the node's native layers, or raises `UnsupportedError`."""
    compute: NumPyFunction | None = None
    """For folding constants. It takes the inputs, then the attributes by name, and may raise `NotImplementedError`."""
    on_empty: Translator | None = None
    """Takes the place of `translate` if an input is empty and a result is not."""

    shape_rule: ShapeRule | None = None
    """Checks and corrects the shape that onnx's rule gives to the outputs."""
    type_rule: TypeRule | None = None
    """Finds the outputs' types in place of onnx's rule, which it may call."""
    size_rule: SizeRule | None = None
    """Gives the outputs' shapes as terms. Without one, onnx's rule can only pass an input's sizes on to an output."""
    sized_by: Literal["shapes", "integers", "numbers"] = "integers"
    """Whether the outputs' sizes need only the inputs' shapes, or the values of short integer or float inputs too."""
    check_indices: Callable[[Node, Shapes, Values], None] | None = None
    """Raises MisfitError if indices that are known lie outside the data, whose values need not be known."""
    folds_unsized: bool = False
    """Whether it is folded on known inputs even if only computing it can tell the size of its result."""

    size_inputs: tuple[int, ...] = ()
    """The inputs whose values set sizes or axes. Where the data decides them, they are read in the middle of a call."""
    scale_inputs: tuple[int, ...] = ()
    """The inputs whose fractions set sizes. Where the data decides them, ONNX Runtime runs the node."""
    is_sized_by_running: bool = False
    """Whether nothing tells the size of its result before it has run."""
    bounded: Callable[[GraphWriter, Node], None] | None = None
    """For such an operator: writes nodes that give a result of the most that it can hold and a count, and slice it."""

    role: Role | Callable[[Graph, Node], Role] = Role.OTHER
    data_inputs: int = 1
    """How many of the first inputs keep a small error small. An index, condition, divisor or exponent does not."""
    has_weights: bool = False
    """Whether it multiplies its first input by its second, which a plan can narrow if that is constant."""
    has_recurrent_weights: bool = False
    """Whether it also multiplies its own state by its third input."""
    is_discontinuous: bool = False
    """Whether one rounding of an input can change an output altogether."""

    is_view: bool = False
    """Whether its one output is only another way to read its first input."""
    rearranges: bool = False
    """Whether it is a view that has each of its input's elements once."""
    reads_only_shapes: bool = False
    draws_noise: bool = False
    has_bodies: bool = False

    batch_rule: BatchRule = BatchRule.UNKNOWN
    default_axis: int | None = None
    """For an operator that mixes elements only along the axis that its `axis` attribute names."""
    takes_sizes: bool = False
    """Whether its later inputs are sizes or bounds, which may grow with the batch."""
    channel_axis: Literal[1, -1] | None = None
    """Where its input and output have their channels, if the operator tells."""


def in_fp32(function: Callable[..., np.ndarray]) -> NumPyFunction:
    """For a function that accumulates, as NumPy would round a float16 or bfloat16 sum after every term."""

    def apply(first: np.ndarray, *others: np.ndarray | None, **attributes: object) -> np.ndarray:
        if first.dtype.name not in ("float16", "bfloat16"):
            return function(first, *others, **attributes)
        wide = (x.astype(np.float32) if x is not None and x.dtype == first.dtype else x for x in (first, *others))
        return function(*wide, **attributes).astype(first.dtype)

    return apply
