"""INT4: weights in blocks. With samples, their errors are compensated, and those that suffer most have 8 bits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from halfstep.ir.graph import Node
from halfstep.quantize.block_rounding import Grid, Rounded
from halfstep.quantize.calibration.statistics import Samples
from halfstep.quantize.formats.base import Format, Placement, Planning
from halfstep.quantize.formats.blocked import Blocked, planned_rounding
from halfstep.quantize.formats.int4_compensation import compensated_matrices
from halfstep.quantize.formats.int4_sensitivity import matrix_effects
from halfstep.quantize.matrices import Matrix
from halfstep.quantize.plan import Decision, Plan
from halfstep.quantize.planning.structure import Layer, Structure

_WORTH_8_BITS = 3.0
"""How many times its share of the weights a matrix's share of the error must be."""
_MOST_IN_8_BITS = 0.2
"""Of the weights. It keeps an engine under 5.5 bits a weight."""


@dataclass(frozen=True)
class Int4(Blocked):
    wider: Blocked

    def prefers_fp16_storage(self, planning: Planning) -> bool:
        return planning.fast_half == "fp16"

    def stand_in(self, planning: Planning, layer: Layer, wanted: Format) -> Format:
        has_blocks = wanted.name == self.wider.name and layer.anchor in planning.structure.matrices
        return self.wider if has_blocks else wanted

    def float_precision(self, planning: Planning, layer: Layer, storage: str) -> str:
        """Each token reads all of a cache, so in FP32 that would soon cost as much as the weights.

        An export could ask for that only by a flag that lets TensorRT narrow every other layer too.
        """
        return "fp16" if layer in planning.structure.cache_readers and planning.scheme != "tensorrt" else storage

    def widths(self, of_device: Sequence[str]) -> tuple[str, ...]:
        return self.wider.name, *of_device

    def before_placement(self, planning: Planning, plan: Plan) -> Plan:
        if planning.precision != self.name:
            return plan
        if samples := planning.statistics.source:
            reasons = planning.memo.recall((self.name, "wider"), lambda: dict(self._worst(planning, samples)))
        else:
            reasons = dict.fromkeys(_heads(planning), "without --calib, 4 bits can ruin the scores of a vocabulary")
        for node, reason in reasons.items():
            if planning.nodes[node.name].precision == self.name:
                _change(planning, node, self.wider.name, reason)
        for matrix in dict.fromkeys(planning.structure.matrices.values()):
            self._settle_lookups(planning, matrix)
        return plan

    def after_placement(self, planning: Planning, plan: Plan, placement: Placement) -> Plan:
        """Later plans of one planner only widen layers, so the others keep the first one's rounding."""
        samples = planning.statistics.source
        if samples is None or all(decision.precision != self.name for decision in planning.nodes.values()):
            return plan
        rounded = planning.memo.recall(
            (self.name, "rounded", planning.precision),
            lambda: self.rounded(planning.structure, planning.nodes, plan.scheme, samples),
        )
        return replace(plan, rounded=rounded, compensated=bool(rounded))

    def rounded(
        self, structure: Structure, nodes: Mapping[str, Decision], scheme: str, samples: Samples
    ) -> dict[str, Rounded]:
        """By node, for each one whose weights are in blocks and are multiplied."""
        found = compensated_matrices(structure, self._grids(structure, nodes, scheme), samples)
        return {node.name: rounded for matrix, rounded in found.items() for node in matrix.nodes}

    def lacks_rounding(self, plan: Plan, structure: Structure) -> bool:
        """Whether a plan of compensated weights has come without some of them, as it does from JSON."""
        grids = self._grids(structure, plan.nodes, plan.scheme) if plan.compensated else {}
        return any(grid.bits == 4 and not planned_rounding(plan, matrix, grid) for matrix, grid in grids.items())

    def _grids(self, structure: Structure, nodes: Mapping[str, Decision], scheme: str) -> dict[Matrix, Grid]:
        """The first of a matrix's narrowest layers speaks for it, as 8 bits hardly need compensation."""
        formats, grids = {self.name: self, self.wider.name: self.wider}, dict[Matrix, Grid]()
        for node, matrix in structure.matrices.items():
            if node in structure.weighted and (decision := nodes[node.name]).block and decision.precision in formats:
                grid = formats[decision.precision].grid(scheme, decision.block)
                if matrix not in grids or grid.bits < grids[matrix].bits:
                    grids[matrix] = grid
        return grids

    def _worst(self, planning: Planning, samples: Samples) -> Iterator[tuple[Node, str]]:
        """The layers that make far more than their share of the error, each with its reason."""
        structure = planning.structure
        grids = self._grids(structure, planning.nodes, planning.scheme)
        narrow = {matrix: grid for matrix, grid in grids.items() if grid.bits == 4}
        effects = matrix_effects(structure, narrow, samples) if len(narrow) > 1 else {}
        error, weights = sum(effects.values()), sum(matrix.weights.size for matrix in effects)
        room = _MOST_IN_8_BITS
        for matrix in sorted(effects, key=lambda each: -effects[each] / each.weights.size) if error else ():
            share, size = effects[matrix] / error, matrix.weights.size / weights
            is_free = all(structure.layer_of[node] not in planning.obeyed for node in matrix.nodes)
            if share >= _WORTH_8_BITS * size and size <= room and is_free:
                room -= size
                reason = f"in 4 bits it would make {share:.1%} of the outputs' error, with {size:.2%} of the weights"
                yield from ((layer.node, reason) for layer in matrix.layers)

    def _settle_lookups(self, planning: Planning, matrix: Matrix) -> None:
        """A table is stored once if its lookups have the precision of the head that shares it."""
        heads = [decision for layer in matrix.layers if (decision := planning.nodes[layer.node.name]).block]
        for node in matrix.lookups:
            if planning.nodes[node.name].precision != self.name or planning.structure.layer_of[node] in planning.obeyed:
                continue
            if not heads:
                reason = "its table is only looked up, so 4 bits would save no time, and nothing could make up for them"
                _change(planning, node, self.wider.name, reason)
            elif heads[0].precision != self.name:
                _change(planning, node, self.wider.name, "it shares its table with a layer that has 8 bits")


def _heads(planning: Planning) -> Iterator[Node]:
    structure = planning.structure
    for layer in structure.layers:
        is_head = any(not structure.token_scores.isdisjoint(node.outputs) for node in layer.nodes)
        if is_head and layer.anchor in structure.weighted and layer not in planning.obeyed:
            yield layer.anchor


def _change(planning: Planning, anchor: Node, precision: str, reason: str) -> None:
    for node in planning.structure.layer_of[anchor].nodes:
        planning.nodes[node.name] = replace(planning.nodes[node.name], precision=precision, reason=reason)
