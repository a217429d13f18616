"""Linear layers and tables whose weights have a scale for each block of inputs. No tensor needs a range.

On a processor the input is rounded to bytes in the same blocks, at run time. A GPU multiplies floats.
"""

from dataclasses import replace

import numpy as np

from halfstep.ir.blocks import (
    BlockedWeights,
    blocked_weights_of,
    store_blocks,
    write_blocked_weights,
    write_rounded_blocks,
)
from halfstep.ir.graph import Graph, Node
from halfstep.ir.nibbles import INT4, UINT4
from halfstep.layers.tensor import U8
from halfstep.lowering.flow.open_bodies import bodies_of
from halfstep.quantize.block_rounding import Grid, Rounded, round_in_blocks
from halfstep.quantize.calibration.statistics import magnitude
from halfstep.quantize.formats.base import Planning, Rewrite, WholeLevels
from halfstep.quantize.matrices import Matrix
from halfstep.quantize.plan import Decision, Plan
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.quantize.weighted import Weighted

_BLOCKS = {"halfstep": (32, 16), "tensorrt": (64,)}
"""By scheme. A matrix gets the first that divides its inputs."""
_FEWEST_OUTPUTS = 32
_LEAST_TABLE_SHARE = 0.01
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)


class Blocked(WholeLevels):
    weighted_only = True
    fp16_margin = 1

    def grid(self, scheme: str, block: int) -> Grid:
        """TensorRT takes no zero points. ONNX Runtime's `x64quantprecision` breaks blocks of signed bytes."""
        return Grid(U8 if self.dtype != INT4 else INT4 if scheme == "tensorrt" else UINT4, block)

    def rounds_input(self, decision: Decision) -> bool:
        return False

    def why_no_form(self, structure: Structure, layer: Layer) -> str:
        if (matrix := structure.matrices.get(layer.anchor)) is None:
            return "only linear layers and tables have weights in blocks"
        if (outputs := matrix.weights.shape[1]) < _FEWEST_OUTPUTS:
            return f"it has only {outputs} {'outputs' if matrix.layers else 'rows'}, too few for blocks to pay"
        total = sum(each.weights.size for each in set(structure.matrices.values()))
        if not matrix.layers and matrix.weights.size < _LEAST_TABLE_SHARE * total:
            return f"its table holds under {_LEAST_TABLE_SHARE:.0%} of the weights"
        return ""

    def decide(self, planning: Planning, layer: Layer, wanted: Decision) -> Decision:
        structure, blocks = planning.structure, _BLOCKS[planning.scheme]
        inputs = len(structure.matrices[layer.anchor].weights)
        if (block := next((each for each in blocks if inputs % each == 0), None)) is None:
            return Decision("fp32", f"its {inputs} inputs do not divide into blocks of {blocks[-1]}")
        multiplies_bytes = planning.fast_half != "fp16" and planning.scheme != "tensorrt"
        is_rounded = multiplies_bytes and layer.anchor in structure.weighted and _rank(structure, layer.anchor)
        return replace(wanted, block=block, scaling="block" if is_rounded else None)

    def why_weights_stay_float(self, weight: np.ndarray) -> str:
        if _LARGEST_WEIGHT < (largest := magnitude(weight)) < np.inf:
            return f"its largest weight is {largest:.3g}, which would leave nothing of the others in its block"
        return super().why_weights_stay_float(weight)

    def why_plan_misfits(self, layer: Weighted, plan: Plan) -> str:
        if not layer.is_linear:
            return "only Gemm, MatMul and tables can have weights in blocks"
        return self._why_matrix_misfits(layer.matrix.T, plan.nodes[layer.node.name])

    def why_lookup_misfits(self, table: np.ndarray, decision: Decision) -> str:
        return self._why_matrix_misfits(table, decision)

    def _why_matrix_misfits(self, by_output: np.ndarray, decision: Decision) -> str:
        if not decision.block or by_output.shape[1] % decision.block:
            return f'it needs a "block" that divides its {by_output.shape[1]} inputs'
        if decision.scaling not in (None, "block"):
            return f"with weights in blocks its input cannot be scaled by {decision.scaling}"
        return self.why_weights_stay_float(by_output)

    def write_node(self, rewrite: Rewrite, node: Node) -> None:
        if (matrix := rewrite.structure.matrices.get(node)) is None:
            super().write_node(rewrite, node)
            return
        inputs, decision = [rewrite.read(node, tensor) for tensor in node.inputs], rewrite.plan.nodes[node.name]
        grid = self.grid(rewrite.plan.scheme, decision.block)
        weights = _write_matrix(rewrite, node, matrix, grid)
        if (layer := rewrite.structure.weighted.get(node)) is None:
            inputs[0] = weights
        else:
            if layer.output_axis:
                weights = rewrite.writer.insert("Transpose", f"{node.inputs[1]}/transposed", weights, perm=(1, 0))
            inputs[:2] = _input_of(rewrite, layer, inputs[0], decision), weights
        rewrite.writer.keep(replace(node, inputs=tuple(inputs)))


def planned_weights(engine: Graph, plan: Plan) -> dict[Node, str]:
    """The tensor of weights in blocks that each node of an engine reads, where its plan wrote one."""
    nodes = (node for node in engine.nodes if node.name in plan.nodes and plan.nodes[node.name].block)
    return {node: name for node in nodes for name in node.inputs[:2] if blocked_weights_of(engine, name)}


def planned_rounding(plan: Plan, matrix: Matrix, grid: Grid) -> Rounded | None:
    given = (plan.rounded.get(node.name) for node in matrix.nodes)
    return next((each for each in given if each and each.grid == grid), None)


def stored_roundings(engine: Graph, plan: Plan) -> dict[str, Rounded]:
    """What the plan's `rounded` was when it was written into the engine."""
    graph = bodies_of(engine).graph_of(engine)
    found = {node.name: blocked_weights_of(graph, name) for node, name in planned_weights(graph, plan).items()}
    return {name: _by_output(weights) for name, weights in found.items() if weights}


def widened_weights(weights: BlockedWeights) -> np.ndarray:
    values = _by_output(weights).values()
    return np.ascontiguousarray(values.T if weights.axis else values)


def _by_output(weights: BlockedWeights) -> Rounded:
    weights = weights if weights.axis else weights.transposed()
    return Rounded(weights.levels, weights.scales, weights.zero_points)


def _rank(structure: Structure, node: Node) -> int:
    """Of a linear layer's input, or 0 if only the data can tell."""
    return 2 if node.op == "Gemm" else structure.ranks.get(node.inputs[0], 0)


def _input_of(rewrite: Rewrite, layer: Weighted, stored: str, decision: Decision) -> str:
    if not decision.scaling or not (rank := _rank(rewrite.structure, layer.node)):
        return stored
    key = stored, rank, layer.input_channels, decision.block
    return rewrite.memo.recall(key, lambda: write_rounded_blocks(rewrite.writer, *key))


def _write_matrix(rewrite: Rewrite, reader: Node, matrix: Matrix, grid: Grid) -> str:
    """As [output, input], which is a table's layout too.

    A reader in a body gets nodes of its own, as nothing recognises weights in a tensor that a body only captures.
    """
    name = matrix.lookups[0].inputs[0] if matrix.lookups else matrix.layers[0].node.inputs[1]

    def store() -> tuple[str, ...]:
        rounded = planned_rounding(rewrite.plan, matrix, grid) or round_in_blocks(matrix.weights, grid)
        return store_blocks(rewrite.writer, name, *rounded)

    stored = rewrite.memo.recall((matrix, grid), store)
    key = stored, reader if reader.name in rewrite.structure.bodies.inner else None
    return rewrite.memo.recall(key, lambda: write_blocked_weights(rewrite.writer, name, stored, 1, grid.block))
