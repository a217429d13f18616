"""The part of an engine that lies after the first point where the data decides a size or a branch.

To the commands that work layer by layer it is one last layer, as its own layers differ from call to call.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.ir.graph import Graph, Node
from halfstep.layers.expression import Formula
from halfstep.layers.kinds import Layer, Network, Remainder
from halfstep.layers.tensor import Tensor
from halfstep.lowering.flow.steps import Control, Flow, Region
from halfstep.runtime.flow.region import RegionRunner, Tensors, blank
from halfstep.runtime.flow.rehearsal import HOST, USUAL_GUESSES, Rehearsal, stand_in
from halfstep.runtime.flow.runner import FlowRunner, Walker
from halfstep.runtime.graph_compiler import Toolchain

_RUN = Walker()


class EngineFlow:
    """An engine's first region is lowered as any graph is. The remainder is its other steps."""

    def __init__(self, flow: Flow, toolchain: Toolchain) -> None:
        first, graph = flow.steps[0], flow.graph
        assert isinstance(first, Region)
        self.toolchain, self.runner = toolchain, FlowRunner(flow, toolchain, first_step=1)
        self._inputs = {spec.name: spec for spec in graph.inputs}
        reads = dict.fromkeys([*(name for step in flow.steps[1:] for name in step.reads), *flow.results])
        nodes = dict.fromkeys(node for step in flow.steps[1:] for node in _nodes_of(step))
        self.core = Remainder(
            tuple(nodes),
            tuple(name for name in reads if name in self._inputs or name in first.outputs),
            tuple(spec.name for spec in graph.outputs),
        )
        self._copies = dict(zip(self.core.output_names, flow.results, strict=True))
        self._dtypes = {spec.name: spec.dtype for spec in graph.outputs}
        self.first_graph: Graph = replace(first.graph, inputs=graph.inputs)
        self.rehearsal: Rehearsal | None = None
        """For the shapes that the engine was tuned for, or else for the first that it met."""

    def joined_to(self, first: Network) -> Network:
        """An output that the first region finishes stays its own."""
        given = {tensor.name: tensor for tensor in first.inputs} | first.outputs
        made = {name: Tensor(name, (), dtype, opaque=True, is_unsized=True) for name, dtype in self._dtypes.items()}
        core, outputs = self.core, {name: first.outputs.get(self._copies[name], made[name]) for name in made}
        name = next((node.name for node in core.nodes if node.user_names), core.nodes[0].name)
        inputs = tuple(given[each] for each in core.input_names)
        layer = Layer(f"{name} (and after)", core.nodes, core, inputs, (), Formula((), ()), (), tuple(made.values()))
        return Network(first.inputs, (*first.layers, layer), outputs, first.tensors)

    def rehearse(self, network: Network, guesses: tuple[int, ...] = USUAL_GUESSES) -> Rehearsal:
        """`network` has no terms."""
        rehearsal = Rehearsal(guesses)
        tensors: Tensors = dict(zip(self.core.input_names, map(stand_in, network.layers[-1].inputs), strict=True))
        tensors |= rehearsal.results_of(before_remainder(network), self.toolchain.compile)
        for name, spec in self._inputs.items():
            if spec.value_range and tensors.get(name) is not None:
                tensors[name] = np.resize(np.array(spec.value_range.usual, spec.dtype), tensors[name].shape)
        self.runner.run(tensors, rehearsal)
        return rehearsal

    def adopt(self, rehearsal: Rehearsal) -> None:
        """A region that is sure to meet the shapes that it met there gets a program for just those."""
        self.rehearsal = rehearsal
        for call, _, is_certain in rehearsal.regions:
            if is_certain:
                call.compiler.tuned_shapes = call.shapes


def _nodes_of(step: Region | Control) -> Sequence[Node]:
    if isinstance(step, Region):
        return step.graph.nodes
    return [step.node, *(node for body in step.bodies.values() for each in body.steps for node in _nodes_of(each))]


def before_remainder(network: Network) -> Network:
    """Its outputs are what the remainder reads, by their names there, and the network's other outputs."""
    if not network.layers or not isinstance((last := network.layers[-1]).core, Remainder):
        return network
    handed = {name: t for name, t in zip(last.core.input_names, last.inputs, strict=True) if t not in network.inputs}
    others = {name: t for name, t in network.outputs.items() if t not in last.outputs and t not in handed.values()}
    layers, outputs = network.layers[:-1], handed | others
    read = {tensor.root for tensor in (*(t for layer in layers for t in layer.reads), *outputs.values())}
    inputs = tuple(tensor if tensor in read else replace(tensor, opaque=True) for tensor in network.inputs)
    return Network(inputs, layers, outputs, network.tensors)


class FlowProgram:
    """The `Program` of a network that ends in a remainder."""

    def __init__(self, network: Network, flow: EngineFlow) -> None:
        before, last, toolchain = before_remainder(network), network.layers[-1], flow.toolchain
        self._flow, self._last, self._arrays = flow, last, toolchain.backend.arrays
        self.first = toolchain.compile(before) if before.outputs else None
        self._unread = [at for at, tensor in enumerate(before.inputs) if tensor is not network.inputs[at]]
        """The positions of the inputs that only the remainder reads, or nothing does."""
        named = zip(flow.core.input_names, last.inputs, strict=True)
        self._passed = [(name, network.inputs.index(tensor)) for name, tensor in named if tensor in network.inputs]
        names = {tensor: name for name, tensor in before.outputs.items()}
        self._outputs = [
            (name, last.outputs.index(tensor) if tensor in last.outputs else names[tensor])
            for name, tensor in network.outputs.items()
        ]
        self._has_own_memory = toolchain.backend.has_own_memory

    @property
    def layers(self) -> list[tuple[Layer, str]]:
        later = self._flow.rehearsal.layers if self._flow.rehearsal else []
        return [*(self.first.layers if self.first else ()), *(later or [(self._last, HOST)])]

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        arrays = self._arrays
        is_fed_on_device = self._has_own_memory and any(map(arrays.is_on_device, inputs))
        early, tensors = self._start(inputs)
        results = self._flow.runner.run(tensors, _RUN)
        taken, outputs = {*map(id, inputs)}, {}
        for name, source in self._outputs:
            result = results[source] if isinstance(source, int) else early[source]
            is_shared = id(result) in taken or not _is_own(result)
            taken.add(id(result))
            outputs[name] = arrays.deliver(name, result, out, is_shared, is_fed_on_device)
        arrays.check()
        return outputs

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        """A layer that the rehearsal did not meet adds its time to one that has a node of it, or else to the last."""
        timer = _Timer()
        self._flow.runner.run(self._start(inputs)[1], timer)
        seconds = self.first.profile(self._for_first(inputs)) if self.first else []
        later = list(enumerate(self.layers))[len(seconds) :]
        places = {node.name: at for at, (layer, _) in later for node in layer.nodes}
        places |= {layer.name: at for at, (layer, _) in later}
        seconds += [0.0] * len(later)
        for layer, taken in timer.seconds.items():
            names = (layer.name, *(node.name for node in layer.nodes))
            seconds[next((places[name] for name in names if name in places), -1)] += taken
        return seconds

    def _start(self, inputs: Sequence[Any]) -> tuple[Tensors, Tensors]:
        """The first region's outputs, and what the remainder is given."""
        if self._has_own_memory:
            inputs = [*map(self._arrays.to_device, inputs)]
        early = self.first.run(self._for_first(inputs)) if self.first else {}
        return early, early | {name: inputs[position] for name, position in self._passed}

    def _for_first(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """A device would copy an input that has no place on it to the host."""
        if not self._has_own_memory:
            return inputs
        return [
            blank(tuple(getattr(each, "shape", ()))) if at in self._unread else each for at, each in enumerate(inputs)
        ]


class _Timer(Walker):
    def __init__(self) -> None:
        self.seconds: Counter[Layer] = Counter()

    def region(self, runner: RegionRunner, tensors: Tensors) -> None:
        program, inputs = runner.program_for(tensors)
        tensors.update(program.run(inputs))
        self.seconds.update(
            {layer: taken for (layer, _), taken in zip(program.layers, program.profile(inputs), strict=True)}
        )


def _is_own(result: Any) -> bool:
    """Whether it is neither a view of another tensor nor a constant of the model."""
    if isinstance(result, np.ndarray):
        return result.base is None and result.flags.writeable
    return getattr(result, "_base", None) is None


def first_program(program: Program | None) -> Program | None:
    return program.first if isinstance(program, FlowProgram) else program
