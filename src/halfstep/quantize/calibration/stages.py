"""Takes samples through a model together, and stops at each linear layer so that its weights can be changed.

NumPy multiplies at those layers, so ONNX Runtime holds no copy of their weights.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from halfstep.deadline import check_time
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, TensorSpec
from halfstep.ir.structure import live_nodes
from halfstep.ops.onnxruntime.piecewise import Piecewise
from halfstep.ops.onnxruntime.session import Session
from halfstep.quantize.weighted import Weighted

Values = Mapping[str, Any]
"""The tensors of one feed that later stages read."""


class Stages:
    def __init__(
        self, model: Graph, layers: Collection[Weighted], outputs: Sequence[TensorSpec], threads: int | None
    ) -> None:
        """It stops at `layers`, and keeps `outputs` to the end."""
        self._model, self._threads, self.outputs = model, threads, tuple(outputs)
        self._stops = {layer.node.name: layer for layer in layers}
        ends = [*(spec.name for spec in outputs), *(layer.node.outputs[0] for layer in layers)]
        graph = replace(model, nodes=live_nodes(model.nodes, ends), outputs=self.outputs)
        self._read = {*graph.consumers, *graph.output_names}
        self._cut = Piecewise(
            graph, True, lambda piece: Session(piece, threads=1).run, lambda node: self._stops.get(node.name)
        )

    def __iter__(self) -> Iterator[tuple[int, Weighted | None]]:
        """Each stage's place, and its layer if it is one."""
        for at, nodes in enumerate(self._cut.pieces):
            check_time()
            yield at, self._stops.get(nodes[0].name)
            self._cut.close(at)

    def __len__(self) -> int:
        return len(self._cut.pieces)

    def is_read(self, layer: Weighted) -> bool:
        """A layer whose result leads to no later stop and to no output is not computed."""
        return layer.node.outputs[0] in self._read

    def start(self, feeds: Sequence[Feed]) -> list[Values]:
        return [{name: np.asarray(each) for name, each in check_feed(self._model.inputs, f).items()} for f in feeds]

    def advance(self, at: int, feeds: list[Values], weights: np.ndarray | None = None) -> None:
        """Takes each feed past a stage. `weights` are [input, output], and replace the layer's own."""
        layer = self._stops.get(self._cut.pieces[at][0].name)
        if layer or len(feeds) == 1 or self._threads == 1:
            for place in range(len(feeds)):
                self._advance_one(at, layer, weights, feeds, place)
            return
        step = partial(self._advance_one, at, None, None, feeds)
        step(0)  # It opens the session that the others share.
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(step, range(1, len(feeds))))

    def finish(self, at: int, feeds: Sequence[Values], weights: np.ndarray | None = None) -> Sequence[Values]:
        """The outputs of feeds that have reached a stage, with `weights` in that one alone."""
        feeds = list(feeds)
        for later in range(at, len(self)):
            self.advance(later, feeds, weights if later == at else None)
        return feeds

    def _advance_one(
        self, at: int, layer: Weighted | None, weights: np.ndarray | None, feeds: list[Values], place: int
    ) -> None:
        values = feeds[place]
        if layer is None:
            values = {**values, **self._cut.results(at, values)}
        elif self.is_read(layer):
            product = self._product(layer, layer.matrix if weights is None else weights, values)
            values = {**values, layer.node.outputs[0]: product}
        feeds[place] = self._cut.needed_after(at, values)

    def _product(self, layer: Weighted, weights: np.ndarray, values: Values) -> np.ndarray:
        node, source = layer.node, values[layer.source]
        with np.errstate(all="ignore"):
            result = (source.reshape(-1, len(weights)) @ weights).reshape(*source.shape[:-1], weights.shape[1])
            if (alpha := node.attributes.get("alpha", 1)) != 1:
                result *= alpha
            if bias := node.padded_inputs(3)[2]:
                result += node.attributes.get("beta", 1) * values.get(bias, self._model.constants.get(bias))
        return np.asarray(result)
