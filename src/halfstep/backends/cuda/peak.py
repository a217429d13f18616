"""Kernels that measure a GPU's limits, for `bench --profile`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.elementwise import elementwise_launch
from halfstep.backends.cuda.launch import Launch, Machine, disguised
from halfstep.backends.cuda.program import CudaProgram
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.values import ACROSS, DOWN, InputPrecision, arange, call, fma
from halfstep.backends.layout import PlacedLayer
from halfstep.ir.graph import Shape
from halfstep.ir.quantization import PRECISION_OF
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import BlockedMatMul, Depthwise, Elementwise, Layer, Network, Recurrence
from halfstep.layers.tensor import F8, F32, I8, I32, Tensor

Probe = Callable[[], float]
Writer = Callable[[PlacedLayer], Launch]

_SCALAR_FLOATS, _SCALAR_BYTES = "f32", "dp4a"
_ROWS, _COLUMNS, _DEPTH_BYTES = 128, 128, 128
_STEPS, _PROGRAMS_PER_SM = 256, 2
_LEAST_BYTES_PER_SM = 192 << 10  # Less is moved in the time that a launch takes.


class CudaLimits:
    def __init__(
        self,
        machine: Callable[[], Machine],
        compile_with: Callable[[Network, Writer], Program],
        resident: Callable[[np.ndarray], object],
    ) -> None:
        self._machine, self._compile_with, self._resident = machine, compile_with, resident
        self.name = f"sm_{machine().hardware.capability}"
        self._dots: dict[str, Dot] = {}

    def multiplies(self, layer: Layer, tactic: str) -> tuple[str, float]:
        if isinstance(layer.core, Depthwise | Recurrence):
            return _SCALAR_BYTES if layer.inputs[0].dtype == I8 else _SCALAR_FLOATS, layer.macs
        dot = Dot.of(layer.inputs[: 1 if isinstance(layer.core, BlockedMatMul) else 2], self._machine())
        if dot.fp32_precision is InputPrecision.IEEE:
            return _SCALAR_FLOATS, layer.macs
        kind = "tf32" if dot.fp32_precision else PRECISION_OF[dot.dtype]
        self._dots[kind] = dot._replace(fp32_precision=dot.fp32_precision and InputPrecision.TF32)
        return kind, layer.macs * (3 if dot.fp32_precision is InputPrecision.TF32X3 else 1)

    def computed_shapes(self, program: Program) -> Sequence[Shape]:
        assert isinstance(program, CudaProgram)
        return program.computed_shapes

    def compute_probe(self, kind: str) -> Probe:
        """Random sides draw as much power as a model's do, and so meet the same clock."""
        machine, dot = self._machine(), self._dots.get(kind)
        dtype = dot.dtype if dot else I32 if kind == _SCALAR_BYTES else F32
        depth = _DEPTH_BYTES // dtype.itemsize if dot else 4 if dtype == I32 else 1
        values = np.random.default_rng(0).uniform(-100, 100, _ROWS * _DEPTH_BYTES) / (1 if dtype.kind == "i" else 100)
        programs = _PROGRAMS_PER_SM * machine.hardware.sm_count
        seconds = self._timer(values.astype(dtype), lambda placed: _multiplying(placed, dot, programs, self._machine()))
        return lambda: programs * _STEPS * _ROWS * _COLUMNS * depth / seconds()

    def bandwidth_probes(self, sizes: Sequence[int]) -> list[Probe]:
        """Half of the bytes are read and half written."""
        machine = self._machine()
        moved = [max(size, _LEAST_BYTES_PER_SM * machine.hardware.sm_count) for size in sizes]
        timers = {
            size: self._timer(np.ones(size // 8, F32), lambda placed: elementwise_launch(placed, machine))
            for size in set(moved)
        }
        return [partial(_rate, size, timers[size]) for size in moved]

    def _timer(self, values: np.ndarray, write: Writer) -> Callable[[], float]:
        """Of a kernel that reads these values and writes as many."""
        x, y = (Tensor(name, values.shape, values.dtype) for name in "xy")
        layer = Layer("probe", (), Elementwise(), (), x.shape, Formula((Step("load", (), x.dtype),), (0,)), (x,), (y,))
        program, inputs = self._compile_with(Network((x,), (layer,), {"y": y}, {}), write), [self._resident(values)]
        return lambda: sum(program.profile(inputs))


def _rate(amount: int, seconds: Callable[[], float]) -> float:
    return amount / seconds()


def _multiplying(placed: PlacedLayer, dot: Dot | None, programs: int, machine: Machine) -> Launch:
    source, (x,), (y,) = Source("peak", machine, placed.places), placed.operands, placed.outputs
    assert y
    if dot:
        if dot.dtype == I8 and machine.hardware.capability == 90 and machine.overlaps_int8:
            dot, x = dot._replace(is_overlapped=True), disguised(x, F8)
        depth = _DEPTH_BYTES // x.dtype.itemsize
        a = source.load(source.pointer(x) + arange(_ROWS)[DOWN] * depth + arange(depth)[ACROSS], None)
        b = source.load(source.pointer(x) + arange(depth)[DOWN] + arange(_COLUMNS)[ACROSS] * depth, None)
        total = source.let(dot.begun(source.full(0, dot.sum_dtype, (_ROWS, _COLUMNS))))
    else:
        a = b = source.load(source.pointer(x) + arange(_ROWS)[DOWN] * _COLUMNS + arange(_COLUMNS)[ACROSS], None)
        total = source.let(a)
    with source.repeat(_STEPS):
        if dot:
            source.assign(total, dot.multiply_add(a, b, total))
        else:
            source.assign(total, fma(total, 0.5, a) if x.dtype == F32 else call("hs.dot_bytes", total, a, total))
    # Something is stored, or the compiler would drop the loop.
    sums = call("tl.sum", total.bits_as(I32), 1)
    source.run("tl.store", source.pointer(disguised(y, I32)) + arange(_ROWS), sums)
    return source.launch(programs, warps=8)
