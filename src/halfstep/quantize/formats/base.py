"""What a precision is: its facts, and its part in planning, checking and writing a plan."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import ml_dtypes
import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.lazy import cached_property
from halfstep.ir.writer import GraphWriter
from halfstep.quantize.calibration.statistics import Statistics, magnitude
from halfstep.quantize.calibration.unseen_ranges import find_unseen
from halfstep.quantize.plan import Adjustments, Decision, Plan
from halfstep.quantize.planning.channel_groups import ChannelGroup, channel_groups
from halfstep.quantize.planning.cost_model import CostModel
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.quantize.weighted import Weighted

Placement = dict[str, dict[Node, str]]
"""By tensor: its narrow readers, and the precision in which each reads."""


T = TypeVar("T")


class Memo(dict[Hashable, Any]):
    """Results that are made once for each key, such as the costly parts of planning that most plans share."""

    def recall(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
        return self[key]


@dataclass(frozen=True, eq=False)
class Planning:
    """What is known while one plan is made."""

    structure: Structure
    precision: str
    """The one that was asked for. Single layers may want others."""
    statistics: Statistics
    calibrator: str
    scheme: str
    fast_half: str
    """The 16-bit format that the device multiplies quickly, if any."""
    costs: CostModel | None
    """Of a device on which finding scales and converting tensors can take longer than a narrow layer saves."""
    adjustments: Adjustments
    memo: Memo
    obeyed: Collection[Layer]
    """The layers whose precision the user has set."""
    nodes: dict[str, Decision] = field(default_factory=dict)
    """The decisions so far."""

    @property
    def scales_by_row(self) -> bool:
        """Whether INT8 linear layers find each row's scale at run time, unless static scales are shown to serve."""
        return self.structure.is_transformer and self.scheme != "tensorrt"

    @property
    def prefers_static_scales(self) -> bool:
        return self.scales_by_row and self.costs is not None

    @property
    def channel_groups(self) -> list[ChannelGroup]:
        return self.memo.recall(("groups",), lambda: channel_groups(self.structure))

    def has_range(self, tensor: str) -> bool:
        return not self.why_no_range(tensor)

    def why_no_range(self, tensor: str) -> str:
        if (seen := self.statistics.tensors.get(tensor)) is None:
            return f"calibration gave no range for its input {tensor!r}"
        if seen.magnitude == 0:
            state = "zero or not finite" if seen.non_finite else "zero"
            return f"its input {tensor!r} was {state} throughout calibration, so its range is unknown"
        if origin := self._unseen.get(tensor):
            return f"its input depends on {origin!r}, which was zero throughout calibration, so its range is unknown"
        return ""

    @cached_property
    def _unseen(self) -> dict[str, str]:
        return self.memo.recall(("unseen",), lambda: find_unseen(self.structure, self.statistics.tensors))


@dataclass(frozen=True, eq=False)
class Rewrite:
    """A graph into which a plan is being written."""

    structure: Structure
    plan: Plan
    placement: Placement
    writer: GraphWriter
    formats: Mapping[str, "Format"]
    memo: Memo = field(default_factory=Memo)
    replaced: dict[tuple[Node, str], str] = field(default_factory=dict)
    """What a node that is still to be written must read in place of one of its constants."""

    def rounded(self, tensor: str, precision: str) -> str:
        """A copy of the tensor in that precision. It is written when it is first read, and then shared."""
        return self.memo.recall((tensor, precision), lambda: self.formats[precision].write_copy(self, tensor))

    def read(self, node: Node, tensor: str) -> str:
        """The tensor, or the rounded copy that the node is to read."""
        precision = self.placement.get(tensor, {}).get(node)
        return self.rounded(tensor, precision) if precision else self.replaced.get((node, tensor), tensor)


@dataclass(frozen=True)
class Format:
    """This base class rounds nothing, and so serves FP32 and TF32 as it is. Errors are relative, in per cent.

    Each `why_` method gives a reason in words, or "" if there is none.
    """

    name: str
    dtype: np.dtype
    """That of its weights."""
    _: KW_ONLY
    ruin_limit: float = 0.0
    """The error above which an output is ruined. measure/accuracy/ruin.py has the measurements behind it."""
    kernel_tolerance: float = 0.01
    """More than the order of a sum explains between two engines of this precision: `repro`'s default."""
    device_tolerance: float = 0.1
    """How far rounding alone may move a whole model's outputs on another machine: `verify`'s allowance."""
    tensorrt_type: str | None = None
    """Its name in trtexec's flags. None if `export` cannot write it."""

    needs_calibration: ClassVar[bool] = False
    has_scales: ClassVar[bool] = False
    """Whether it is written with Q and DQ nodes, and not with casts."""
    is_integer: ClassVar[bool] = False
    """Whether it rounds tensors to fixed, even steps. Each then needs a range, and other scales can repair an error."""
    weighted_only: ClassVar[bool] = False
    """Whether only layers with constant weights have this format. The other nodes read the plan's storage type."""
    fp16_margin: ClassVar[int] = 8
    """The factor by which calibration must keep the other tensors from the ends of FP16's range, if they are FP16."""

    @property
    def is_narrow(self) -> bool:
        return self.dtype != np.float32

    def rounds_input(self, decision: Decision) -> bool:
        """Whether a layer reads a stored copy of its input in this format. If not, it reads the storage type."""
        return True

    def prefers_fp16_storage(self, planning: Planning) -> bool:
        """Whether the tensors that stay float should be FP16, in an engine of this precision."""
        return False

    def stand_in(self, planning: Planning, layer: Layer, wanted: "Format") -> "Format":
        """The format that gives a layer another precision, in an engine of this one."""
        return wanted

    def float_precision(self, planning: Planning, layer: Layer, storage: str) -> str:
        """What a layer that has no form in this format is offered, in an engine of this one."""
        return storage

    def widths(self, of_device: Sequence[str]) -> tuple[str, ...]:
        """What a layer may be widened to, the quickest first."""
        return tuple(of_device)

    def why_no_form(self, structure: Structure, layer: Layer) -> str:
        """Why the layer cannot be written in this format at all. It is then offered the storage type."""
        return ""

    def decide(self, planning: Planning, layer: Layer, wanted: Decision) -> Decision:
        """The wanted decision with its details, or one for another precision with its reason."""
        return wanted

    def why_node_reads_floats(self, planning: Planning, node: Node) -> str:
        """Why a node that has no weights is to read the storage type, even in a layer of this format."""
        return ""

    def why_weights_stay_float(self, weight: np.ndarray) -> str:
        return "" if np.isfinite(magnitude(weight)) else "its weights are not all finite"

    def why_recurrence_stays_float(self, layer: Weighted) -> str:
        return self.why_weights_stay_float(layer.recurrence.weight) if layer.recurrence and self.is_narrow else ""

    def why_layer_stays_float(self, planning: Planning, layer: Weighted, decision: Decision) -> str:
        return self.why_weights_stay_float(layer.weight)

    def before_placement(self, planning: Planning, plan: Plan) -> Plan:
        """The plan with any scales that bear on where tensors are rounded."""
        return plan

    def after_placement(self, planning: Planning, plan: Plan, placement: Placement) -> Plan:
        """The plan with the rest of this format's scales."""
        return plan

    def why_plan_misfits(self, layer: Weighted, plan: Plan) -> str:
        """Why a plan, perhaps edited, cannot put the layer in this format."""
        return ""

    def why_lookup_misfits(self, table: np.ndarray, decision: Decision) -> str:
        return ""

    def write_node(self, rewrite: Rewrite, node: Node) -> None:
        rewrite.writer.keep(replace(node, inputs=tuple(rewrite.read(node, tensor) for tensor in node.inputs)))

    def write_copy(self, rewrite: Rewrite, tensor: str) -> str:
        """Round a tensor and widen it again, and return the result's name."""
        return tensor

    def levels(self, dtype: np.dtype) -> tuple[float, float]:
        """The least and the greatest stored number. `dtype` is one of this precision's types."""
        largest = float(ml_dtypes.finfo(dtype).max)
        return -largest, largest

    def quantize(self, steps: np.ndarray, dtype: np.dtype, zero_point: np.ndarray | int) -> np.ndarray:
        """What a Q stores for values that have been divided by their scale."""
        return np.clip(steps, *self.levels(dtype)).astype(dtype)


class WholeLevels(Format):
    has_scales = True

    def levels(self, dtype: np.dtype) -> tuple[float, float]:
        limits = ml_dtypes.iinfo(dtype)
        return limits.min, limits.max

    def quantize(self, steps: np.ndarray, dtype: np.dtype, zero_point: np.ndarray | int) -> np.ndarray:
        low, high = self.levels(dtype)
        return np.fmax(np.fmin(np.rint(steps) + zero_point, high), low).astype(dtype)
