"""Models of one LSTM, GRU or RNN, and the check of a device against ONNX Runtime."""

from typing import NamedTuple

import numpy as np

from halfstep.ir.onnx.proto import to_proto
from halfstep.layers.kinds import Segment
from halfstep.passes.load import load_model
from halfstep.runtime.introspect import describe_layers
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime
from tests.quantize.models import narrow

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES = 5
BOTH = {"direction": "bidirectional"}


class Recurrent(NamedTuple):
    """`given` are the optional inputs, by their first letters: bias, lengths, hidden state, cell state, peepholes."""

    op: str
    hidden: int
    given: str = ""
    attributes: dict = {}  # noqa: RUF012
    outputs: tuple[str, ...] = ("y", "last")
    has_fed_weights: bool = False
    dtype: type = np.float32

    def net(self, layout=0):
        net, hidden, width = Net(), self.hidden, GATES[self.op] * self.hidden
        directions = 2 if self.attributes.get("direction") == "bidirectional" else 1

        def weight(name, *shape):
            if self.has_fed_weights:
                return net.input(name, [directions, *shape], self.dtype)
            values = net.random.standard_normal((directions, *shape)) / np.sqrt(shape[-1] if shape[1:] else 4)
            return net.constant(values.astype(self.dtype), name)

        state = ["batch", directions, hidden] if layout else [directions, "batch", hidden]
        inputs = [
            net.input("x", [*(["batch", "steps"] if layout else ["steps", "batch"]), FEATURES], self.dtype),
            weight("w", width, FEATURES),
            weight("r", width, hidden),
            weight("b", 2 * width) if "b" in self.given else None,
            net.input("lengths", ["batch"], np.int32) if "l" in self.given else None,
            net.input("h", state, self.dtype) if "h" in self.given else None,
            net.input("c", state, self.dtype) if "c" in self.given else None,
            weight("p", 3 * hidden) if "p" in self.given else None,
        ][: 8 if self.op == "LSTM" else 6]
        attributes = self.attributes | ({"layout": 1} if layout else {})
        net.node(self.op, *inputs, name="cell", outputs=list(self.outputs), hidden_size=hidden, **attributes)
        return net

    def model(self, layout=0, **sizes):
        """`sizes` fix the steps or the batch."""
        net = self.net(layout)
        for name, (shape, dtype) in net.inputs.items():
            net.input(name, [sizes.get(size, size) for size in shape], dtype)
        return net.model(*filter(None, self.outputs))

    def feed(self, steps, batch):
        """The lengths include the whole sequence and, in a batch, nothing."""
        feed = self.net().feed(steps=steps, batch=batch)
        if "lengths" in feed:
            feed["lengths"] = np.int32([steps, 0, *np.random.default_rng(0).integers(1, steps + 1, batch)])[:batch]
        return {name: value * self.dtype(0.3) if name in ("w", "r") else value for name, value in feed.items()}


ALL = ("y", "last", "memory")
CASES = {
    "lstm": Recurrent("LSTM", 40, "b", BOTH, ALL),
    "lstm-everything": Recurrent("LSTM", 19, "blhcp", BOTH | {"clip": 0.8}, ALL),
    "lstm-coupled": Recurrent("LSTM", 1, "lcp", {"direction": "reverse", "input_forget": 1}, ("", "", "memory")),
    "lstm-activations": Recurrent(
        "LSTM",
        6,
        "bh",
        BOTH
        | {"activations": ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"]}
        | {"activation_alpha": [0.3, 0.7, 0.9, 0.6], "activation_beta": [0.4, 1.2, 0.1]},
        ("y",),
    ),
    "lstm-fed-weights": Recurrent("LSTM", 18, "bhp", BOTH, ALL, has_fed_weights=True),
    "lstm-fp16": Recurrent("LSTM", 20, "blhc", BOTH, ALL, dtype=np.float16),
    "gru": Recurrent("GRU", 35, "blh", BOTH | {"clip": 0.9}),
    "gru-linear-before-reset": Recurrent("GRU", 150, "bl", BOTH | {"linear_before_reset": 1}),
    "gru-activations": Recurrent("GRU", 7, "", {"activations": ["HardSigmoid", "LeakyRelu"]}, ("", "last")),
    "gru-fed-weights": Recurrent("GRU", 5, "bh", {"linear_before_reset": 1}, has_fed_weights=True),
    "rnn": Recurrent("RNN", 33, "blh", BOTH | {"clip": 1.5}),
    "rnn-activations": Recurrent(
        "RNN", 4, "b", BOTH | {"activations": ["Softplus", "ThresholdedRelu"], "activation_alpha": [0.2]}
    ),
    "rnn-relu": Recurrent("RNN", 16, "h", {"direction": "reverse", "activations": ["Relu"]}),
}


def narrow_model(name, precision, steps, batch):
    case = CASES[name]
    graph = load_model(case.model(steps=steps, batch=batch))
    return to_proto(narrow(graph, precision, case.feed(steps, batch))[1])


def assert_native(engine):
    assert Segment.kind not in {layer.kind for layer in describe_layers(engine)}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, want in expected.items():
        tolerance = 2e-3 if want.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(found[name], want, tolerance, tolerance, err_msg=name, strict=True)


def check_recurrent(name, device, sizes, threads=1):
    """`sizes` are pairs of steps and batches. If there is only one, the model takes no other."""
    case = CASES[name]
    fixed = dict(zip(("steps", "batch"), sizes[0], strict=True)) if len(sizes) == 1 else {}
    engine = engine_of(model := case.model(**fixed), device, threads)
    assert_native(engine)
    for steps, batch in sizes:
        feed = case.feed(steps, batch)
        assert_close(engine.run(feed), run_onnxruntime(model, feed))
