"""Holds each of B's layers against A: its own error, what it inherits, and its effect on the outputs.

Only one batch's tensors are kept at a time.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from halfstep.diagnose.diff.alignment import Alignment, Link, Pair
from halfstep.diagnose.diff.error_sums import OutputSquares, TensorError, channel_axis
from halfstep.diagnose.figures import LayerError
from halfstep.errors import DataError
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Node
from halfstep.ir.quantization import FLOAT8
from halfstep.jobs import Job
from halfstep.layers.kinds import Attention, BlockedMatMul, Convolution, Depthwise, Layer, MatMul, Normalization
from halfstep.measure.accuracy.padding import Padding
from halfstep.quantize.formats.table import format_named, own_precision
from halfstep.runtime.findings import user_names
from halfstep.runtime.probe import Probe, Stored


@dataclass(frozen=True)
class Row:
    figures: LayerError
    nodes: tuple[Node, ...]
    """All of B's nodes whose error is in `own`."""


@dataclass
class _Tally:
    figures: LayerError
    nodes: tuple[Node, ...]
    tensors: dict[str, TensorError] = field(default_factory=dict)
    effect: OutputSquares | None = None

    def merged(self, later: "_Tally") -> "_Tally":
        for name, error in later.tensors.items():
            if self.tensors.setdefault(name, error) is not error:
                self.tensors[name].merge(error)
        if self.effect and later.effect:
            self.effect.merge(later.effect)
        return replace(self, effect=self.effect or later.effect)


class LayerComparison:
    def __init__(self, pair: Pair, *, inherited: bool = True) -> None:
        self._pair, self._inherited = pair, inherited
        self._padding = Padding(pair.graph_a)
        self.tallies: dict[str, _Tally] = {}
        self.signal = OutputSquares(pair.a.outputs)
        """A's outputs, which effects are relative to."""

    def add(self, feed: Feed, *, effects: bool) -> None:
        aligned = self._pair.at(feed)
        feed_a, feed_b = check_feed(self._pair.a.inputs, feed), self._pair.feed_for_b(feed)
        in_a = aligned.a.run(feed_a)
        outputs = self._padding.strip(feed, aligned.a.outputs(in_a))
        own, whole = aligned.b.inputs(feed_b), aligned.b.inputs(feed_b)
        last_readers = {tensor.root: layer for layer in aligned.b.network.layers for tensor in layer.reads}
        with np.errstate(all="ignore"):
            self.signal.add(outputs)
            for layer in aligned.b.network.layers:
                own |= aligned.b.run_layer(layer, own)
                if self._inherited:
                    whole |= aligned.b.run_layer(layer, whole)
                tally = self._tally(aligned, layer)
                results = {link: link.b.real(own) for link in aligned.measured(layer)}
                self._count_errors(tally, layer, results, in_a, whole)
                if effects and results:
                    tally.effect = tally.effect or OutputSquares(self._pair.a.outputs)
                    moved = outputs_with(aligned.a, aligned.put_in_a(results, in_a), in_a)
                    tally.effect.add(outputs, self._padding.strip(feed, moved))
                for link in filter(None, map(aligned.links.get, layer.outputs)):
                    own[link.b.root] = link.b.holding(link.expected(in_a), own)
                for root in (tensor.root for tensor in layer.reads if last_readers[tensor.root] is layer):
                    own.pop(root, None)
                    whole.pop(root, None)

    def add_each(self, feeds: Iterable[tuple[Feed, bool]]) -> Iterator[None]:
        """As `add`, for feeds and their `effects`, in a way that a cluster can share. Yields after each feed."""
        job: Job[tuple[Feed, bool], tuple[dict[str, _Tally], OutputSquares]] = Job(
            "Measuring layers",
            partial(_compare_one, self._pair, self._inherited),
            argument=lambda item: item,
            trial=lambda item: (item[0], False),
        )
        for _, (tallies, signal) in job.results(feeds):
            self.signal.merge(signal)
            for name, tally in tallies.items():
                self.tallies[name] = self.tallies[name].merged(tally) if name in self.tallies else tally
            yield

    def rows(self) -> list[Row]:
        return [Row(self._figures(tally), tally.nodes) for tally in self.tallies.values()]

    def _tally(self, aligned: Alignment, layer: Layer) -> _Tally:
        if layer.name not in self.tallies:
            # A device without FP8 holds those values in FP16, but it is FP8 that rounded them.
            formats = (format_named(own_precision(self._pair.graph_b, node)) for node in layer.nodes)
            precision = next((each.name for each in formats if each.dtype in FLOAT8), layer.precision)
            figures = LayerError(layer.name, user_names(layer), layer.core.kind, precision)
            self.tallies[layer.name] = _Tally(figures, aligned.nodes_behind(layer))
        return self.tallies[layer.name]

    def _count_errors(
        self, tally: _Tally, layer: Layer, results: Mapping[Link, np.ndarray], in_a: Stored, whole: Stored
    ) -> None:
        for link, result in results.items():
            if (error := tally.tensors.get(link.original)) is None:
                axis = _channel_axis(layer, result.ndim, channel_axis(self._pair.graph_a, link.original))
                error = tally.tensors[link.original] = TensorError(axis)
            error.add(link.expected(in_a), result, link.b.real(whole) if self._inherited else None)

    def _figures(self, tally: _Tally) -> LayerError:
        if not tally.tensors:
            return tally.figures
        name, error = max(tally.tensors.items(), key=lambda item: item[1].errors()[0])
        own, inherited, total = error.errors()
        figures = replace(
            tally.figures,
            tensor=name,
            own=own,
            worst_channel=max(each.worst_channel for each in tally.tensors.values()),
            non_finite=error.non_finite,
        )
        if self._inherited:
            figures = replace(figures, inherited=inherited, total=total)
        if tally.effect:
            effect = tally.effect.against(self.signal)
            figures = replace(figures, effect=effect.typical, worst_effect=effect.worst)
        return figures


def _compare_one(pair: Pair, inherited: bool, item: tuple[Feed, bool]) -> tuple[dict[str, _Tally], OutputSquares]:
    alone = LayerComparison(pair, inherited=inherited)
    alone.add(item[0], effects=item[1])
    return alone.tallies, alone.signal


def outputs_with(probe: Probe, changes: Stored, stored: Stored) -> Feed:
    """No outputs, if the change makes the model fail, as a ruined index can."""
    changes = {t: content for t, content in changes.items() if not np.array_equal(content, stored[t])}
    try:
        return probe.outputs_with(changes, stored)
    except DataError:
        return {}


def _channel_axis(layer: Layer, rank: int, by_neighbours: int | None) -> int | None:
    if rank < 2:
        return None
    if by_neighbours:
        return by_neighbours
    if isinstance(layer.core, MatMul | BlockedMatMul | Attention | Normalization):
        return -1
    return 1 if rank > 3 or isinstance(layer.core, Convolution | Depthwise) else -1
