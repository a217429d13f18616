"""Models whose attributes and inputs steer addresses, and memory that faults when a CPU kernel leaves a buffer."""

import ctypes
import math
import mmap
from contextlib import suppress
from random import Random

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu import backend
from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.cpu.runtime import call, program
from halfstep.backends.strided import SLACK
from halfstep.errors import DeviceError
from halfstep.ir.blocks import rounding_steps
from halfstep.ir.nibbles import UINT4
from halfstep.ir.onnx.proto import from_proto
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.tensors import numpy_type
from halfstep.ops.shapes import infer
from halfstep.runtime.compiler import shapes_in
from halfstep.runtime.introspect import target_name
from tests.models import Net, run_onnxruntime
from tests.untrusted.damage import FLOATS, INTEGERS, as_engine, damaged_model

_WINDOW = {"kernel_shape": [3, 3], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 1, 1]}
_POSITIONS = ("indices", "grid", "at")
_MOST_ELEMENTS = 20_000
"""A valid model with larger tensors only takes long."""
_PACKED_OFFSETS = program._offsets
_IMAGE = (1, 4, 5, 6)
_SCALE, _ZERO = np.float32(0.1), np.int8(0)


def _bytes(net, x):
    return net.DequantizeLinear(net.QuantizeLinear(x, _SCALE, _ZERO), _SCALE, _ZERO)


def _narrow_weight(net, *shape):
    scales, zeros = np.full(shape[0], _SCALE), np.zeros(shape[0], np.int8)
    return net.DequantizeLinear(net.random.integers(-9, 9, shape, np.int8), scales, zeros, axis=0)


def _indices(net, *shape):
    return net.input("indices", shape, np.int64)


def _in_blocks(net, x):
    levels, scales = net.random.integers(0, 16, (7, 30)).astype(UINT4), np.full((7, 2), _SCALE)
    table = net.DequantizeLinear(levels, scales, levels[:, :2], axis=1, block_size=16)
    rows = net.Add(net.Reshape(x, [4, 30]), net.Gather(table, _indices(net, 4), axis=0))
    return net.Gemm(rounding_steps(net.node, rows, 2, 30, 16), table, transB=1)


def _deformable(net, x):
    value, more = net.Reshape(x, [1, 10, 2, 6]), [("at", [1, 3, 2, 2, 2, 2]), ("weights", [1, 3, 2, 2, 2])]
    inputs = value, [[2, 3], [2, 2]], [0, 6], *(net.input(*each) for each in more)
    return net.node("MultiscaleDeformableAttnPlugin_TRT", *inputs, domain="nvidia")


_BUILDERS = {
    "Conv": lambda n, x: n.Conv(x, n.weight(4, 2, 3, 3), n.weight(4), group=2, **_WINDOW),
    "Conv 1x1": lambda n, x: n.Conv(x, n.weight(3, 4, 1, 1), strides=[1, 2], dilations=[1, 1], pads=[0] * 4),
    "depthwise": lambda n, x: n.Conv(x, n.weight(4, 1, 3, 3), group=4, **_WINDOW),
    "Conv int8": lambda n, x: n.Conv(_bytes(n, x), _narrow_weight(n, 3, 4, 3, 3), **_WINDOW),
    "ConvInteger": lambda n, x: n.ConvInteger(
        n.QuantizeLinear(x, _SCALE, _ZERO), np.ones((2, 4, 3, 3), np.int8), _ZERO, np.int8([1, 2]), **_WINDOW
    ),
    "ConvTranspose": lambda n, x: n.ConvTranspose(x, n.weight(4, 2, 3, 3), output_padding=[1, 0], group=1, **_WINDOW),
    "MaxPool": lambda n, x: n.MaxPool(x, ceil_mode=1, **_WINDOW),
    "AveragePool": lambda n, x: n.AveragePool(x, count_include_pad=1, **_WINDOW),
    "Gather": lambda n, x: n.Gather(x, _indices(n, 2, 3), axis=2),
    "Gather constant": lambda n, x: n.Gather(x, [0, 3, 1], axis=1),
    "GatherElements": lambda n, x: n.GatherElements(x, _indices(n, 1, 2, 5, 3), axis=3),
    "GatherND": lambda n, x: n.GatherND(x, [[[1, 2], [3, 0]]], batch_dims=1),
    "GatherND by input": lambda n, x: n.GatherND(n.Reshape(x, [4, 30]), _indices(n, 3, 1), batch_dims=0),
    "GridSample": lambda n, x: n.GridSample(x, n.input("grid", [1, 3, 4, 2]), align_corners=1),
    "GridSample nearest": lambda n, x: n.GridSample(
        x, n.input("grid", [1, 3, 4, 2]), mode="nearest", padding_mode="border"
    ),
    "deformable": _deformable,
    "blocks": _in_blocks,
    "Resize": lambda n, x: n.Resize(x, None, [2.0, 0.5], mode="cubic", axes=[2, 3], cubic_coeff_a=-0.5),
    "Resize to sizes": lambda n, x: n.Resize(x, None, None, [1, 4, 7, 3], mode="linear"),
    "Slice": lambda n, x: n.Neg(n.Slice(x, [4, 1], [0, 5], [2, 3], [-2, 2])),
    "Pad": lambda n, x: n.Pad(x, [1, -1, 2, 1], 0.5, [2, 3]),
    "Pad reflect": lambda n, x: n.Pad(x, [0, 0, 1, 2, 0, 0, 2, -1], mode="reflect"),
    "Split": lambda n, x: n.Concat(*n.Split(x, [1, 3], axis=1, outputs=2)[::-1], x, axis=1),
    "Tile": lambda n, x: n.Tile(n.Expand(x, [2, 1, 1, 1]), [1, 1, 2, 1]),
    "views": lambda n, x: n.Neg(n.Flatten(n.Unsqueeze(n.Transpose(x, perm=[0, 3, 1, 2]), [1]), axis=3)),
    "DepthToSpace": lambda n, x: n.SpaceToDepth(n.Neg(n.DepthToSpace(x, blocksize=2)), blocksize=2),
    "Gemm": lambda n, x: n.Gemm(n.Reshape(x, [20, 6]), n.weight(3, 6), n.weight(3), transB=1),
    "MatMul": lambda n, x: n.MatMul(
        n.Softmax(n.MatMul(x, n.input("k", [1, 4, 6, 3])), axis=-1), n.input("v", [4, 3, 2])
    ),
    "MatMulInteger": lambda n, x: n.MatMulInteger(
        n.QuantizeLinear(x, _SCALE, _ZERO), np.ones((6, 3), np.int8), _ZERO, np.int8([1, 2, 3])
    ),
    "LayerNormalization": lambda n, x: n.LayerNormalization(x, n.weight(5, 6), n.weight(6), axis=2),
    "BatchNormalization": lambda n, x: n.BatchNormalization(x, *[np.ones(4, np.float32)] * 4, epsilon=0.1),
    "InstanceNormalization": lambda n, x: n.InstanceNormalization(x, n.weight(4), n.weight(4)),
    "GroupNormalization": lambda n, x: n.GroupNormalization(x, n.weight(4), n.weight(4), num_groups=2),
    "reductions": lambda n, x: n.ArgMax(n.ReduceSum(x, [1, 3], keepdims=1), axis=2),
    "elementwise": lambda n, x: n.Clip(n.PRelu(n.Add(x, n.weight(5, 1)), n.weight(4, 1, 1)), -1.0, 1.0),
    "QuantizeLinear": lambda n, x: n.QuantizeLinear(x, np.full(4, _SCALE), np.zeros(4, np.int8), axis=1),
}
MODEL_NAMES = tuple(_BUILDERS)
STEERED_BY_INPUTS = ("Gather", "GatherElements", "GatherND by input", "GridSample", "GridSample nearest", "deformable")


def model_named(name):
    net = Net()
    model = net.model(_BUILDERS[name](net, net.input("x", _IMAGE)))
    model.graph.output[0].ClearField("type")
    return model


def feed_for(model, random, wild=True):
    """Now and then, the inputs that give positions hold values far outside any tensor."""
    feed, numbers = {}, np.random.default_rng(random.randrange(2**32))
    for value in model.graph.input:
        tensor = value.type.tensor_type
        dtype, shape = numpy_type(tensor.elem_type), [size.dim_value for size in tensor.shape.dim]
        array = numbers.integers(-2, 2, shape) if dtype.kind == "i" else numbers.uniform(-1, 1, shape).astype(dtype)
        if wild and value.name in _POSITIONS and array.size and random.random() < 0.5:
            for _ in range(random.choice([1, 8])):
                array.flat[random.randrange(array.size)] = random.choice(INTEGERS if dtype.kind == "i" else FLOATS)
        feed[value.name] = array
    return feed


def check_damaged_model(name, seed, device):
    """It is refused, or it gives what the reference gives. Odd seeds make it an engine, which is not prepared."""
    random = Random(f"{name} {seed}")
    with np.errstate(all="ignore"):
        model = damaged_model(model_named(name), random)
    with suppress(halfstep.HalfstepError):
        if any(math.prod(each.shape) > _MOST_ELEMENTS for each in infer(from_proto(model), {}).types.values()):
            return
    model, feed = as_engine(model) if seed % 2 else model, feed_for(model, random)
    try:
        expected = halfstep.load(model, device="reference", threads=1).run(feed)
    except halfstep.HalfstepError:
        with pytest.raises(halfstep.HalfstepError):
            halfstep.load(model, device=device, threads=1).run(feed)
        return
    _compare(halfstep.load(model, device=device, threads=1).run(feed), expected)


def guard_buffers(monkeypatch, side):
    """Each buffer of a CPU program gets a page that faults, just "before" its start or "after" its slack.

    With no `side`, only the arena's end has one. The pages move with the sizes, so each layout gets new memory.
    """
    page, guards = mmap.PAGESIZE, []

    def offsets_apart(placed, groups, reports, movable, state):
        """The first page has the kernels' reports."""
        packed, total = _PACKED_OFFSETS(placed, groups, reports, movable, state)[0], page
        offsets = {report.buffer: packed.pop(report.buffer) for report in reports}
        guards[:] = [total]
        for buffer in packed:
            size = round_up(buffer.nbytes + SLACK, CACHE_LINE)
            start, total = total + page, total + page + round_up(size, page)
            offsets[buffer] = start if side == "before" else total - size
            guards.append(total)
        return offsets, total + page

    class ProgramWithPages(program.CpuProgram):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.guards = guards.copy()

        def warm_up(self, shapes):
            """It would touch the guard pages too."""

        def _bind(self, arena, inputs):
            guards[:] = at_shapes(self.guards, shapes_in(inputs))
            arena.address, arena.nbytes, arena._room = 0, 0, ()
            return super()._bind(arena, inputs)

    def aligned_bytes(count):
        try:
            memory = np.frombuffer(mmap.mmap(-1, round_up(count, page) + page), np.uint8)
        except OSError as error:
            raise DeviceError("These input shapes need too much working memory.") from error
        for offset in (*guards, memory.size - page):
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0)
        return memory[:count]

    if side:
        monkeypatch.setattr(program, "_offsets", offsets_apart)
    monkeypatch.setattr(backend, "CpuProgram", ProgramWithPages)
    monkeypatch.setattr(call, "_room_for", aligned_bytes)


def check_wild_positions(name, device):
    """Each far or undefined position in turn. An index is an error, and a coordinate spoils only its own result."""
    model = model_named(name)
    engine, reference = (halfstep.load(model, device=each, threads=1) for each in (device, "reference"))
    feed = feed_for(model, Random(0), wild=False)
    key = next(key for key in feed if key in _POSITIONS)
    is_index = feed[key].dtype.kind == "i"
    for value in [each for each in INTEGERS if abs(each) > 6] if is_index else FLOATS:
        feed[key].flat[1] = value
        if is_index:
            with pytest.raises(halfstep.DataError, match="index outside"):
                engine.run(feed)
        else:
            ((output, expected),) = reference.run(feed).items()
            feed[key].flat[1] = 0
            moved = ~np.isclose(reference.run(feed)[output], expected) & (not abs(value) < 1e30)
            feed[key].flat[1] = value
            _compare(engine.run(feed), {output: np.where(moved, np.nan, expected)})


def check_marked_engine(device, sources):
    """Every name, tactic and precision in an engine holds a mark, which none of the generated `sources` may."""
    mark, net = "MARK\"')\n", Net()
    conv = net.Conv(net.input(f"x{mark}", [1, 3, 7, 11]), net.weight(5, 3, 1, 1, name=f"w{mark}"), name=f"conv{mark}")
    model = net.model(net.Softmax(conv, name=f"softmax{mark}"))
    target = target_name(halfstep.load(as_engine(model, {"precision": mark}), device=device, threads=1))
    tactics = {target: {node.name: mark for node in model.graph.node}}
    engine = halfstep.load(as_engine(model, {"precision": mark, "tactics": tactics}), device=device, threads=1)
    feed = net.feed()
    _compare(engine.run(feed), run_onnxruntime(model, feed))
    assert sources
    assert not any("mark" in source.lower() for source in sources)


def _compare(results, expected):
    for key, values in expected.items():
        assert results[key].shape == values.shape
        defined = np.isfinite(values)
        np.testing.assert_allclose(results[key][defined], values[defined], rtol=1e-3, atol=1e-3)
