"""One streaming pass over calibration data, through ONNX Runtime."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.jobs import Job, is_shared
from halfstep.lowering.flow.open_bodies import bodies_of
from halfstep.ops.onnxruntime.session import Session
from halfstep.ops.onnxruntime.stepwise import Stepwise, Watcher
from halfstep.ops.op import Role
from halfstep.quantize.calibration.batch_padding import PaddedFeed
from halfstep.quantize.calibration.statistics import Statistics, TensorObserver, finite_magnitude
from halfstep.quantize.calibration.unseen_ranges import branch_ends
from halfstep.quantize.formats.table import is_quantised
from halfstep.quantize.plan import Decision
from halfstep.quantize.planning.channel_groups import channel_groups
from halfstep.quantize.planning.placement import place_rounding
from halfstep.quantize.planning.structure import Structure

_MOST_COLOURS = 4
_GROUP = 8
"""Feeds are summed in groups of this many with or without a cluster, so that the sums round alike."""

_Observed = tuple[int, dict[str, TensorObserver], dict[str, float]]


def calibrate(graph: Graph, feeds: Iterable[Feed], threads: int | None = None, ranges: bool = True) -> Statistics:
    """The result serves every calibrator, scheme and override. Memory does not grow with the number of feeds.

    Without `ranges` it serves only the formats that need no calibration, and is far quicker.
    """
    observers = {spec.name: TensorObserver(_colour_axis(spec)) for spec in graph.inputs if spec.dtype.kind == "f"}
    magnitudes: dict[str, float] = {}
    bodies = bodies_of(graph)
    if not is_quantised(bodies.graph_of(graph)):
        structure = Structure(graph)
        observers |= _observers_for_plans(structure) if ranges else {}
        magnitudes = dict.fromkeys(_stored_between_layers(structure), 0.0)
    hidden = {*observers, *magnitudes} - graph.tensor_names
    shown = bodies.closed(bodies.graph_of(graph), keeps_copies=True) if hidden else graph
    observe_group = _GroupObserver(
        shown, {name: observer.blank() for name, observer in observers.items()}, list(magnitudes), threads
    )
    job: Job[Iterable[Feed], _Observed] = Job(
        "Calibration", observe_group, argument=lambda group: group, trial=lambda group: list(group)[:1]
    )
    samples = 0
    for _, (count, found, sizes) in job.results(_in_groups(feeds)):
        samples += count
        magnitudes = {name: max(size, sizes[name]) for name, size in magnitudes.items()}
        for name, observer in observers.items():
            observer.merge(found.pop(name))
    if not samples:
        raise DataError("The calibration data holds no samples. Give at least one; a hundred typical ones are better.")
    tensors = {name: each.result() for name, each in observers.items() if each.has_seen_values or name not in hidden}
    for spec in graph.inputs:
        if (seen := tensors.get(spec.name)) and seen.non_finite and seen.histogram is None:
            raise DataError(
                f"The calibration data for the input '{spec.name}' is all NaN or infinite, so it gives no ranges. "
                "Check how it was made."
            )
    return Statistics(tensors, samples, magnitudes)


def _in_groups(feeds: Iterable[Feed]) -> Iterator[Iterable[Feed]]:
    for _, numbered in groupby(enumerate(feeds), lambda pair: pair[0] // _GROUP):
        group = (feed for _, feed in numbered)
        yield list(group) if is_shared() else group


@dataclass
class _GroupObserver:
    """Observes one group of feeds with fresh observers, here or on a cluster's worker."""

    graph: Graph
    blanks: dict[str, TensorObserver]
    sized: list[str]
    """The tensors of which only the magnitude is wanted."""
    threads: int | None

    def __call__(self, feeds: Iterable[Feed]) -> _Observed:
        samples, observers = 0, {name: blank.blank() for name, blank in self.blanks.items()}
        sizes = dict.fromkeys(self.sized, 0.0)
        for given in feeds:
            feed = check_feed(self.graph.inputs, given)
            padded = given if isinstance(given, PaddedFeed) else None

            def watch(name: str, value: np.ndarray, padded: PaddedFeed | None = padded) -> None:
                if observer := observers.get(name):
                    observer.observe(padded.without_padding(value, observer.channel_axis) if padded else value)
                if name in sizes:
                    sizes[name] = max(sizes[name], finite_magnitude(value))

            self._run(feed, watch)
            samples += padded.count if padded else next((len(value) for value in feed.values() if value.ndim), 1)
        return samples, observers, sizes

    def _run(self, feed: Feed, watch: Watcher) -> None:
        if self._stepwise:
            self._stepwise.run(feed, watch=watch)
        else:
            for name, value in {**feed, **(self._session.run(feed) if self._session else {})}.items():
                watch(name, value)

    @cached_property
    def _stepwise(self) -> Stepwise | None:
        """A session can give no tensor from inside a body."""
        return None if self.graph.tensor_names >= {*self.blanks, *self.sized} else Stepwise(self.graph, optimize=True)

    @cached_property
    def _session(self) -> Session | None:
        computed = [name for name in dict.fromkeys([*self.blanks, *self.sized]) if name in self.graph.producers]
        if not computed:
            return None
        return Session(self.graph, outputs=computed, threads=self.threads, fuse_quantised=False)


def _stored_between_layers(structure: Structure) -> list[str]:
    halves = {node.name: Decision("fp16") for node in structure.graph.nodes}
    return [tensor for tensor in place_rounding(structure, halves, lambda _: True) if tensor in structure.downstream]


def _observers_for_plans(structure: Structure) -> dict[str, TensorObserver]:
    """Any plan's scales are among those of the plan that rounds the most. Moved values inherit theirs."""
    everything = {node.name: Decision("int8") for node in structure.graph.nodes}
    axes = {name: -each.ndim for group in channel_groups(structure) for name, each in group.channels.items()}
    observers = {}
    for tensor, readers in place_rounding(structure, everything, lambda _: True).items():
        layers = [structure.weighted[node] for node in readers if node in structure.weighted]
        if layers:
            axis = min(layer.channel_axis for layer in layers)
            sample_rows = any(layer.is_linear for layer in layers) and structure.is_transformer
            observers[tensor] = TensorObserver(axis, sample_rows=sample_rows)
        elif any(structure.roles[node] is not Role.MOVE for node in readers):
            observers[tensor] = TensorObserver(axes.get(tensor))
    return {tensor: TensorObserver() for tensor in branch_ends(structure)} | observers


def _colour_axis(spec: TensorSpec) -> int | None:
    if spec.shape is None or len(spec.shape) != 4:
        return None
    sizes = {axis: size for axis in (-3, -1) if isinstance(size := spec.shape[axis], int)}
    return next((axis for axis, size in sizes.items() if size <= _MOST_COLOURS), None)
