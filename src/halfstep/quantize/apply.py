"""Write a plan into a graph, so that every rounding point is an ordinary ONNX node."""

from halfstep.ir.graph import Graph
from halfstep.ir.writer import GraphWriter
from halfstep.quantize.formats.base import Rewrite
from halfstep.quantize.formats.table import FORMATS, format_named
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.placement import place_rounding
from halfstep.quantize.planning.plan_check import check_fit
from halfstep.quantize.planning.structure import Structure


def apply_plan(graph: Graph, plan: Plan) -> Graph:
    """The user's nodes and tensors keep their names; readers are pointed at rounded copies."""
    structure = Structure(graph)
    check_fit(structure, plan)
    scaled = plan.tensors.keys() | plan.channels.keys()
    placement = place_rounding(structure, plan.nodes, scaled.__contains__, plan.storage)
    rewrite = Rewrite(structure, plan, placement, GraphWriter(graph), FORMATS)
    for node in graph.nodes:
        format_named(plan.nodes[node.name].precision).write_node(rewrite, node)
    return rewrite.writer.finish()
