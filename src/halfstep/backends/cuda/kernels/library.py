"""GEMMs and convolutions by cuBLASLt or cuDNN. The library writes the sums, and our kernel applies the epilogue."""

import math
from dataclasses import replace

import numpy as np

from halfstep.backends.cuda.kernels.elementwise import elementwise_launch
from halfstep.backends.cuda.launch import Launch, LibraryCall, Machine, packed
from halfstep.backends.layout import Copy, PlacedLayer
from halfstep.backends.strided import Order, Strided, allocate, dense_strides
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Convolution, Layer, MatMul, Window
from halfstep.layers.tensor import F32, I8, I32

TACTICS = CUBLASLT, CUDNN = "cublaslt", "cudnn"
_CHANNELS_LAST = (0, 2, 3, 1)
_ALIGNED = 16
_FEWEST_MACS = 1 << 24  # Below this, the second kernel alone costs more than a library could save.


def tactics(layer: Layer, machine: Machine) -> list[str]:
    """PyTorch's cuDNN gives FP32 sums only of FP32 inputs. Narrower ones would be rounded before the epilogue."""
    core, (x, weights) = layer.core, layer.inputs
    if not machine.has_libraries or not is_fixed(*x.shape, *layer.shape):
        return []
    if weights.value is None or x.dtype != weights.dtype or layer.macs < _FEWEST_MACS:
        return []
    if isinstance(core, Convolution):
        return [CUDNN] if x.dtype == F32 and len(x.shape) == 4 and _is_padded_evenly(layer, core.window) else []
    assert isinstance(core, MatMul)
    is_aligned = x.dtype == F32 or not any(size % _ALIGNED for size in weights.shape)
    has_rows = x.dtype != I8 or math.prod(x.shape[:-1]) > _ALIGNED
    return [CUBLASLT] if len(weights.shape) == 2 and not core.zero_point and is_aligned and has_rows else []


def _is_padded_evenly(layer: Layer, window: Window) -> bool:
    """cuDNN takes one pad for both sides, and gives every output that fits."""
    axes = zip(layer.inputs[0].shape[2:], window.pads, window.kernel, window.dilations, window.strides, strict=True)
    fitting = tuple((size + sum(pads) - (k - 1) * gap - 1) // stride + 1 for size, pads, k, gap, stride in axes)
    return fitting == layer.shape[2:] and all(before == after for before, after in window.pads)


def launches(placed: PlacedLayer, machine: Machine) -> list[Launch | LibraryCall]:
    layer, core, x = placed.layer, placed.layer.core, placed.inputs[0]
    assert x
    array, tf32 = layer.inputs[1].array, machine.precision == "tf32"
    order = _CHANNELS_LAST if isinstance(core, Convolution) else tuple(range(len(x.shape)))
    x, copies = _dense(x, order, layer, machine)
    sums = allocate(layer.shape, I32 if x.dtype == I8 else F32, order)
    if isinstance(core, Convolution):
        weights = _packed(array, order).transposed(np.argsort(order).tolist())
        call = LibraryCall(CUDNN, (x, weights, sums), tf32, core.window)
    else:
        call = LibraryCall(CUBLASLT, (_matrix(x), _packed(array, (1, 0)), _matrix(sums)), tf32)
    return [*copies, call, elementwise_launch(placed, machine, sums)]


def _packed(array: np.ndarray, order: Order) -> Strided:
    return packed(array, "library", array.transpose(order).shape, array.dtype, lambda: array.transpose(order))


def _matrix(dense: Strided) -> Strided:
    return dense.with_axes((math.prod(dense.shape[:-1]), dense.shape[-1]), (dense.shape[-1], 1))


def _dense(x: Strided, order: Order, layer: Layer, machine: Machine) -> tuple[Strided, list[Launch]]:
    """The input in the arena with no gaps, and the copy that makes it so, if one is needed."""
    if x.strides == dense_strides(x.shape, order) and x.offset % _ALIGNED == 0 and x.buffer.data is None:
        return x, []
    copy = allocate(x.shape, x.dtype, order)
    moving = replace(layer, core=Copy(), shape=x.shape, epilogue=Formula((Step("load", (), x.dtype),), (0,)))
    return copy, [elementwise_launch(PlacedLayer(moving, (), (x,), (copy,)), machine)]
