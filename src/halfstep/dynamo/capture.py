"""From Dynamo's graph to a functional one of ATen operators, by AOTAutograd.

Its wrapper then writes back what the graph mutates and keeps autocast off, as the graph has the casts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import GraphModule

from halfstep.dynamo.boundary import Boundary, NothingToComputeError
from halfstep.dynamo.notices import leave_to_pytorch
from halfstep.dynamo.runner import Runner
from halfstep.dynamo.settings import Settings
from halfstep.frontend.aten.decompositions import decompositions
from halfstep.frontend.aten.values import UntranslatableError, example_of

_GRADIENTS = (
    "results that need gradients, which no engine gives. "
    "For inference, call the module under `torch.no_grad()` or `torch.inference_mode()`"
)


def compile_graph(graph: GraphModule, example_inputs: Sequence[object], settings: Settings) -> Callable[..., Any]:
    def for_inference(module: GraphModule, _: object) -> Runner:
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        mutated = {place for place, each in enumerate(facts.input_info) if each.mutates_data or each.mutates_metadata}
        read_in_place = _host_tables(module) if settings.precision == "fp32" else set()
        with unset_fake_temporarily():
            return Runner(Boundary(module, set(facts.static_input_indices) - mutated - read_in_place), settings)

    def for_training(*_: object) -> None:
        raise UntranslatableError(_GRADIENTS)

    try:
        _check_kinds(graph, example_inputs)
        compilers = {"inference_compiler": for_inference, "fw_compiler": for_training}
        return aot_autograd(decompositions=decompositions(), **compilers)(graph, example_inputs)
    except UntranslatableError as error:
        leave_to_pytorch(settings, "a graph", f"It has {error}")
    except NothingToComputeError:
        pass
    return graph.forward


def _host_tables(module: GraphModule) -> set[int]:
    """The places of embedding tables. A call reads only a few of their rows, so a copy would only need watching."""
    return {
        place
        for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if node.users and all(user.target is torch.ops.aten.embedding.default for user in node.users)
        if example_of(node).is_cpu and example_of(node).dtype == torch.float32
    }


def _check_kinds(graph: GraphModule, example_inputs: Sequence[object]) -> None:
    """AOTAutograd would trace a backward pass, or take a subclass apart."""
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    if torch.is_grad_enabled() and any(getattr(result, "requires_grad", False) for result in results):
        raise UntranslatableError(_GRADIENTS)
    for each in example_inputs:
        if isinstance(each, torch.Tensor) and type(each) not in (torch.Tensor, torch.nn.Parameter, FakeTensor):
            raise UntranslatableError(f"a tensor of the subclass {type(each).__name__}")
