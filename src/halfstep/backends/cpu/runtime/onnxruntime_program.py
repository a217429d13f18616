"""The program of a model that ONNX Runtime runs whole. It needs no arena, so a call copies nothing."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from halfstep.backends.base import deliver
from halfstep.backends.segments import Segments
from halfstep.layers.kinds import Network, Segment


class Handover:
    def __init__(self, network: Network, segments: Segments) -> None:
        (layer,) = network.layers
        self.layers = [(layer, "onnxruntime")]
        self._call = segments.call_for(layer)
        self._inputs = [network.inputs.index(tensor) for tensor in layer.inputs]
        self._outputs = [(name, layer.outputs.index(tensor)) for name, tensor in network.outputs.items()]

    @staticmethod
    def suits(network: Network) -> bool:
        if len(network.layers) != 1 or not isinstance((layer := network.layers[0]).core, Segment):
            return False
        outputs = list(network.outputs.values())
        are_its_own = set(outputs) <= set(layer.outputs) and len(set(outputs)) == len(outputs)
        return are_its_own and set(layer.inputs) <= set(network.inputs)

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        made = self._call([inputs[index] for index in self._inputs])
        if out:
            return {name: deliver(name, made[index], out) for name, index in self._outputs}
        return {name: made[index] for name, index in self._outputs}

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        started = time.perf_counter()
        self.run(inputs)
        return [time.perf_counter() - started]
