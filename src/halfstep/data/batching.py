"""Which axis of each input counts samples, and how many the model takes at once."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from halfstep.model.graph import Graph, Shape, TensorSpec

_WITHIN_A_SAMPLE = re.compile(
    r"(n_|num_)?(seq(uence)?|time(steps)?|tokens|nodes|edges|points|height|width)(_?len(gth)?)?|len(gth)?", re.I
)
"""Names of free dimensions that are surely not a batch."""


@dataclass(frozen=True)
class Batching:
    axes: Mapping[str, int | None]
    """None for an input without a batch axis, such as a threshold."""
    fixed: int | None = None
    least: int = 1

    @property
    def has_axis(self) -> bool:
        return any(axis is not None for axis in self.axes.values())


def unbatched(inputs: Sequence[TensorSpec]) -> Batching:
    """Every sample is a whole feed."""
    return Batching(dict.fromkeys(spec.name for spec in inputs), fixed=1)


def batching_by_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Batching:
    return batching_of(graph.inputs)


def batching_of(inputs: Sequence[TensorSpec]) -> Batching:
    lead = max(inputs, key=lambda spec: (_free_axis(spec) == 0, len(spec.shape or ())), default=None)
    if lead is None or lead.shape == ():
        return unbatched(inputs)
    if (lead_axis := _free_axis(lead)) is not None:
        axes = {spec.name: _free_axis(spec, beside_free_batch=True) for spec in inputs}
        return Batching(axes, least=max(lead.min_shape[lead_axis], 1) if lead.min_shape else 1)
    assert lead.shape
    size = lead.shape[0]
    if not isinstance(size, int) or size == 0:
        return unbatched(inputs)
    axes = {spec.name: 0 if spec is lead or _has_rows(spec, size) else None for spec in inputs}
    return Batching(axes, fixed=size)


def _free_axis(spec: TensorSpec, beside_free_batch: bool = False) -> int | None:
    if spec.shape is None:
        return 0
    free = {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
    candidates = [axis for axis, name in free.items() if not _WITHIN_A_SAMPLE.fullmatch(name)]
    for axis in candidates:
        if re.fullmatch(r"batch(_?size)?", free[axis], re.I):
            return axis
    if 0 in candidates:
        return 0
    # A recurrent state is [layers, batch, width].
    return candidates[0] if beside_free_batch and len(free) == len(candidates) == 1 else None


def _has_rows(spec: TensorSpec, size: int) -> bool:
    """An input of shape [1] is a setting, which may be given once for all samples."""
    return bool(spec.shape and spec.shape != (1,) and (spec.shape[0] == size or _free_axis(spec) == 0))
