"""The steps of a recurrent layer, one direction at a time."""

from collections.abc import Sequence

import numpy as np

from halfstep.backends.reference.formulas import evaluate
from halfstep.ir.graph import Shape
from halfstep.layers.cells import Source
from halfstep.layers.kinds import Recurrence


def recurrence(core: Recurrence, inputs: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    given, result = core.named(inputs), np.zeros(shape, np.float32)
    steps, samples = len(given.projected), np.arange(shape[1])
    lengths = np.broadcast_to(steps if given.lengths is None else given.lengths.ravel(), samples.shape)
    if np.any((lengths < 0) | (lengths > steps)):
        raise IndexError
    for direction, is_backward in enumerate(core.backwards):
        states, vectors = (
            [np.broadcast_to(each, shape[1:])[:, direction].astype(np.float32) for each in group]
            for group in (given.initial, given.vectors)
        )
        weights = np.split(given.weights[direction].astype(np.float64), core.gates, axis=1)
        for step in range(steps):
            is_running = step < lengths
            times = np.where(is_running & is_backward, lengths - 1 - step, step)
            projected = np.split(given.projected[times, samples, direction], core.gates, axis=1)
            new = _step(core, weights, {"projected": projected, "state": states, "vector": vectors})
            states = [np.where(is_running[:, None], *pair) for pair in zip(new, states, strict=True)]
            if core.gives_steps:
                result[times, samples, direction] = np.where(is_running[:, None], states[0], 0)
        for place, number in enumerate(core.last_states, -len(core.last_states)):
            result[place, :, direction] = np.where(lengths[:, None] > 0, states[number], 0)
    return result


def _step(core: Recurrence, weights: list[np.ndarray], values: dict[Source, list[np.ndarray]]) -> list[np.ndarray]:
    results, values["product"] = values["state"], []
    for stage in core.stages:
        values["product"] += [results[0] @ weights[gate] for gate in stage.gates]
        operands = [values[source][number] for source, number in stage.operands]
        results = values["earlier"] = evaluate(stage.formula, operands)
    return results
