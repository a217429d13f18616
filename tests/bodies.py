"""Bodies for If, Loop and Scan in test models.

body = Body(net)
x = body.input("x", [4])
y = net.Loop(3, None, start, body=body.of(body.Identity(body.condition), body.Relu(x)))
"""

import itertools

import numpy as np
import onnx
from onnx import helper

from tests.models import Net

_numbers = itertools.count()


class Body(Net):
    """It reads outer tensors by their names. With `loop`, its first inputs are `step` and `condition`."""

    def __init__(self, outer, loop=False):
        super().__init__()
        self.random, self.opsets, self._prefix = outer.random, outer.opsets, f"body{next(_numbers)}_"
        if loop:
            self.step, self.condition = self.input("step", [], np.int64), self.input("condition", [], np.bool_)

    def input(self, name, shape=None, dtype=np.float32):
        return super().input(self._prefix + name, shape, dtype)

    def constant(self, value, name=None):
        return super().constant(value, name or f"{self._prefix}constant_{len(self.initializers)}")

    def node(self, op, *inputs, name=None, **options):
        return super().node(op, *inputs, name=name or f"{self._prefix}{op.lower()}_{len(self.nodes)}", **options)

    def of(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=self.Identity(name)) for name in outputs]
        return helper.make_graph(self.nodes, self._prefix, inputs, results, self.initializers)


def branch(net, condition, then, otherwise, outputs=1, **options):
    """Each of the two takes a body, and gives the name of its result, or a list of them."""

    def made(write):
        results = write(body := Body(net))
        return body.of(*([results] if isinstance(results, str) else results))

    return net.If(condition, then_branch=made(then), else_branch=made(otherwise), outputs=outputs, **options)
