"""Decides each node's precision, and says why wherever it is not the one asked for.

A `why_` function gives a reason in words, or "" if there is none.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Self

from halfstep.errors import UsageError, check_choice
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.tensors import numpy_type
from halfstep.ops.op import Role
from halfstep.ops.operators import control_flow, op_of
from halfstep.quantize.calibration.calibrators import CALIBRATORS, DEFAULT_CALIBRATOR
from halfstep.quantize.calibration.statistics import Statistics
from halfstep.quantize.formats.base import Format, Memo, Placement, Planning
from halfstep.quantize.formats.half import why_not_stored_in_fp16
from halfstep.quantize.formats.table import (
    FORMATS,
    HALVES,
    PRECISIONS,
    format_named,
    format_of,
    is_quantised,
    own_precision,
)
from halfstep.quantize.plan import AS_IT_IS, SCHEMES, Adjustments, Decision, Plan, did_you_mean
from halfstep.quantize.planning.channel_groups import ChannelGroup
from halfstep.quantize.planning.cost_model import CostModel
from halfstep.quantize.planning.placement import place_rounding
from halfstep.quantize.planning.slower_layers import slower_layers
from halfstep.quantize.planning.structure import Layer, Structure


def make_plan(
    graph: Graph,
    precision: str,
    statistics: Statistics | None = None,
    calibrator: str | None = None,
    scheme: str | None = None,
    overrides: Mapping[str, str] | None = None,
) -> Plan:
    return Planner(graph, statistics, calibrator, scheme, overrides).plan(precision)


class Planner:
    """Makes any number of plans for one model. `overrides` maps patterns of node names to precisions; the last wins."""

    def __init__(
        self,
        graph: Graph,
        statistics: Statistics | None = None,
        calibrator: str | None = None,
        scheme: str | None = None,
        overrides: Mapping[str, str] | None = None,
        fast_half: str = "",
        constrain: Callable[[Plan, Structure], Plan] = lambda plan, _: plan,
        costs: CostModel | None = None,
        shapes: Mapping[str, Shape] | None = None,
        may_refine: bool = False,
        moves_products: bool = False,
    ) -> None:
        """`fast_half`, `constrain`, `costs` and `moves_products` are the device's, as its `Backend` gives them.

        Layers are priced at `shapes`, the ones that the engine is tuned for. Unless `may_refine`, a plan of the
        `tensorrt` scheme holds nothing that a calibration cache cannot.
        """
        self.fast_half, self.constrain, self.costs, self.shapes = fast_half, constrain, costs, shapes or {}
        self.structure = Structure(graph)
        self.statistics = statistics
        self.calibrator = check_choice("--calibrator", calibrator or DEFAULT_CALIBRATOR, CALIBRATORS)
        self.scheme = check_choice("--scheme", scheme or SCHEMES[0], SCHEMES)
        self.overrides = overrides or {}
        self.patterns = match_overrides(self.structure, self.overrides)
        """The layers whose precision the user has set."""
        self.refines = may_refine and self.scheme == "tensorrt"
        """Whether repairs may equalise tensors, round weights to their second nearest levels, and correct biases."""
        self.moves_products = moves_products and self.scheme != "tensorrt"
        self.memo = Memo()

    @property
    def channel_groups(self) -> list[ChannelGroup]:
        return self._planning("int8", Adjustments()).channel_groups

    @property
    def prefers_static_scales(self) -> bool:
        """Whether the linear layers that other devices scale by row get static scales where those seem to serve."""
        return self._planning("int8", Adjustments()).prefers_static_scales

    def with_statistics(self, statistics: Statistics) -> Self:
        other = copy(self)
        other.statistics, other.memo = statistics, Memo()
        return other

    def plan(self, precision: str, adjustments: Adjustments | None = None, priced: bool = True) -> Plan:
        """Unless `priced`, a layer stays narrow even where the device would be quicker in FP16."""
        check_choice("--precision", precision, PRECISIONS)
        adjustments = adjustments or Adjustments()
        plan = _Decider(self, self._planning(precision, adjustments)).plan()
        if priced and (slower := self._slower_layers(plan)):
            adjustments = replace(adjustments, widened={**slower, **adjustments.widened})
            plan = _Decider(self, self._planning(precision, adjustments)).plan()
        return self.constrain(plan, self.structure)

    def _planning(self, precision: str, adjustments: Adjustments) -> Planning:
        return Planning(
            self.structure,
            precision,
            self.statistics or Statistics({}),
            self.calibrator,
            self.scheme,
            self.fast_half,
            self.costs,
            adjustments,
            self.memo,
            self.patterns,
        )

    def _slower_layers(self, plan: Plan) -> dict[str, Decision]:
        if self.costs is None or plan.storage != "fp16" or not FORMATS[plan.precision].needs_calibration:
            return {}
        obeyed = {layer.anchor.name for layer in self.patterns}
        return {
            name: Decision(plan.storage, reason)
            for anchors, reason in slower_layers(self.structure, plan, self.costs, self.shapes)
            if obeyed.isdisjoint(anchors)
            for name in anchors
        }


def match_overrides(structure: Structure, overrides: Mapping[str, str]) -> dict[Layer, str]:
    """The `--layer-precision` pattern that governs each layer: the last to match one of its nodes."""
    names = {
        layer: [name for node in layer.nodes for name in (node.name, *node.user_names)] for layer in structure.layers
    }
    known = list(dict.fromkeys(name for group in names.values() for name in group))
    governed: dict[Layer, str] = {}
    for pattern, precision in overrides.items():
        check_choice(f"The precision for {pattern!r}", precision, PRECISIONS)
        matched = {pattern} if pattern in known else {name for name in known if fnmatchcase(name, pattern)}
        if not matched:
            raise UsageError(
                f"The layer pattern {pattern!r} matches no node.{did_you_mean(pattern, known)} "
                "`halfstep inspect` lists the nodes, and * stands for any text."
            )
        governed |= {layer: pattern for layer, group in names.items() if matched.intersection(group)}
    return governed


class _Decider:
    """Makes one plan."""

    def __init__(self, planner: Planner, planning: Planning) -> None:
        self.planner, self.planning = planner, planning
        self.structure, self.nodes = planning.structure, planning.nodes
        self.is_quantised = is_quantised(self.structure.graph)
        self.format = FORMATS[planning.precision]
        wants_fp16 = self.format.prefers_fp16_storage(planning)
        magnitudes, margin = planning.statistics.magnitudes, self.format.fp16_margin
        self.bar_to_fp16 = why_not_stored_in_fp16(self.structure, magnitudes, margin) if wants_fp16 else ""
        is_known = magnitudes or not self.format.needs_calibration
        self.storage = "fp16" if wants_fp16 and is_known and not self.bar_to_fp16 else "fp32"

    def plan(self) -> Plan:
        planning = self.planning
        for layer in self.structure.layers:
            self._assign(layer, self._decide_as_asked(layer))
        plan = Plan(planning.precision, {}, scheme=planning.scheme, storage=self.storage)
        for format in FORMATS.values():
            plan = format.before_placement(planning, plan)
        placement = self._place()
        for format in FORMATS.values():
            plan = format.after_placement(planning, plan, placement)
        return replace(plan, nodes={node.name: self.nodes[node.name] for node in self.structure.graph.nodes})

    def _decide_as_asked(self, layer: Layer) -> Decision:
        pattern, precision = self.planner.patterns.get(layer), self.planning.precision
        wanted = precision if pattern is None else self.planner.overrides[pattern]
        reason = f"set by the layer pattern {pattern!r}" if wanted != precision else ""
        decision = self._decide(
            layer, self.planning.adjustments.widened.get(layer.anchor.name, Decision(wanted, reason))
        )
        if pattern is not None and decision.precision == AS_IT_IS and decision.reason:
            raise UsageError(
                f"The layer pattern {pattern!r} cannot make {layer.anchor.name!r} {wanted}: "
                f"{decision.reason}. Start from the float model."
            )
        return decision

    def _place(self) -> Placement:
        """A layer that cannot read INT8 is offered the storage type next."""
        placement = place_rounding(self.structure, self.nodes, self.planning.has_range, self.storage)
        widened = self._widen_layers_that_read_floats(placement)
        if self.storage == "fp32":
            return placement
        for layer in widened:
            if layer.role is not Role.EMBEDDING:
                self._assign(layer, replace(self.nodes[layer.anchor.name], precision=self.storage))
        placement = place_rounding(self.structure, self.nodes, self.planning.has_range, self.storage)
        self._widen_layers_that_read_floats(placement)
        return placement

    def _assign(self, layer: Layer, decision: Decision) -> None:
        self.nodes |= {node.name: replace(decision, scaling=None) for node in layer.nodes}
        self.nodes[layer.anchor.name] = decision
        for node in layer.nodes:
            if reason := format_of(decision).why_node_reads_floats(self.planning, node):
                self.nodes[node.name] = Decision(self.storage, reason if layer.role is not Role.WEIGHTED else "")

    def _decide(self, layer: Layer, wanted: Decision) -> Decision:
        if own := own_precision(self.structure.graph, layer.anchor):
            return Decision(AS_IT_IS, "" if own == wanted.precision else f"the model already stores it in {own}")
        format = self.format.stand_in(self.planning, layer, format_named(wanted.precision))
        if not format.is_narrow:
            return wanted
        if self.is_quantised:
            left = layer.role is Role.WEIGHTED
            return Decision(AS_IT_IS, "the tool that quantised the model left it in float" if left else "")
        if obstacle := format.why_no_form(self.structure, layer):
            offered = self.format.float_precision(self.planning, layer, self.storage)
            decision = self._decide(layer, Decision(offered, obstacle))
            return replace(decision, reason="; ".join(filter(None, [decision.reason, self.bar_to_fp16])))
        if layer not in self.planner.patterns and (obstacle := _why_exact_input_is_needed(self.structure, layer)):
            return Decision("fp32", obstacle)
        if format.name == "int8" and layer not in self.planner.patterns and self._is_quicker_in_fp32(layer):
            return Decision("fp32", "in FP32 its work is done before the upsampling, which saves more than INT8 would")
        decision = format.decide(self.planning, layer, wanted)
        if decision.precision == format.name and (obstacle := self._why_weights_stay_float(format, layer, decision)):
            return Decision("fp32", obstacle)
        return decision

    def _is_quicker_in_fp32(self, layer: Layer) -> bool:
        return self.planner.moves_products and layer.anchor in self.structure.quicker_in_fp32

    def _why_weights_stay_float(self, format: Format, layer: Layer, decision: Decision) -> str:
        if layer.role is Role.EMBEDDING:
            return format.why_weights_stay_float(self.structure.graph.constants[layer.anchor.inputs[0]])
        if layer.role is not Role.WEIGHTED:
            return ""
        if layer.anchor in self.structure.statistic_sums:
            return "it adds up a normalisation's statistic, which stays FP32"
        if format.needs_calibration and self.planner.statistics is None:
            raise UsageError(
                f"{format.name.upper()} needs calibration data, because a range is never invented. "
                "Give typical inputs with --calib, or choose fp16, bf16 or fp32."
            )
        weighted = self.structure.weighted[layer.anchor]
        return format.why_recurrence_stays_float(weighted) or format.why_layer_stays_float(
            self.planning, weighted, decision
        )

    def _widen_layers_that_read_floats(self, placement: Placement) -> list[Layer]:
        widened = []
        narrow = {self.structure.layer_of[node] for readers in placement.values() for node in readers}
        for layer in self.structure.layers:
            wanted = self.nodes[layer.anchor.name].precision
            if not format_named(wanted).is_narrow or layer.role is Role.WEIGHTED or self.nodes[layer.anchor.name].block:
                continue
            if layer.role is Role.EMBEDDING:
                stays = wanted in HALVES and any(node.outputs[0] in placement for node in layer.nodes)
            else:
                stays = layer in narrow
            if not stays:
                is_expected = self.planning.precision == "fp32"
                reason = "" if is_expected else _why_layer_reads_floats(self.structure, layer, wanted)
                self._assign(layer, Decision("fp32", "; ".join(filter(None, [reason, self.bar_to_fp16]))))
                widened.append(layer)
        return widened


def _why_exact_input_is_needed(structure: Structure, layer: Layer) -> str:
    """These reasons hold whatever calibration saw: it may have met no empty sample, and only the first positions."""
    if layer.role is Role.EMBEDDING and _feeds(structure, layer, lambda node: _is_wave(node) or _is_exact(node)):
        return "its table holds angles or whole numbers, which rounding would turn into others"
    if (weighted := structure.weighted.get(layer.anchor)) is None:
        return ""
    if weighted.source in structure.masked and weighted.source in structure.downstream:
        return (
            f"its input {weighted.source!r} can hold a mask's huge constant, which no narrow format holds beside data"
        )
    if weighted.source not in structure.downstream and _feeds(structure, layer, _is_wave):
        return "it turns positions into angles, and a sine feels their absolute error"
    return ""


def _why_layer_reads_floats(structure: Structure, layer: Layer, precision: str) -> str:
    """For a layer that has no weights to narrow, and reads no narrow tensor."""
    node, name = layer.anchor, precision.upper()
    if layer.role is Role.PRODUCT:
        if format_named(precision).is_integer:
            return f"attention, like any product with no constant weight matrix, stays float in {name} engines"
        return "one of its operands is a constant, a mask or a statistic, and stays FP32"
    if layer.role is Role.EMBEDDING:
        return "its table is looked up, not multiplied, and its rows are read as floats"
    if layer.role is Role.SAMPLING:
        return "sampling reads floats, and its positions stay FP32"
    if layer.role is Role.NORMALISATION:
        return "normalisation reads floats, and keeps its statistics in FP32"
    if layer.role is Role.OTHER:
        if op_of(node).has_weights:
            return "only a product of an untransposed input with constant FP32 weights is narrowed"
        if node.domain == control_flow.DOMAIN:
            return f"what enters and leaves the body of {node.attributes['owner']} stays FP32"
        return f"{node.op} has no {name} form"
    if structure.features.isdisjoint(name for member in layer.nodes for name in member.inputs):
        return "it works on inputs, masks, indices or statistics, which are not rounded"
    return f"it is not between two {name} layers, so rounding here would lose accuracy and save nothing"


def _is_wave(node: Node) -> bool:
    return node.op in ("Sin", "Cos")


def _is_exact(node: Node) -> bool:
    """Whether it takes a float for a whole number or a flag."""
    return node.op == "Equal" or (node.op == "Cast" and "float" not in numpy_type(node.attributes["to"]).name)


def _feeds(structure: Structure, layer: Layer, is_sought: Callable[[Node], bool]) -> bool:
    """Through elementwise nodes and moves alone."""
    waiting, seen = [layer.anchor], set()
    while waiting:
        for reader in (each for name in waiting.pop().outputs for each in structure.graph.consumers.get(name, ())):
            if is_sought(reader):
                return True
            if reader not in seen and structure.roles[reader] in (Role.ELEMENTWISE, Role.MOVE):
                seen.add(reader)
                waiting.append(reader)
    return False
