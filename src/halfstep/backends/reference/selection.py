"""Compaction and non-maximum suppression in NumPy. Overlaps are float32, as a threshold must fall alike everywhere."""

from collections.abc import Sequence

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Compaction, Suppression
from halfstep.layers.tensor import F32, I32


def compaction(core: Compaction, inputs: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    found, result = np.array(np.nonzero(inputs[0])), np.zeros(shape, I32)
    result[:, : found.shape[1]], result[:, -1] = found, found.shape[1]
    return result


def suppression(core: Suppression, inputs: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    boxes, scores, least_score, most_overlap = (each.astype(F32) for each in inputs[:4])
    boxes, limit = np.broadcast_to(boxes, (*scores.shape, 4)), min(int(inputs[4]), shape[2])
    passes = scores >= least_score if core.takes_equal_score else scores > least_score
    result = np.full(shape, -1, I32)
    for group in np.ndindex(shape[:2]):
        places = np.argwhere(passes[group])
        places = places[np.argsort(-scores[group][passes[group]], kind="stable")[: core.most_candidates]]
        corners = boxes[group][places[:, 0], places[:, 1]]
        for rank in range(limit):
            if not len(places):
                break
            result[group][rank] = places[0, : shape[3]]
            overlaps = _overlaps_with_first(core, corners)
            is_dropped = overlaps >= most_overlap if core.drops_equal_overlap else overlaps > most_overlap
            is_dropped &= core.across_classes | (places[:, 1] == places[0, 1])
            is_dropped[0] = True
            places, corners = places[~is_dropped], corners[~is_dropped]
    return result


def _overlaps_with_first(core: Suppression, corners: np.ndarray) -> np.ndarray:
    starts, ends = corners[:, :2], corners[:, 2:]
    areas = (np.abs(ends - starts) + core.area_margin).prod(axis=1)
    if core.orders_corners:
        starts, ends = np.minimum(starts, ends), np.maximum(starts, ends)
    sides = np.minimum(ends, ends[0]) - np.maximum(starts, starts[0])
    shared = (np.where((sides >= 0).all(axis=1, keepdims=True), sides, 0) + core.overlap_margin).prod(axis=1)
    unions = areas + areas[0] - shared
    return np.where(unions > 0, shared / unions, 0)
