"""What a library needs of a device's backend, which lays programs out for it and does not load them."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from halfstep.backends.base import Backend, Program
from halfstep.backends.cpu.codegen.code import Code
from halfstep.backends.cpu.isa import Isa
from halfstep.errors import ModelError
from halfstep.export.c.weights import WeightsFile
from halfstep.findings import Finding
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Layer, Network, PluginCall, Segment
from halfstep.layers.tensor import Tensor

Record = dict[str, Any]
"""The fields of a structure in sources/common/records.h."""
Link = tuple[int, int, int]
Place = tuple[int, int, int]
"""Rows of a `Program` record's `links` and `places`."""


class Home(IntEnum):
    """What a word of a launch table points into. Only a GPU's tables have those after `KERNELS`."""

    NOWHERE = 0
    """An empty output, an input of which only the shape is read, or a tensor that the CPU uses where it is."""
    ARENA = 1
    WEIGHTS = 2
    KERNELS = 3
    TABLE = 4
    DRIVER = 5
    STATUSES = 6
    OVERFLOW = 7


class Table(NamedTuple):
    """A launch table with offsets in place of addresses. The fields are those of a `Program` record."""

    words: np.ndarray
    terms: Mapping[int, Any]
    links: Sequence[Link]
    moved: Sequence[tuple[int, int]]
    places: Sequence[Place]
    indexed_layers: Sequence[Layer]
    notes: int
    device_fields: Record


class Declarations(NamedTuple):
    """What a device's C files need of engine.h."""

    numbers: Mapping[str, int]
    constants: Mapping[str, object]
    """By their declarations."""
    loops: Mapping[str, Callable[[Isa, str], Code]]
    """Native loops, by their C types."""
    kernels: Sequence[tuple[Hashable, Callable[[str], Code]]] = ()
    """Those that are linked into the library, each with its key in the code cache."""


class LibraryBackend(Backend):
    sources: ClassVar[str]
    """The folder of its C files."""
    weights: WeightsFile
    networks: dict[Program, Network]
    notices: tuple[Finding, ...] = ()

    @abstractmethod
    def tables(self, program: Program, outputs: Sequence[str]) -> list[Table]:
        """The library's `open_device` chooses among them. Every program must have been compiled by now."""

    @abstractmethod
    def declarations(self) -> Declarations:
        """After the last `tables`."""


def refuse_host_layers(network: Network) -> None:
    for layer in network.layers:
        if isinstance(segment := layer.core, Segment):
            node = next((each for each in segment.nodes if each.user_names), segment.nodes[0])
            is_standard = not node.domain or node.domain.startswith(("ai.onnx", "com.microsoft"))
            needs = "ONNX Runtime" if is_standard and not isinstance(segment, PluginCall) else "a plugin"
            raise ModelError(
                f"Node {node.name!r} ({node.op}) needs {needs}, which a C library does not have. {segment.reason}. "
                "Export the model without that node, or serve it with --format triton."
            )


def empty_output(network: Network, name: str) -> Tensor:
    """One that has no place on the device."""
    if not same((tensor := network.outputs[name]).size, 0):
        raise ModelError(f"Tensor {name!r} has type {tensor.dtype}, which a C library cannot compute.")
    return tensor
