"""One layer on its own with seeded inputs, and the check of a backend's results against the reference."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from halfstep.backends.overflow import overflow_ignored
from halfstep.backends.reference.backend import run_layer
from halfstep.ir.quantization import PRECISION_OF
from halfstep.layers.expression import Formula
from halfstep.layers.kinds import (
    Attention,
    BlockedGather,
    Convolution,
    Depthwise,
    Gather,
    Layer,
    MatMul,
    Network,
    Pool,
    Recurrence,
    Scatter,
)
from halfstep.layers.tensor import BF16, BYTES, F8, F16, F32, FLOATS, Tensor

_SMOOTH = ("exp", "log", "tanh", "erf", "sigmoid", "sin", "cos", "pow", "row_sum")
_FLOAT_TOLERANCE = {F32: 2e-5, F16: 1e-3, BF16: 8e-3, F8: 3e-2}  # Relative L2 error.
_FP8_SUM_TOLERANCE = 4e-3  # Tensor cores keep fewer bits of a sum of FP8 products than FP32 has.
_LONG_SUM = 1 << 14  # Past this many terms, the tolerance grows with the rounding error of a float32 sum.
_NEAR_SUBNORMAL = 1e-30
_TF32_TOLERANCE = 1e-3
_LONGEST_NOISE = 1_000_003  # A prime, so that its repeats fall on no axis.
_STEPS_OF_A_CORE = 3
_MOST_MACS_CHECKED = 1 << 30
_MOST_TIES = 0.02  # The share of bytes that float rounding may tip by one step.


def signature(layer: Layer, tactics: list[str]) -> str:
    """Equal for layers that differ only in names and weights, and have the same choice of tactics."""
    tensors = [(t.shape, t.dtype.name, t.value is None) for t in layer.reads + layer.outputs]
    steps = [(step.op, step.args) for step in layer.epilogue.steps]
    core = {name: value for name, value in vars(layer.core).items() if name != "zero_point"}
    return hashlib.sha256(repr((layer.core.kind, core, tensors, steps, tactics)).encode()).hexdigest()[:24]


def network_signature(network: Network) -> str:
    layers = [(layer.core.kind, layer.shape, layer.bytes_moved) for layer in network.layers]
    return hashlib.sha256(repr(layers).encode()).hexdigest()[:24]


def isolated(*layers: Layer, unread: Container[Tensor] = ()) -> Network:
    """A network of these layers alone. What passes between them is no output if it is `unread` by any other."""
    made = [tensor for layer in layers for tensor in layer.outputs]
    reads = [tensor for layer in layers for tensor in layer.reads]
    # A layer with no layout of its own takes its input's, which beside a convolution is channels-last in a model.
    is_image = len(layers) > 1 and isinstance(layers[-1].core, Convolution)
    fresh = {t: _fresh(t, is_image) for t in reads if t.value is None and t.root not in made}
    alone = tuple(
        replace(
            layer,
            inputs=tuple(fresh.get(t, t) for t in layer.inputs),
            operands=tuple(fresh.get(t, t) for t in layer.operands),
        )
        for layer in layers
    )
    inner = {tensor.root for tensor in reads if tensor.root in unread}
    outputs = {str(index): tensor for index, tensor in enumerate(made) if tensor not in inner}
    return Network(tuple(each.root for each in fresh.values()), alone, outputs, {})


def _fresh(tensor: Tensor, is_channels_last: bool) -> Tensor:
    if not is_channels_last or (rank := len(tensor.shape)) < 3:
        return Tensor(tensor.name, tensor.shape, tensor.dtype)
    stored = Tensor(tensor.name, (tensor.shape[0], *tensor.shape[2:], tensor.shape[1]), tensor.dtype)
    return stored.transpose((0, rank - 1, *range(1, rank - 1)))


def without_epilogue(layer: Layer) -> Layer | None:
    """A layer that stores the core's result as it is. None if it has no core."""
    core = next((step for step in layer.epilogue.steps if step.op == "core"), None)
    if core is None:
        return None
    layer = _first_steps(layer)
    result = Tensor(layer.name, layer.shape, core.dtype)
    return replace(layer, epilogue=Formula((core,), (0,)), operands=(), outputs=(result,))


def _first_steps(layer: Layer) -> Layer:
    """On noise a recurrence can be chaotic, and then magnifies rounding a little more with every step."""
    if not isinstance(layer.core, Recurrence) or (dropped := layer.inputs[0].shape[0] - _STEPS_OF_A_CORE) <= 0:
        return layer
    projected, *others = layer.inputs
    shape = (layer.shape[0] - dropped * layer.core.gives_steps, *layer.shape[1:])
    return replace(layer, inputs=(projected.slice(0, range(_STEPS_OF_A_CORE)), *others), shape=shape)


@dataclass(frozen=True)
class Trial:
    network: Network
    inputs: list[np.ndarray]

    @staticmethod
    def of(layer: Layer, rng: np.random.Generator) -> "Trial":
        network = isolated(layer)
        inputs = {tensor: noise(tensor, rng) for tensor in network.inputs}
        alone = network.layers[0]
        if isinstance(alone.core, Gather | Scatter) and alone.inputs[1] in inputs:  # An axis of size 1 has no index 1.
            inputs[alone.inputs[1]] %= alone.inputs[0].shape[alone.core.axis]
        if isinstance(alone.core, BlockedGather) and alone.inputs[0] in inputs:
            inputs[alone.inputs[0]] %= alone.inputs[1].shape[0]
        return Trial(network, list(inputs.values()))

    @property
    def layer(self) -> Layer:
        return self.network.layers[0]

    @overflow_ignored()
    def expected(self) -> list[np.ndarray]:
        return run_layer(self.layer, dict(zip(self.network.inputs, self.inputs, strict=True)))

    @overflow_ignored()
    def spot_check(self) -> tuple[tuple[slice, ...], list[np.ndarray]]:
        """Which results to check, and what they should be.

        Of a batch, the first and the last sample are enough, and so are those heads of a large attention.
        """
        layer, picked = self.layer, []
        if isinstance(layer.core, Attention | Convolution | Depthwise | MatMul | Pool):
            for axis, count in enumerate(layer.shape[:-2]):
                if axis and not (isinstance(layer.core, Attention) and layer.macs > _MOST_MACS_CHECKED):
                    break
                picked.append(slice(0, count, max(count - 1, 1)))
                layer = _first_and_last(layer, axis) if count > 2 else layer
        return tuple(picked), run_layer(layer, dict(zip(self.network.inputs, self.inputs, strict=True)))


def _first_and_last(layer: Layer, axis: int) -> Layer:
    count, at = layer.shape[axis], axis - len(layer.shape)
    weights = layer.inputs[1:] if isinstance(layer.core, Convolution | Depthwise) else ()

    def ends(tensor: Tensor) -> Tensor:
        has_axis = len(tensor.shape) >= -at and tensor.shape[at] == count and tensor not in weights
        return tensor.slice(len(tensor.shape) + at, range(0, count, count - 1)) if has_axis else tensor

    inputs, operands, outputs = (tuple(map(ends, each)) for each in (layer.inputs, layer.operands, layer.outputs))
    shape = (*layer.shape[:axis], 2, *layer.shape[axis + 1 :])
    return replace(layer, shape=shape, inputs=inputs, operands=operands, outputs=outputs)


def noise(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    if tensor.size > _LONGEST_NOISE:
        return np.resize(noise(replace(tensor, shape=(_LONGEST_NOISE,)), rng), tensor.shape)
    if tensor.dtype in (*FLOATS, F8):
        return rng.standard_normal(tensor.shape, F32).astype(tensor.dtype, copy=False)
    low, high = (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max) if tensor.dtype in BYTES else (0, 1)
    return rng.integers(low, high, tensor.shape, tensor.dtype, endpoint=True)


@np.errstate(all="ignore")
def departure(layer: Layer, results: list[np.ndarray], expected: list[np.ndarray], tf32: bool = False) -> str:
    """How a layer's results break the numerical rules. Empty if they keep them."""
    exact = bool(layer.inputs) and layer.inputs[0].dtype in BYTES and not layer.epilogue.uses(*_SMOOTH)
    exact = exact and not layer.is_scaled_by_row
    for tensor, result, right in zip(layer.outputs, results, expected, strict=True):
        unequal = np.flatnonzero(result != right)  # Of 16 bits or fewer, these are few, which saves much time.
        if not unequal.size:
            continue
        got, want = (np.take(each, unequal).astype(np.float64) for each in (result, right))
        finite = np.isfinite(want)
        wrong = (got != want) & ~(np.isnan(got) & np.isnan(want))
        errors = np.where(finite & np.isfinite(got), np.abs(got - want), 0)
        if exact and wrong.any():
            return f"{wrong.sum()} of {result.size} values differ where INT8 must be exact"
        if tensor.dtype not in (*FLOATS, F8):
            if errors.max() > 1 or wrong.sum() > _MOST_TIES * result.size + 1:
                return f"{wrong.sum()} of {result.size} values differ, by up to {errors.max():.0f} steps"
            continue
        if (wrong & ~(finite & np.isfinite(got))).sum() > 1e-3 * result.size:
            return "NaN or infinity is in other places"
        narrow = [step.dtype for step in layer.epilogue.steps] + [t.dtype for t in layer.inputs if t.dtype != F8]
        tolerance = max(
            tf32 * _TF32_TOLERANCE,
            (layer.precision == PRECISION_OF[F8]) * _FP8_SUM_TOLERANCE,
            *(_FLOAT_TOLERANCE.get(dtype, 0) for dtype in (F32, *narrow)),
        )
        tolerance *= max(1, layer.macs / result.size / _LONG_SUM) ** 0.5
        error, size = float(np.linalg.norm(errors)), max(_finite_norm(right), _NEAR_SUBNORMAL)
        if error > tolerance * size:
            return f"the relative error is {error / size:.1e}"
    return ""


def _finite_norm(values: np.ndarray) -> float:
    wide = values.astype(np.float64).ravel()
    norm = np.linalg.norm(wide)
    return float(norm if np.isfinite(norm) else np.linalg.norm(wide[np.isfinite(wide)]))
