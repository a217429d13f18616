"""Engines and networks of test models, with no tuning."""

from halfstep.lowering.lower import Lowerer
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.target import Target


def engine_of(model, device="cpu", threads=1, **options):
    return open_engine(read_engine_file(model), Target(device, threads, **options))


def network_of(graph, **shapes):
    return Lowerer(graph).lower(default_shapes(graph, shapes))


def kinds_of(network):
    return [layer.core.kind for layer in network.layers]
