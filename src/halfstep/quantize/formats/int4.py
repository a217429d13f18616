"""INT4: weights in blocks, of which those that suffer most have 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfstep.quantize.formats.base import Format, Planning
from halfstep.quantize.formats.blocked import Blocked
from halfstep.quantize.matrices import Matrix
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.structure import Layer


@dataclass(frozen=True)
class Int4(Blocked):
    wider: Blocked

    def prefers_fp16_storage(self, planning: Planning) -> bool:
        return planning.fast_half == "fp16"

    def stand_in(self, planning: Planning, layer: Layer, wanted: Format) -> Format:
        has_blocks = wanted.name == self.wider.name and layer.anchor in planning.structure.matrices
        return self.wider if has_blocks else wanted

    def widths(self, of_device: Sequence[str]) -> tuple[str, ...]:
        return self.wider.name, *of_device

    def before_placement(self, planning: Planning, plan: Plan) -> Plan:
        if any(decision.precision == self.name for decision in planning.nodes.values()):
            for matrix in dict.fromkeys(planning.structure.matrices.values()):
                self._settle_table(planning, matrix)
        return plan

    def _settle_table(self, planning: Planning, matrix: Matrix) -> None:
        """A table is stored once if its lookups have the precision of the head that shares it."""
        heads = [planning.nodes[layer.node.name] for layer in matrix.layers]
        for lookup in matrix.lookups:
            layer, decision = planning.structure.layer_of[lookup], planning.nodes[lookup.name]
            if not decision.block or layer in planning.obeyed or lookup.name in planning.adjustments.widened:
                continue
            if head := next((each for each in heads if each.block), None):
                reason = "" if head.precision == self.name else "it shares its table with a layer that has 8 bits"
                decision = replace(decision, precision=head.precision, reason=reason)
            else:
                reason = "its table is only looked up, so nothing can make up for its errors, and bytes cost no time"
                decision = replace(decision, precision=self.wider.name, reason=reason)
            planning.nodes.update((node.name, decision) for node in layer.nodes)
