"""Build small ONNX models for tests.

net = Net()
x = net.input("x", ["batch", 3, 8, 8])
y = net.Relu(net.Conv(x, net.weight(4, 3, 3, 3), pads=[1, 1, 1, 1], name="conv"))
model = net.model(y)
outputs = run_onnxruntime(model, net.feed(batch=2))
"""

from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Net:
    """`net.Op(*inputs, **attributes)` adds a node and returns its output's name.

    An input is a name, None for an absent one, or a constant. Python floats become float32, and ints int64.
    """

    def __init__(self, opset=21, seed=0):
        self.opsets = {"": opset}
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], {}, []

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)

    def input(self, name, shape, dtype=np.float32):
        self.inputs[name] = (shape, np.dtype(dtype))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, name or f"constant_{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, name=None):
        """Random, and scaled so that a convolution keeps its input's size."""
        values = self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return self.constant(values.astype(np.float32), name)

    def node(self, op, *inputs, name=None, outputs=1, domain="", **attributes):
        """`outputs` is a count or a list of names. Several outputs come back as a list."""
        name = f"{op.lower()}_{len(self.nodes)}" if name is None else name
        if isinstance(outputs, int):
            outputs = [f"{name or len(self.nodes)}_out{index or ''}" for index in range(outputs)]
        names = [each if isinstance(each, str) else "" if each is None else self.constant(each) for each in inputs]
        self.opsets.setdefault(domain, 1)
        self.nodes.append(helper.make_node(op, names, outputs, name=name, domain=domain, **attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def model(self, *outputs):
        """The outputs' types are inferred, as far as onnx can."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.initializers)
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        ir_version = max(7, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version))
        model.graph.ClearField("value_info")
        return model

    def graph(self, *outputs):
        """The model, prepared."""
        from halfstep.passes.load import load_model  # Here, so that an earlier release can make fixtures with `Net`.

        return load_model(self.model(*outputs))

    def feed(self, **sizes):
        """Random inputs: normal floats, or integers from 0 to 3. A free dimension is as in `sizes`, or 2."""
        feed = {}
        for name, (shape, dtype) in self.inputs.items():
            size = [each if isinstance(each, int) and each >= 0 else sizes.get(each, 2) for each in shape]
            values = self.random.integers(0, 4, size) if dtype.kind in "iub" else self.random.standard_normal(size)
            feed[name] = np.asarray(values).astype(dtype)
        return feed


def run_onnxruntime(model, feed, optimize=False):
    """The outputs by name, from ONNX Runtime alone. `model` is a path or a `ModelProto`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def relative_error(actual, expected):
    """In the L2 norm."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
