"""What every backend offers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from halfstep.errors import DataError
from halfstep.findings import Finding
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Abilities, Layer, Network

if TYPE_CHECKING:
    from halfstep.lowering.lower import Lowerer


class Program(Protocol):
    """A network made ready to run. Any number of threads may call it at once."""

    layers: list[tuple[Layer, str]]
    """Each layer and its tactic, with the copies that the backend added."""

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`inputs` are in the network's order, of its shapes and types. Results are written to `out` if given."""

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        """Run once, and give the seconds that each of `layers` took."""


class Backend(Protocol):
    """One engine's view of a device. It owns what the engine's programs share, such as packed weights."""

    name: str
    target: str
    """Names the hardware and settings that a timed choice of tactics holds for."""
    byte_dtype: np.dtype
    """How it stores quantised activations."""
    fast_precisions: tuple[str, ...]
    """The precisions that the device has arithmetic for."""

    def tactics(self, layer: Layer) -> list[str]:
        """The ways to run a layer. The first is the choice by rule."""

    def compile(self, network: Network, tactics: Mapping[str, str]) -> Program:
        """`tactics` is by layer name. A layer with none there that it can use gets the choice by rule."""


@runtime_checkable
class Accelerator(Protocol):
    """What tuning needs from a backend that has its own memory and a slow compiler."""

    abilities: Abilities
    tf32: bool
    """Whether products of FP32 values are rounded to TF32 first."""

    def precompile(self, choices: Iterable[tuple[Network, Mapping[str, str]]]) -> None:
        """Compile in parallel what `compile` would need for each network and its tactics."""

    def resident(self, array: np.ndarray) -> Any:
        """A copy on the device, which programs take in the array's place."""


SCHEDULE = "(schedule)"
"""Among the tactics, which are by layer name, the key of the one for the whole network."""


@runtime_checkable
class Scheduler(Protocol):
    """A backend with several ways to order a network's work and to share it among threads."""

    def schedules(self, network: Network) -> list[str]:
        """The first is the choice by rule. All give the same results."""


@runtime_checkable
class Simulator(Protocol):
    """A backend that stands in for hardware with its own rules and arithmetic. It cannot be timed."""

    def place(self, lowerer: "Lowerer", shapes: Mapping[str, Shape]) -> Network:
        """The network as that hardware would run it."""

    def placement(self, layer: Layer) -> tuple[str, str]:
        """Where a layer runs, and the reason if that is a fallback."""

    def findings(self, layers: Sequence[Layer]) -> Iterable[Finding]: ...


def chosen_tactic(backend: Backend, layer: Layer, tactics: Mapping[str, str]) -> str:
    offered = backend.tactics(layer)
    return tactics[layer.name] if tactics.get(layer.name) in offered else offered[0]


def index_error(layer: Layer) -> DataError:
    return DataError(f"Node {layer.name!r} was given an index outside its data. Check the model's integer inputs.")


def deliver(name: str, result: Any, out: Mapping[str, Any] | None) -> Any:
    """The caller's array filled with a result, or the result itself where there is no such array or it cannot fit."""
    target = out.get(name) if out else None
    if not isinstance(target, np.ndarray) or not isinstance(result, np.ndarray) or target.shape != result.shape:
        return result
    target[...] = result
    return target
