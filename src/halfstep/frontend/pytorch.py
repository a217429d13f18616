"""A PyTorch module, exported on example inputs."""

import inspect
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from halfstep.errors import DataError, ModelError, UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Shape
from halfstep.ir.onnx.proto import free_dimension, from_stored
from halfstep.ir.onnx.stored import StoredModel, read_stored
from halfstep.ops.onnxruntime.session import Session

MOST_ERROR = 0.01
"""Between a module and its export, in the L2 norm. Rounding gives far less, and a frozen size far more."""

FreeAxes = dict[str, dict[int, str]]
"""For each input and output, the names of its free axes."""


class _Trial(NamedTuple):
    """The module's run at other shapes than the example's."""

    inputs: dict[str, torch.Tensor]
    outputs: tuple[torch.Tensor, ...]


class _FrozenBatchError(ModelError):
    """The export is right for the example, and not for twice its batch."""


def example_shapes(module: Any, example_inputs: object) -> dict[str, Shape]:
    return {name: tuple(example.shape) for name, example in _named_inputs(module, example_inputs).items()}


def export_module(
    module: torch.nn.Module, example_inputs: object, shapes: Sequence[Mapping[str, Shape]]
) -> StoredModel:
    """Inputs are named after `forward`'s parameters, and outputs after the keys of its result, if it has keys.

    The first axis is free if every input has the same size there, and the module and its export take twice as many.
    So is any axis to which one of `shapes` (the usual, the least and the most) gives another size than the example has.
    """
    inputs = _named_inputs(module, example_inputs)
    wrapper = _Flattened(module, list(inputs), by_name=isinstance(example_inputs, Mapping))
    with _evaluating(wrapper):
        if shapes and (further := list(_open_ended_shapes(wrapper, inputs, *shapes[1:]))):
            with suppress(ModelError):  # A length that tracing freezes stays fixed, as nobody named another.
                return _exported(wrapper, inputs, [*shapes, *further])
        return _exported(wrapper, inputs, shapes)


def _exported(
    wrapper: "_Flattened",
    inputs: Mapping[str, torch.Tensor],
    shapes: Sequence[Mapping[str, Shape]],
    frees_batch: bool = True,
) -> StoredModel:
    try:
        outputs = wrapper.named_outputs(tuple(inputs.values()))
    except Exception as error:
        raise ModelError(f"The module fails on the example inputs: {error}") from error
    names = [f"{name}_output" if name in inputs else name for name in outputs]
    example = _Trial(dict(inputs), tuple(outputs.values()))
    doubled = _doubled(wrapper, inputs) if frees_batch else None
    pairs = zip(names, example.outputs, doubled.outputs if doubled else (), strict=False)
    batched = [name for name, a, b in pairs if a.ndim and b.shape == (2 * len(a), *a.shape[1:])]
    axes: FreeAxes = {name: {0: "batch"} for name in (*inputs, *batched)} if batched else {}
    resized = _resized_axes(inputs, shapes)
    needs_trials = any(axis or not batched for free in resized.values() for axis in free)
    trials = list(_trials(wrapper, inputs, resized, shapes)) if needs_trials else []
    for name, free in (resized | _varying_axes(dict(zip(names, example.outputs, strict=True)), trials)).items():
        axes[name] = free | axes.get(name, {})
    faults: list[ModelError] = []
    for stored in _exports(wrapper, inputs, names, axes):
        if not (fault := _fault(wrapper, stored, trials, example, doubled if batched else None)):
            return stored
        faults.append(fault)
    if any(isinstance(fault, _FrozenBatchError) for fault in faults):
        return _exported(wrapper, inputs, shapes, frees_batch=False)
    raise faults[0]


class _Flattened(torch.nn.Module):
    """Takes and returns plain tuples of tensors."""

    def __init__(self, module: torch.nn.Module, names: Sequence[str], by_name: bool) -> None:
        super().__init__()
        self.model, self._names, self._by_name = module, names, by_name

    def named_outputs(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        result = self.model(**dict(zip(self._names, tensors, strict=True))) if self._by_name else self.model(*tensors)
        return dict(_leaves(result, ""))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(tensors).values())


def _leaves(result: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, value in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _leaves(value, f"{name}_{key}" if name else str(key))
    elif isinstance(result, tuple | list):
        for index, value in enumerate(result):
            yield from _leaves(value, f"{name or 'output'}_{index}")


def _named_inputs(module: torch.nn.Module, examples: object) -> dict[str, torch.Tensor]:
    if examples is None:
        raise UsageError("A PyTorch module needs example inputs: a tensor, a tuple of them, or a dictionary by name.")
    if not isinstance(examples, Mapping):
        values = examples if isinstance(examples, tuple | list) else [examples]
        try:
            parameters = inspect.signature(module.forward).parameters.values()
            names = [
                each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
            ]
        except (ValueError, TypeError):  # TorchScript has no signature.
            names = []
        examples = {names[i] if i < len(names) else f"input_{i}": value for i, value in enumerate(values)}
    for name, value in examples.items():
        if not isinstance(value, torch.Tensor | np.ndarray):
            raise UsageError(f"Example input {name!r} is a {type(value).__name__}. Give a tensor or an array.")
    device = next((parameter.device for parameter in module.parameters()), None)
    return {name: (x if isinstance(x, torch.Tensor) else torch.tensor(x)).to(device) for name, x in examples.items()}


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _doubled(module: _Flattened, inputs: Mapping[str, torch.Tensor]) -> _Trial | None:
    """None if the module does not take twice the batch."""
    if any(x.ndim == 0 for x in inputs.values()) or len({len(x) for x in inputs.values()}) != 1:
        return None
    doubled = {name: torch.cat([x, x]) for name, x in inputs.items()}
    try:
        return _Trial(doubled, module(*(x.clone() for x in doubled.values())))
    except Exception:
        return None


def _open_ended_shapes(
    module: _Flattened, inputs: Mapping[str, torch.Tensor], least: Mapping[str, Shape], most: Mapping[str, Shape]
) -> Iterator[dict[str, Shape]]:
    """A lone maximum allows less, and a lone minimum more. So a length at such a limit moves, if the module takes that.

    An image keeps its sides, which preprocessing reads from the model.
    """
    for limits, other, factor in ((most, least, 0.5), (least, most, 2)):
        lone = limits.keys() - other.keys()
        examples = {name: tuple(x.shape) for name, x in inputs.items() if name in lone and x.ndim < 4}
        sizes = (each for name, shape in examples.items() for each in enumerate(zip(shape, limits[name], strict=False)))
        for axis, size in dict.fromkeys((axis, size) for axis, (size, limit) in sizes if axis and size == limit):
            moved = {
                name: (*shape[:axis], int(size * factor), *shape[axis + 1 :])
                for name, shape in examples.items()
                if shape[axis : axis + 1] == (size,)
            }
            if int(size * factor) and any(_trials(module, inputs, _resized_axes(inputs, [moved]), [moved])):
                yield moved


def _resized_axes(inputs: Mapping[str, torch.Tensor], shapes: Sequence[Mapping[str, Shape]]) -> FreeAxes:
    """An input that `shapes` never names follows one whose example has the same size on that axis, as a mask does."""
    named: dict[tuple[int, ...], str] = {}
    """By the axis, the example's size and the sizes that are asked for."""
    axes: FreeAxes = {}
    for name, example in inputs.items():
        asked = [each[name] for each in shapes if len(each.get(name, ())) == example.ndim > 0]
        for axis, size in enumerate(example.shape):
            if any(shape[axis] != size for shape in asked):
                key = (axis, size, *(shape[axis] for shape in asked))
                axes.setdefault(name, {})[axis] = named.setdefault(key, free_dimension(name, axis))
    for name, example in inputs.items():
        if not any(name in each for each in shapes):
            alike = {
                axis: free for (axis, size, *_), free in named.items() if example.shape[axis : axis + 1] == (size,)
            }
            axes |= {name: alike} if alike else {}
    return axes


def _trials(
    module: _Flattened, inputs: Mapping[str, torch.Tensor], axes: FreeAxes, shapes: Sequence[Mapping[str, Shape]]
) -> Iterator[_Trial]:
    """At each of `shapes` that the module takes, on the examples cut short or repeated."""
    for asked in filter(None, shapes):
        with suppress(Exception):
            sizes = {free: asked[name][axis] for name in asked for axis, free in axes.get(name, {}).items()}
            resized = dict(inputs)
            for name, example in inputs.items():
                for axis, free in axes.get(name, {}).items():
                    places = torch.arange(sizes.get(free, example.shape[axis]), device=example.device)
                    resized[name] = resized[name].index_select(axis, places % example.shape[axis])
            yield _Trial(resized, module(*(x.clone() for x in resized.values())))


def _varying_axes(outputs: Mapping[str, torch.Tensor], trials: Sequence[_Trial]) -> FreeAxes:
    axes: FreeAxes = {}
    for trial in trials:
        for (name, example), other in zip(outputs.items(), trial.outputs, strict=False):
            for axis, (size, other_size) in enumerate(zip(example.shape, other.shape, strict=False)):
                if size != other_size:
                    axes.setdefault(name, {})[axis] = free_dimension(name, axis)
    return axes


def _fault(
    module: _Flattened, stored: StoredModel, trials: Sequence[_Trial], example: _Trial, doubled: _Trial | None
) -> ModelError | None:
    """Tracing keeps the example's sizes wherever Python loops over them, tests them or makes numbers of them."""
    if not trials and not doubled:
        return None
    with suppress(ModelError, TypeError):  # ONNX Runtime and NumPy lack some narrow types.
        session = Session(from_stored(stored))
        for trial in trials:
            # A module that does not agree with itself draws random numbers.
            if not _reproduces(session, trial) and agree(module(*trial.inputs.values()), trial.outputs):
                given = ", ".join(f"{name} {format_shape(tuple(x.shape))}" for name, x in trial.inputs.items())
                return ModelError(
                    f"The exported module does not give the module's results for {given}, as its Python code depends "
                    "on the example's sizes. Compute with tensors there, or keep those sizes as in the example."
                )
        if doubled and not _reproduces(session, doubled) and _reproduces(session, example):
            return _FrozenBatchError()
    return None


def _reproduces(session: Session, trial: _Trial) -> bool:
    with suppress(DataError):
        results = session.run({name: x.numpy(force=True) for name, x in trial.inputs.items()})
        return agree([torch.tensor(each) for each in results.values()], trial.outputs)
    return False


def agree(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], most_error: float = MOST_ERROR) -> bool:
    """Only floats are compared by value, as a tie may pick another index, and only where the expected are finite."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    pairs = ((a.cpu(), b.cpu()) for a, b in zip(found, expected, strict=True) if b.is_floating_point())
    finite = ((a[b.isfinite()].double(), b[b.isfinite()].double()) for a, b in pairs)
    return all((a - b).norm() <= most_error * b.norm() + 1e-5 for a, b in finite)


def _exports(
    module: _Flattened, inputs: Mapping[str, torch.Tensor], output_names: Sequence[str], axes: FreeAxes
) -> Iterator[StoredModel]:
    """Tracing comes first: it is quick and needs nothing more installed.

    The newer exporter knows more operators, and freezes fewer sizes.
    """
    exporters = (_traced, _captured) if find_spec("onnxscript") else (_traced,)
    options = {"input_names": list(inputs), "output_names": output_names, "opset_version": 20, "verbose": False}
    failures = []
    for exporter in exporters:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "module.onnx"
            try:
                exporter(module, inputs, axes, f=str(path), **options)
            except Exception as error:
                failures.append(error)
                continue
            stored = read_stored(path)
        yield stored
    if len(failures) == len(exporters):
        reason = str(failures[0]).strip().partition("\n")[0]
        raise ModelError(f"PyTorch cannot export the module to ONNX: {reason}") from failures[0]


def _traced(module: _Flattened, inputs: Mapping[str, torch.Tensor], axes: FreeAxes, **options: Any) -> None:
    torch.onnx.export(module, tuple(inputs.values()), dynamo=False, dynamic_axes=axes, **options)


def _captured(module: _Flattened, inputs: Mapping[str, torch.Tensor], axes: FreeAxes, **options: Any) -> None:
    """It would take a size of 1 to be fixed, so it is shown 2 there."""
    free = tuple(axes.get(name) for name in inputs)
    examples = tuple(
        x.repeat([2 if size == 1 and axis in (named or ()) else 1 for axis, size in enumerate(x.shape)])
        for x, named in zip(inputs.values(), free, strict=True)
    )
    torch.onnx.export(module, examples, dynamo=True, dynamic_shapes=(free,) if any(free) else None, **options)
