"""Seeded random graphs, with ONNX Runtime's results and how far rounding could move them.

Each node is run as it is proposed, on its inputs and on two copies that carry opposite noise. It is kept only if it
is valid and the three results are close, so no tie or cancellation is left to tell two correct runtimes apart.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as state

from halfstep.layers.tensor import BOOL, F16, F32, I8, I32, I64, U8
from tests.models import Net

_NOISE = {F32: 3e-6, F16: 1.5e-3, np.dtype(np.float64): 1e-12}
_ROUGH_SIGMOID = 2e-4  # What a backend may use before it quantises.
_ERF_ROUNDING = 2e-7
_MOST_DRIFT = 40  # In multiples of the largest noise that went in.

REFUSALS = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException)
"""ONNX Runtime's ways to refuse a node. Any other exception is a fault in a move, and fails the test."""


class RejectedError(Exception):
    pass


class Known(NamedTuple):
    value: np.ndarray
    noisy: tuple[np.ndarray, np.ndarray]
    noise: float

    @property
    def drift(self):
        return max(np.abs(each.astype(np.float64) - self.value).max(initial=0) for each in self.noisy)

    @property
    def tolerance(self):
        return 4 * self.drift + self.noise * (self.largest + 0.01)

    @property
    def largest(self):
        return float(np.abs(self.value.astype(np.float64)).max(initial=0))


class RandomNet(Net):
    most_elements = 6000

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.known, self.given, self.pool = {}, {}, []
        self.share_of_float_layers = 0.4

    def integer(self, low, high):
        """Both ends are included."""
        return int(self.random.integers(low, high, endpoint=True))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def pick(self, *choices):
        if not choices:
            raise RejectedError
        return choices[self.integer(0, len(choices) - 1)]

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self, name):
        return list(self.known[name].value.shape)

    def dtype(self, name):
        return self.known[name].value.dtype

    def axis(self, name):
        rank = len(self.shape(name))
        return self.pick(*range(-rank, rank))

    def values(self, shape, dtype):
        if dtype.kind == "f":
            return np.asarray(self.random.standard_normal(shape)).astype(dtype)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in (U8, I8) else (-3, 3)
        return np.asarray(self.random.integers(low, high, shape, endpoint=True)).astype(dtype)

    def feed_in(self, value):
        name = f"input_{len(self.given)}"
        self.given[name], self.known[name] = value, Known(value, (value, value), 0)
        sizes = [f"{name}_{axis}" if self.chance(0.2) else size for axis, size in enumerate(value.shape)]
        return self.input(name, sizes, value.dtype)

    def constant(self, value, name=None):
        name = super().constant(value, name)
        value = numpy_helper.to_array(self.initializers[-1])
        self.known[name] = Known(value, (value, value), 0)
        return name

    def leaf(self, value):
        return self.feed_in(value) if self.chance(0.4) else self.constant(value)

    def partner(self, shape, dtype):
        """A tensor of this shape and type, if possible one that the graph computes."""
        alike = [name for name in self.pool if (self.shape(name), self.dtype(name)) == (list(shape), dtype)]
        return self.pick(*alike) if alike and self.chance(0.8) else self.leaf(self.values(shape, dtype))

    def broadcast_partner(self, name, dtype=None):
        shape, dtype = self.shape(name), dtype or self.dtype(name)
        fitting = [each for each in self.pool if self.dtype(each) == dtype and _broadcast(shape, self.shape(each))]
        if fitting and self.chance(0.5):
            return self.pick(*fitting)
        if self.chance(0.5):
            shape = [self.pick(size, 1, self.integer(1, 3) if size == 1 else 1) for size in shape]
            shape = shape[self.integer(0, len(shape)) :]
        return self.partner(shape, dtype)

    def node(self, op, *inputs, **options):
        outputs = super().node(op, *inputs, **options)
        try:
            self._run(self.nodes[-1])
        except RejectedError:
            self.nodes.pop()
            raise
        self.pool += self.nodes[-1].output
        return outputs

    def _run(self, node):
        reads = {name: self.known[name] for name in node.input if name}
        self.known |= self.judged(node, reads, results_of(session_of(node, reads), reads))

    def judged(self, node, reads, results):
        """The node's outputs, unless noise moves them too far."""
        outputs = {}
        for name, value, *noisy in zip(node.output, *results, strict=True):
            if value.size > self.most_elements or any(each.shape != value.shape for each in noisy):
                raise RejectedError
            own = max(_NOISE.get(value.dtype, 0), _ROUGH_SIGMOID * (node.op_type == "Sigmoid"))
            if node.op_type == "Gelu" and value.size:  # Far below zero, 1 + erf cancels and leaves erf's rounding.
                own = max(own, _ERF_ROUNDING * reads[node.input[0]].largest / (float(np.abs(value).max()) + 0.01))
            noise = max(own, *(each.noise for each in reads.values()))
            known = Known(value, tuple(noisy), noise if value.dtype in _NOISE else 0)
            if not (known.largest < 1e4 and known.drift <= _MOST_DRIFT * known.noise * known.largest):
                raise RejectedError
            if value.dtype in _NOISE:
                sizes = [np.abs(value) + known.largest / 4]
                if node.op_type in _SUMS:  # The terms of a sum may be far larger than it is.
                    sizes.append(reads[node.input[0]].largest / 4)
                least = float(np.finfo(value.dtype).smallest_subnormal) * (known.largest > 0)
                jolt = self.random.choice([-1, 1], value.shape) * np.maximum(own * sum(sizes), least)
                pairs = zip(noisy, (jolt, -jolt), strict=True)
                known = known._replace(noisy=tuple(np.asarray(a + b).astype(value.dtype) for a, b in pairs))
            outputs[name] = known
        return outputs


_SUMS = (
    "Conv",
    "ConvTranspose",
    "MatMul",
    "Gemm",
    "Einsum",
    "ReduceSum",
    "ReduceMean",
    "AveragePool",
    "GlobalAveragePool",
)


def _broadcast(shape, other):
    return all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], other[::-1], strict=False))


def session_of(node, reads):
    specs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.value.dtype), None)
        for name, each in reads.items()
    ]
    graph = helper.make_graph([node], "node", specs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    except REFUSALS as error:
        raise RejectedError from error


def results_of(session, reads):
    """On the values, and on each noisy copy."""
    feeds = [{name: (each.value, *each.noisy)[copy] for name, each in reads.items()} for copy in range(3)]
    try:
        return [session.run(None, feed) for feed in feeds]
    except REFUSALS as error:
        raise RejectedError from error


def random_graph(seed, moves, dtype=None):
    """The net and its outputs. Each of `moves` takes a net and a tensor, and adds nodes that read it.

    With `dtype`, the input and every layer have that type.
    """
    net = RandomNet(seed)
    if dtype:
        net.share_of_float_layers = 1
    sizes = (1, 2, 3, 4, 5, 6, 8, 9, 17) if dtype or net.chance(0.95) else (0, 1, 2, 3)
    shape = [net.pick(*sizes) for _ in range(net.pick(0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5))]
    while math.prod(shape) > 800:
        shape[int(np.argmax(shape))] //= 2
    net.pool.append(net.feed_in(net.values(shape, dtype or net.pick(*[F32] * 12, F16, F16, U8, I8, I32, I64, BOOL))))
    return net, grown(net, moves, net.integer(3, 22))


def grown(net, moves, wanted):
    """Makes moves until the net has about so many nodes, and gives its outputs."""
    depth = net.pick(0.3, 0.7, 0.9)
    if net.chance(0.5):  # A few kinds of move, so that they meet each other often.
        moves = [net.pick(*moves) for _ in range(6)]
    for _ in range(60):
        if len(net.nodes) < wanted:
            try:
                net.pick(*moves)(net, net.pool[-1] if net.chance(depth) else net.pick(*net.pool))
            except RejectedError:
                continue
    read = {name for node in net.nodes for name in node.input}
    outputs = [name for name in net.pool if name not in read or net.chance(0.08)]
    extras = [name for name in net.known if name.startswith(("input", "constant")) and net.chance(0.02)]
    return list(dict.fromkeys(outputs + extras))


def assert_matches(source, outputs):
    """`source` is a net, or one of its trials."""
    for name, got in outputs.items():
        known = source.known[name]
        assert (got.shape, got.dtype) == (known.value.shape, known.value.dtype), name
        np.testing.assert_allclose(got, known.value, 0, known.tolerance, err_msg=name)


def is_misinferred(net, outputs):
    """Whether ONNX's shape inference gives any tensor a size that it does not have."""
    inferred = onnx.shape_inference.infer_shapes(net.model(*outputs)).graph.value_info
    pairs = (zip(each.type.tensor_type.shape.dim, net.shape(each.name), strict=False) for each in inferred)
    return any(dim.HasField("dim_value") and dim.dim_value != size for sizes in pairs for dim, size in sizes)
