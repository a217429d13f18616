"""Seeded random graphs with bodies. A body grows node by node, on the values that it first meets in each trial."""

import numpy as np
from onnx import helper

from halfstep.ir.onnx.nodes import node_from_proto
from halfstep.layers.tensor import F32
from tests.bodies import Body
from tests.runtime.free_graphs import FreeNet, Trial, first_shape
from tests.runtime.random_graphs import Known, RejectedError

_MOST_DEPTH = 2


class FlowNet(FreeNet):
    most_elements = 8000

    def __init__(self, seed=0, moves=()):
        super().__init__(seed)
        self.moves, self.depth, self.scope = moves, 0, ""
        self.counts = []
        """Vectors of one small whole number that the data decides."""

    def names_read(self, node):
        return node_from_proto(node).reads

    def judged(self, node, reads, results):
        if node.op_type == "Concat":
            axis, shapes = node.attribute[0].i, [each.value.shape for each in reads.values()]
            if len({(len(shape), *shape[:axis], *shape[axis:][1:]) for shape in shapes}) > 1:
                raise RejectedError  # ONNX Runtime overlooks the shape of an empty piece.
        return super().judged(node, reads, results)

    def live_values(self, name):
        return [trial.known[name].value for trial in self.trials if not trial.is_refused]

    def grow(self, count, x):
        """Makes about so many moves, the first on `x`. Gives the last tensor."""
        for _ in range(6 * count):
            known = len(self.pool)
            try:
                self.pick(*self.pick(*self.moves))(self, x if self.chance(0.75) else self.pick(*self.pool))
            except RejectedError:
                continue
            if len(self.pool) > known:
                x, count = self.pool[-1], count - 1
            if not count:
                break
        return x

    def control(self, op, *inputs, bodies, outputs, **attributes):
        """`bodies` has each one with its results. Noise that goes in misses their rounding, so that is added."""
        graphs = {key: body.declaring(results, op == "Scan") for key, (body, results) in bodies.items()}
        names = self.node(op, *inputs, outputs=outputs, **graphs, **attributes)
        names = [names] if outputs == 1 else names
        for index, trial in enumerate(self.trials):
            inner = [body.trials[index].known.get(name) for body, results in bodies.values() for name in results]
            inner = [each for each in inner if each and each.noise]
            for name in names if inner and not trial.is_refused else ():
                if (known := trial.known[name]).value.dtype.kind == "f":
                    jolt = self.random.choice([-1, 1], known.value.shape) * max(each.drift for each in inner)
                    pairs = zip(known.noisy, (jolt, -jolt), strict=True)
                    noisy = tuple(np.asarray(a + b).astype(known.value.dtype) for a, b in pairs)
                    trial.known[name] = Known(known.value, noisy, max(each.noise for each in (known, *inner)))
        return names


class RandomBody(Body, FlowNet):
    """The two branches of an If have the same names for their own tensors."""

    def __init__(self, outer):
        if outer.depth == _MOST_DEPTH:
            raise RejectedError
        super().__init__(outer)
        self._outer, self.moves, self.depth = outer, outer.moves, outer.depth + 1
        self._prefix = self.scope = f"{outer.scope}body{len(outer.nodes)}_"
        self.trials = [Trial(each.given, dict(each.known), each.is_refused) for each in outer.trials]
        self.known, self.pool, self.counts = self.trials[0].known, list(outer.pool), list(outer.counts)
        self._names, self._spared = outer._names, outer._spared

    def free_input(self, shape, make):
        return self._captured(self._outer.free_input(shape, make))

    def constant(self, value, name=None):
        return self._captured(self._outer.constant(value)) if self.chance(0.3) else super().constant(value, name)

    def _captured(self, name):
        for trial, outer in zip(self.trials, self._outer.trials, strict=True):
            trial.known[name] = outer.known[name]
        return name

    def own_input(self, like, change=lambda value: value, shape=None):
        """It first holds `change` of an outer tensor."""
        name = self.input(f"given{len(self.inputs)}", shape, change(self._outer.known[like].value).dtype)
        for trial, outer in zip(self.trials, self._outer.trials, strict=True):
            if not trial.is_refused:
                value, noisy, noise = outer.known[like]
                trial.known[name] = Known(change(value), tuple(map(change, noisy)), noise)
        return name

    def require_trials(self, is_entered=lambda trial: True):
        """ONNX Runtime might end the process on what a node of the body has refused."""
        for trial, outer in zip(self.trials, self._outer.trials, strict=True):
            if trial.is_refused and not outer.is_refused and is_entered(outer):
                raise RejectedError

    def declaring(self, results, with_ranks):
        graph = self.of(*results)
        for output, name in zip(graph.output, results, strict=True):
            shape = [None] * len(self.shape(name)) if with_ranks else None
            output.type.CopyFrom(
                helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(self.dtype(name)), shape)
            )
        return graph


def flow_graph(seed, moves):
    """The net and its model. `moves` are lists, of which each is as likely to give the next move."""
    net = FlowNet(seed, moves)
    net.pool.append(x := net.free_input(first_shape(net), lambda sizes: net.values(sizes, F32)))
    net.grow(net.integer(2, 7), x)
    read = {name for node in net.nodes for name in net.names_read(node)}
    model = net.model(*dict.fromkeys(name for name in net.pool if name not in read or net.chance(0.08)) or [x])
    for output in model.graph.output:  # onnx's inference gives wrong sizes to some, which a model must not declare.
        kind = helper.np_dtype_to_tensor_dtype(net.dtype(output.name))
        output.type.CopyFrom(helper.make_tensor_type_proto(kind, None))
    del model.graph.node[:]
    model.graph.node.extend(net.nodes)
    return net, model
