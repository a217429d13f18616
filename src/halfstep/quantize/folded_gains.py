"""The metadata in which an export lists the gains that it folded into weights, in the form of a plan's "gains"."""

import json
from dataclasses import replace

import numpy as np

from halfstep.errors import UsageError
from halfstep.ir.graph import Graph
from halfstep.quantize.gains import ByTensor, misfit_source, shaped
from halfstep.quantize.plan import Gains, as_vector
from halfstep.quantize.plan_reader import gains_from_json

_KEY = "halfstep_gains"


def folded_gains(graph: Graph) -> dict[str, np.ndarray]:
    """Nothing if another tool has changed the graph, so that they no longer fit it."""
    try:
        gains = gains_from_json(json.loads(graph.header.properties.get(_KEY, "{}")))
    except (ValueError, UsageError):
        return {}
    return {} if misfit_source(graph, gains) else shaped(gains)


def listing_gains(graph: Graph, added: ByTensor) -> Graph:
    """On top of those that it has, if its model was itself an export."""
    gains = folded_gains(graph)
    gains |= {name: each * gains.get(name, 1) for name, each in added.items()}
    entry = json.dumps({name: vars(Gains(as_vector(each.ravel()), -each.ndim)) for name, each in gains.items()})
    return replace(graph, header=replace(graph.header, properties={**graph.header.properties, _KEY: entry}))
