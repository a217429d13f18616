"""What a device is asked, and the answers that hold for most devices."""

# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from halfstep.backends.arrays import Arrays
from halfstep.backends.segments import Segments
from halfstep.errors import DataError
from halfstep.findings import Finding
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.layers.kinds import Abilities, Layer, Network
from halfstep.ops.plugins.calls import PluginArrays

if TYPE_CHECKING:
    from halfstep.lowering.lower import Lowerer
    from halfstep.quantize.plan import Plan
    from halfstep.quantize.planning.cost_model import CostModel
    from halfstep.quantize.planning.structure import Structure

SCHEDULE = "(schedule)"
"""Among the tactics, which are by layer name, the key of the one for the whole network."""
IN_CHAIN = "in_chain"
"""The tactic of a layer that has no kernel of its own, as that of a later layer does its work."""
MERGED = "merged"
"""The tactic of a layer that shares the launch of the next layer that has one, which need not read its results."""
OF_CHAIN = " (chain)"


def chain_key(first: Layer) -> str:
    """Among the tactics, the key of the one for a chain that starts at this layer."""
    return first.name + OF_CHAIN


class Chain(NamedTuple):
    """Layers that one kernel can run, each of which reads the one before. Tuning decides whether it does."""

    layers: tuple[Layer, ...]
    tactics: Sequence[str]


Shortcut = Callable[[Any], dict[str, Any] | None]
"""Takes a user's feed, unchecked. Gives the outputs if it is just what a program takes, and otherwise None."""


class Program(Protocol):
    """A network made ready to run. Any number of threads may call it at once."""

    @property
    def layers(self) -> list[tuple[Layer, str]]:
        """Each layer and its tactic, with the copies that the backend added."""

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`inputs` are in the network's order, of its types, and of shapes that pass its guards.

        Results are written to `out` if given.
        """

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        """Run once, and give the seconds that each of `layers` took."""


class Objective(Protocol):
    """What `optimize` maximises on a device that cannot be timed. On any other, it maximises measured speed.

    It ranks engines by their layers alone. The engines are built with every fallback allowed.
    """

    precisions: Mapping[str, str | None]
    """The precisions to plan, each with the one that its layers may be widened to."""
    goal: str
    """What the chosen engine does best, in words that follow its name."""
    budget_missed: Finding
    """What to tell the user when no plan is within the budget."""

    def shares(self, layers: Sequence[Layer]) -> dict[str, float]:
        """The figures to maximise, the most important first, by their JSON keys."""

    def refusal(self, layers: Sequence[Layer]) -> str:
        """Why the user's options bar an engine with these layers. Empty if they allow it."""

    def require_allowed(self, layers: Sequence[Layer]) -> None:
        """Raise `DeviceError` if they bar it."""


class Limits(Protocol):
    """Measures the two roofs of a device's roofline. A probe runs for a few milliseconds, and gives a rate."""

    name: str
    """Of the instruction set."""

    def multiplies(self, layer: Layer, tactic: str) -> tuple[str, float]:
        """The kind of multiply-add that a layer uses, and how many it does."""

    def computed_shapes(self, program: Program) -> Sequence[Shape]:
        """Of each layer's results, as a program may skip those that nothing reads."""

    def compute_probe(self, kind: str) -> Callable[[], float]:
        """In multiply-adds a second, for a kind that `multiplies` gave."""

    def bandwidth_probes(self, sizes: Sequence[int]) -> Sequence[Callable[[], float]]:
        """In bytes a second, for data of each size."""


@dataclass(frozen=True)
class Subgraph:
    """A run of layers on one of a device's units. Field names are JSON keys."""

    backend: str
    layers: tuple[str, ...]
    share: float
    """Its per cent of the engine's multiplications."""


@dataclass(frozen=True)
class Transition:
    """A tensor that crosses between units. Field names are JSON keys."""

    tensor: str
    source: int
    destination: int
    """Both are positions in the list of subgraphs."""
    dtype: str
    bytes: int


class Request(NamedTuple):
    """What an engine asks of a device as it opens it."""

    precision: str
    threads: int
    cores: int
    """All that the process may use, however few threads the engine has."""
    ordinal: int
    """Which one, where a machine can have several of the device."""
    options: object
    """The device's own."""


class Backend(ABC):
    """The class answers what is known of a device without touching it, and an instance is one engine's use of it.

    The instance owns what the engine's programs share, such as packed weights.
    """

    name: ClassVar[str]
    is_simulated: ClassVar[bool] = False
    """Whether it is a model of other hardware's rules and arithmetic, and so cannot be timed."""
    has_own_memory: ClassVar[bool] = False
    takes_terms: ClassVar[bool] = False
    """Whether it compiles a network whose sizes are terms, into a program that serves many input shapes."""
    runs_control_flow: ClassVar[bool] = True
    """Whether its layers go on where the data decides a size or a branch. If not, ONNX Runtime runs the rest."""
    maps_weights: ClassVar[bool] = False
    """Whether a loaded engine can leave its weights in its file."""
    appends_in_place: ClassVar[bool] = False
    """Whether it compiles a network that has `state`, and so keeps a context's caches where they lie."""
    widest: ClassVar[str] = "fp32"
    """The widest precision that it runs."""
    arithmetics: ClassVar[Mapping[str, str]] = {}
    """A simulator's models of the hardware's arithmetic, each with how much is known of it."""
    fork_refusal: ClassVar[str] = ""
    """Why its engines cannot run in a forked child. Empty if they can."""

    target: str
    """Names the hardware and settings that a timed choice of tactics holds for. It starts with `name`."""
    byte_dtype: np.dtype
    """How it stores quantised activations."""
    fast_precisions: tuple[str, ...]
    """The precisions that the device has arithmetic for."""
    abilities = Abilities()
    arrays = Arrays()
    tf32 = False
    """Whether FP32 values are rounded to TF32 before they are multiplied."""
    objective: Objective | None = None
    limits: Limits | None = None

    @classmethod
    @abstractmethod
    def open(cls, segments: Segments, request: Request) -> Self: ...

    @classmethod
    def check_timeable(cls) -> None:
        """Raise `DeviceError` if the device has no speed to measure."""

    # Planning

    @classmethod
    def plugin_arrays(cls, ordinal: int) -> PluginArrays | None:
        """What a Python plugin gets, if not NumPy's arrays."""
        return None

    @classmethod
    def fast_half(cls) -> str:
        """The 16-bit format that the device multiplies faster than FP32, if it has one."""
        return ""

    @classmethod
    def cost_model(cls) -> "CostModel | None":
        """Its speeds, if finding scales and converting tensors can take longer there than a narrow layer saves."""
        return None

    @classmethod
    def widths(cls, precision: str) -> tuple[str, ...]:
        """What a layer in this precision may be widened to, the quickest first."""
        from halfstep.quantize.formats.table import HALVES

        return ("fp32",) if precision in HALVES or not cls.fast_half() else (cls.fast_half(), "fp32")

    @classmethod
    def scheme(cls, asked: str | None) -> str | None:
        """The scheme to plan in. One that the device cannot run is refused."""
        return asked

    @classmethod
    def constrain(cls, plan: "Plan", structure: "Structure") -> "Plan":
        """The nearest plan that the device can run."""
        return plan

    @classmethod
    def check_raw_input(cls, may_fall_back: bool) -> None:
        """Raise `UsageError` if an engine here cannot take uint8 pixels."""

    # Compiling

    def lower(self, lowerer: "Lowerer", shapes: Mapping[str, Shape]) -> Network:
        return lowerer.lower(shapes)

    @abstractmethod
    def tactics(self, layer: Layer) -> list[str]:
        """The ways to run a layer. The first is the choice by rule."""

    def chosen_tactic(self, layer: Layer, tactics: Mapping[str, str]) -> str:
        offered = self.tactics(layer)
        return tactics[layer.name] if tactics.get(layer.name) in offered else offered[0]

    def rounds_more(self, tactic: str) -> bool:
        """Whether it saves multiplies at the price of a few times the rounding error of the choice by rule."""
        return False

    def schedules(self, network: Network) -> list[str]:
        """The ways to order a network's launches, which all give the same results. The first is the choice by rule."""
        return []

    def chains(self, network: Network) -> list[Chain]:
        """They may overlap."""
        return []

    def precompile(self, choices: Iterable[tuple[Network, Mapping[str, str]]]) -> None:
        """Compile in parallel what `compile` would need for each network and its tactics, where that is quicker."""

    @abstractmethod
    def compile(self, network: Network, tactics: Mapping[str, str]) -> Program:
        """`tactics` is by layer name. A layer with none there that it can use gets the choice by rule."""

    def warm_up(self, program: Program, shapes: Sequence[Shape]) -> None:
        """Take from the first call what is slow only once, for the shapes that were tuned."""

    def shortcut(self, program: Program, input_names: Sequence[str]) -> Shortcut | None:
        """A quicker way to call a program whose sizes are fixed, if there is one."""
        return None

    def reserve(self, calls: Iterable[tuple[Program, Sequence[Shape]]]) -> None:
        """Set up all that calls of these programs at these input shapes would, where that is slow on the device."""

    # Describing an engine

    def placement(self, layer: Layer) -> tuple[str, str] | None:
        """On a device of several units: the one that runs a layer, and the reason if that is a fallback."""
        return None

    def partition(self, layers: Iterable[Layer]) -> tuple[tuple[Subgraph, ...], tuple[Transition, ...]]:
        return (), ()

    def findings(self, layers: Sequence[Layer]) -> Iterable[Finding]:
        return ()

    # The caller's arrays

    def device_inputs(self, feed: Mapping[str, Any], specs: Sequence[TensorSpec]) -> dict[str, Any]:
        """Those of the inputs that are in the device's own memory, as programs take them, with their types checked."""
        return {}

    def as_array(self, value: object, name: str) -> Any:
        """An array in the device's own memory as programs take it, and anything else as it is."""
        return value

    def check_fillable(self, value: object, spec: TensorSpec) -> None:
        """Raise `DataError` unless programs can write this output into a value that is no writable host array."""
        raise DataError(f"out[{spec.name!r}] must be a writable array of {spec.dtype}.")

    def resident(self, array: np.ndarray) -> object:
        """The array in the device's own memory, which programs take in its place."""
        return array
