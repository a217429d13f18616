"""Rounds a model's matrices from first to last, so that each makes up for its own errors and for those before it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from halfstep import progress
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, Node
from halfstep.ops.onnxruntime.stepwise import Stepwise
from halfstep.ops.shapes import declared_shapes
from halfstep.quantize.block_rounding import Grid, Rounded, round_in_blocks
from halfstep.quantize.calibration.drift import InputDrift
from halfstep.quantize.calibration.stages import Stages, Values
from halfstep.quantize.calibration.statistics import Samples
from halfstep.quantize.matrices import Matrix
from halfstep.quantize.planning.structure import Structure
from halfstep.quantize.weighted import Weighted

ROWS = 16384
"""Of a transformer, these are tokens."""
_ROWS_IN_BODIES = 4096
_MOST_FEEDS = 1024


def compensated_matrices(structure: Structure, grids: Mapping[Matrix, Grid], samples: Samples) -> dict[Matrix, Rounded]:
    """Tables that no layer multiplies by are left out."""
    outer = outer_layers(structure, grids)
    inner = [matrix for matrix in grids if matrix.layers and matrix.layers[0] not in outer]
    rounded = dict(_rounded_in_bodies(structure, {matrix: grids[matrix] for matrix in inner}, samples)) if inner else {}
    if not outer:
        return rounded
    stages = Stages(scoring_every_token(structure), outer, (), samples.threads)
    exact = stages.start(enough_feeds(stages, samples.feeds, ROWS))
    ours, measured = list(exact), dict[str, InputDrift]()
    for at, layer in progress.track(stages, "Rounding weights"):
        weights = None
        if layer:
            if (matrix := structure.matrices[layer.node]) not in rounded:
                if layer.source not in measured:
                    measured.clear()
                    measured[layer.source] = _drift_at(layer, exact, ours)
                # What suits one reader of shared weights would mislead the others.
                aim = measured[layer.source].corrected(matrix.weights) if len(matrix.nodes) == 1 else matrix.weights
                rounded[matrix] = round_in_blocks(aim, grids[matrix], measured[layer.source].feedback)
            weights = rounded[matrix].values() if stages.is_read(layer) else None
        stages.advance(at, exact)
        stages.advance(at, ours, weights)
    return rounded


def outer_layers(structure: Structure, grids: Mapping[Matrix, Grid]) -> list[Weighted]:
    return [layer for matrix in grids for layer in matrix.layers if layer.node.name not in structure.bodies.inner]


def scoring_every_token(structure: Structure) -> Graph:
    """A head that reads only the last position could be given any, so it is calibrated on them all."""
    model, picks = structure.model, set[Node]()
    for head in (each for each in structure.weighted.values() if each.node.outputs[0] in structure.token_scores):
        pick = model.producers.get(head.source)
        if pick and pick.op in ("Slice", "Gather") and len(model.consumers[head.source]) == 1:
            shape = declared_shapes(model).get(pick.inputs[0])
            if pick.inputs[0] in structure.features and shape and shape[-1] == head.input_channels:
                picks.add(pick)
    nodes = (
        Node("Identity", each.name, each.inputs[:1], each.outputs) if each in picks else each for each in model.nodes
    )
    return replace(model, nodes=tuple(nodes))


def enough_feeds(stages: Stages, feeds: Sequence[Feed], rows: int) -> list[Feed]:
    """From all over the data. One feed is run, and the others' rows are taken to go with their sizes."""
    shuffled = _shuffled(feeds)
    chosen, most = [next(shuffled)], 1
    values = stages.start(chosen)
    for at, layer in stages:
        most = max(most, len(rows_of(layer, values[0]))) if layer else most
        stages.advance(at, values)
    left = (rows / most - 1) * _size_of(chosen[0])
    while left > 0 and (feed := next(shuffled, None)) is not None:
        chosen.append(feed)
        left -= _size_of(feed)
    return chosen


def rows_of(layer: Weighted, values: Values) -> np.ndarray:
    return np.asarray(values[layer.source].reshape(-1, layer.input_channels))


def _shuffled(feeds: Sequence[Feed]) -> Iterator[Feed]:
    return (feeds[place] for place in np.random.default_rng(0).permutation(len(feeds))[:_MOST_FEEDS].tolist())


def _size_of(feed: Feed) -> int:
    return sum(np.size(value) for value in feed.values())


def _drift_at(layer: Weighted, exact: Sequence[Values], ours: Sequence[Values]) -> InputDrift:
    """Where the data decides a size, FP32's rows may be others than ours."""
    read, right = ([rows_of(layer, each) for each in side] for side in (ours, exact))
    return InputDrift(read, [a if a.shape == b.shape else b for a, b in zip(right, read, strict=True)])


def _rounded_in_bodies(
    structure: Structure, grids: Mapping[Matrix, Grid], samples: Samples
) -> Iterator[tuple[Matrix, Rounded]]:
    """A run cannot stop inside a branch or a loop, so these layers make up only for their own errors."""
    rows: dict[str, list[np.ndarray]] = {layer.source: [] for matrix in grids for layer in matrix.layers}
    counts = dict.fromkeys(rows, 0)

    def watch(name: str, value: np.ndarray) -> None:
        if name in rows and counts[name] < _ROWS_IN_BODIES:
            rows[name].append(value.reshape(-1, value.shape[-1])[: _ROWS_IN_BODIES - counts[name]])
            counts[name] += len(rows[name][-1])

    model = Stepwise(structure.bodies.closed(structure.graph, keeps_copies=True), optimize=True)
    for feed in progress.track(_shuffled(samples.feeds), "Measuring correlations"):
        before = sum(counts.values())
        model.run(check_feed(structure.model.inputs, feed), watch=watch)
        if 0 < before == sum(counts.values()):
            break
    for matrix, grid in progress.track(grids.items(), "Rounding weights"):
        if seen := [each for layer in matrix.layers for each in rows[layer.source]]:
            yield matrix, round_in_blocks(matrix.weights, grid, InputDrift(seen).feedback)
