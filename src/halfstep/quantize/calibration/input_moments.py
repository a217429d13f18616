"""A second pass over some calibration data, for the second moments of what each weighted layer multiplies."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from halfstep import progress
from halfstep.deadline import check_time
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Graph
from halfstep.ops.onnxruntime.session import Session
from halfstep.quantize.calibration.statistics import Samples
from halfstep.quantize.weighted import Weighted

_WIDEST = 1152
"""More inputs are cut into runs whose moments are kept apart, so that time and memory go with the number of weights."""
_MOST_FEEDS = 64
_ROWS_PER_INPUT, _FEWEST_ROWS = 8, 4096
_LARGEST_TO_SQUARE = 1e15


@dataclass(eq=False)
class InputMoments:
    runs: list[slice]
    """Of a group's inputs, which are its channels with their taps."""
    sums: list[np.ndarray]
    """For each run, the sums of its inputs' products as [group, input, input]."""
    rows: int = 0

    @classmethod
    def empty(cls, layer: Weighted) -> "InputMoments":
        inputs = layer.blocks[0, 0].size
        width = -(-inputs // -(-inputs // _WIDEST))
        runs = [slice(start, min(start + width, inputs)) for start in range(0, inputs, width)]
        return cls(runs, [np.zeros((layer.groups, *[run.stop - run.start] * 2), np.float32) for run in runs])

    @property
    def width(self) -> int:
        return self.runs[0].stop

    def add(self, rows: np.ndarray) -> None:
        """`rows` are [row, group, input]."""
        rows = rows[(np.abs(rows) < _LARGEST_TO_SQUARE).all(axis=(1, 2))]
        self.rows += len(rows)
        for run, sums in zip(self.runs, self.sums, strict=True):
            part = np.ascontiguousarray(rows[:, :, run].swapaxes(0, 1))
            sums += part.swapaxes(1, 2) @ part


def input_moments(graph: Graph, layers: Sequence[Weighted], samples: Samples) -> dict[str, InputMoments]:
    """By node, for convolutions and linear layers outside bodies. Those that read the same windows share theirs."""
    examples = {_windows_of(layer): layer for layer in layers}
    found = {key: InputMoments.empty(layer) for key, layer in examples.items()}
    session = Session(graph, [layer.source for layer in layers if layer.source in graph.producers], samples.threads)
    count, rng = min(len(samples.feeds), _MOST_FEEDS), np.random.default_rng(0)
    for number in progress.track(range(count if layers else 0), "Measuring correlations"):
        check_time()
        values = check_feed(graph.inputs, samples.feeds[number * len(samples.feeds) // count])
        values |= session.run(values)
        for key, layer in examples.items():
            wanted = -(-max(_ROWS_PER_INPUT * found[key].width, _FEWEST_ROWS) // count)
            if (value := values[layer.source]).size:
                found[key].add(_sampled_rows(layer, value, wanted, rng))
    return {layer.node.name: found[_windows_of(layer)] for layer in layers}


def _windows_of(layer: Weighted) -> Hashable:
    dilations = tuple(layer.node.attributes.get("dilations", ()))
    return layer.source, layer.channel_axis, layer.groups, layer.weight.shape[2:], dilations


def _sampled_rows(layer: Weighted, value: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """Windows are centred on any pixel. Strides and uneven padding would hardly change their moments."""
    pixels = value.reshape(-1, value.shape[-1]) if layer.is_linear else np.moveaxis(value, 1, -1)
    total = pixels[..., 0].size
    sample, *centre = np.unravel_index(rng.choice(total, min(wanted, total), replace=False), pixels.shape[:-1])
    if layer.is_linear:
        return pixels[sample][:, None]
    kernel, sizes = np.array(layer.weight.shape[2:]), np.array(value.shape[2:])[:, None, None]
    dilations = np.array(layer.node.attributes.get("dilations") or np.ones_like(kernel))
    offsets = (np.indices(tuple(kernel)).reshape(len(kernel), -1) - (kernel[:, None] - 1) // 2) * dilations[:, None]
    places = np.array(centre)[:, :, None] + offsets[:, None]
    is_inside = ((places >= 0) & (places < sizes)).all(axis=0)
    windows = np.where(is_inside[..., None], pixels[sample[:, None], *places.clip(0, sizes - 1)], np.float32(0))
    return windows.swapaxes(1, 2).reshape(len(sample), layer.groups, -1)
