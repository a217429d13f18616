"""Leaves the positions that an attention mask hides out of a model's outputs, as no program reads them."""

from contextlib import suppress

import numpy as np

from halfstep.errors import HalfstepError
from halfstep.ir.graph import Feed, Graph
from halfstep.ir.lazy import cached_property
from halfstep.ops.shapes import infer
from halfstep.tasks.tokens import attention_mask


class Padding:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._followers: dict[str, tuple[int, ...]] | None = None
        """For each output, the axes that follow the mask's length, counted from the end."""

    def strip(self, feed: Feed, outputs: Feed) -> Feed:
        """Rows with different masks become one long sequence."""
        mask = attention_mask(feed)
        if mask is None or mask.all() or mask.shape[1] == 1:
            return outputs
        if self._followers is None:
            self._followers = self._find_followers(feed, mask.shape[1])
        return {name: self._stripped(name, value, mask) for name, value in outputs.items()}

    def _stripped(self, name: str, value: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if not isinstance(value, np.ndarray):
            return value
        axes = [axis for axis in range(1, value.ndim) if value.shape[axis] == mask.shape[1]]
        if self._followers and name in self._followers:
            axes = [axis for axis in axes if axis - value.ndim in self._followers[name]]
        elif mask.shape[1] in self._feature_counts:
            axes = [axis for axis in axes if (axis, value.ndim) == (1, 3)]
        elif value.ndim == 4:  # The last axis may be an attention head's, whose size no weight shows.
            axes = [axis for axis in axes if axis == 2]
        if (mask == mask[0]).all():
            for axis in axes:
                value = value.compress(mask[0], axis)
        elif axes == [1] and len(value) == len(mask):
            value = value[mask][np.newaxis]
        return value

    def _find_followers(self, feed: Feed, length: int) -> dict[str, tuple[int, ...]]:
        """By inference at another length, where the model takes one. Otherwise sizes alone must tell."""
        specs = {spec.name: spec for spec in self._graph.inputs if spec.name in feed and spec.shape is not None}
        shapes = {name: feed[name].shape for name in specs}
        shorter = {
            name: tuple(
                size - 1 if axis and size == length and isinstance(declared, str) else size
                for axis, (size, declared) in enumerate(zip(shapes[name], spec.shape or (), strict=False))
            )
            for name, spec in specs.items()
        }
        followers = {}
        with suppress(HalfstepError):
            before, after = (infer(self._graph, each).types if shorter != shapes else {} for each in (shapes, shorter))
            for name in self._graph.output_names.intersection(before, after):
                sizes = list(zip(before[name].shape, after[name].shape, strict=False))
                followers[name] = tuple(
                    axis - len(sizes) for axis, pair in enumerate(sizes) if pair == (length, length - 1)
                )
        return followers

    @cached_property
    def _feature_counts(self) -> set[int]:
        """An axis of one of these sizes may hold features or classes, though it is as long as the mask."""
        weights = (value for value in self._graph.constants.values() if value.ndim <= 2 and value.dtype.itemsize < 8)
        return {size for value in weights for size in value.shape}
