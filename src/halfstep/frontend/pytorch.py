"""A PyTorch module, exported on example inputs."""

import inspect
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halfstep.errors import ModelError, UsageError
from halfstep.ir.onnx.stored import StoredModel, read_stored


def export_module(module: torch.nn.Module, example_inputs: object) -> StoredModel:
    """Inputs are named after `forward`'s parameters, and outputs after the keys of its result, if it has keys.

    The first axis is free if every input has the same size there, and the module also runs with twice as many.
    """
    inputs = _named_inputs(module, example_inputs)
    wrapper = _Flattened(module, list(inputs), by_name=isinstance(example_inputs, Mapping))
    tensors = tuple(inputs.values())
    with _evaluating(wrapper), tempfile.TemporaryDirectory() as folder:
        try:
            outputs = wrapper.named_outputs(tensors)
        except Exception as error:
            raise ModelError(f"The module fails on the example inputs: {error}") from error
        names = [f"{name}_output" if name in inputs else name for name in outputs]
        batched = _batched_outputs(wrapper, tensors, list(outputs.values()))
        axes = {} if batched is None else {name: {0: "batch"} for name in (*inputs, *(names[i] for i in batched))}
        path = Path(folder) / "module.onnx"
        _export(wrapper, tensors, path, input_names=list(inputs), output_names=names, dynamic_axes=axes)
        return read_stored(path)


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


def _batched_outputs(
    module: _Flattened, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> list[int] | None:
    """Which outputs grow with the batch, or None if the module has no free batch."""
    if any(x.ndim == 0 for x in inputs) or len({len(x) for x in inputs}) != 1:
        return None
    try:
        doubled = module(*(torch.cat([x, x]) for x in inputs))
    except Exception:
        return None
    pairs = enumerate(zip(outputs, doubled, strict=False))
    return [i for i, (a, b) in pairs if a.ndim and b.shape == (2 * len(a), *a.shape[1:])] or None


def _export(module: _Flattened, inputs: tuple[torch.Tensor, ...], path: Path, **options: Any) -> None:
    """Tracing comes first: it is quick and needs nothing more installed. The newer exporter knows more operators."""
    failures = []
    for dynamo in (False, True) if find_spec("onnxscript") else (False,):
        try:
            torch.onnx.export(module, inputs, str(path), dynamo=dynamo, opset_version=20, verbose=False, **options)
        except Exception as error:
            failures.append(error)
        else:
            return
    reason = str(failures[0]).strip().partition("\n")[0]
    raise ModelError(f"PyTorch cannot export the module to ONNX: {reason}") from failures[0]
