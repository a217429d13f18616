import numpy as np
import pytest

import halfstep
from halfstep.passes.load import load_model
from tests.frontend.wire import message, varint

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 6, 6, 4), np.float32)
KERNEL, DEPTHWISE, V = (RANDOM.uniform(0.5, 1, shape).astype(np.float32) for shape in ((3, 3, 4, 4), (3, 3, 4, 2), 4))
ORDERS = {"N+C": [0, 2, 2**31 - 1, 1], "+CK": [2, 2**31 - 1, 1, 0], "+KC": [2, 2**31 - 1, 0, 1]}
DTYPES = {"f": 0x20020, "i": 0x10020}


def integers(values):
    return message((1, b"".join(map(varint, values))))


def field(key, value):
    if key == "inputs_orders":
        orders = ((1, message((1, message((1, -1), (2, integers(ORDERS[each])))))) for each in value)
        return message((104, message(*orders)))
    if isinstance(value, list | tuple):
        return message((8, integers(value)))
    return message((101 if key == "dtype" else {str: 1, float: 3, bool: 5, int: 7, bytes: 9}[type(value)], value))


class Uff:
    def __init__(self):
        self.nodes = []
        self.x = self.add("Input", shape=[-1, 6, 6, 4], dtype=DTYPES["f"])

    def add(self, operation, *inputs, **fields):
        names = [each if isinstance(each, str) else self.constant(np.asarray(each)) for each in inputs]
        name = f"{operation}_{len(self.nodes)}"
        entries = ((4, message((1, key), (2, field(key, value)))) for key, value in fields.items())
        self.nodes.append(message((1, name), *((2, each) for each in names), (3, operation), *entries))
        return name

    def constant(self, array):
        kind = array.dtype.kind
        return self.add("Const", shape=array.shape, dtype=DTYPES[kind], values=array.astype(f"{kind}4").tobytes())

    def conv(self, source, kernel, **fields):
        return self.add("Conv", source, kernel, inputs_orders=["N+C", "+CK"], **fields)

    def save(self, folder, output):
        self.add("MarkOutput", output)
        (folder / "net.uff").write_bytes(message((1, 1), (4, message(*((2, node) for node in self.nodes[::-1])))))
        return folder / "net.uff"


def windows(padding, stride=1):
    padded = np.pad(X, [(0, 0), padding, padding, (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]


def upsampled():
    full = np.zeros((2, 13, 13, 4))
    for i, j in np.ndindex(3, 3):
        full[:, i : i + 12 : 2, j : j + 12 : 2] += X @ KERNEL[i, j].T
    return full[:, :12, :12]


def moved(net):
    """The input again, but held channels-first."""
    return net.conv(net.x, np.eye(4).reshape(1, 1, 4, 4))


def flattened(net):
    batch = net.add("StridedSlice", net.add("Shape", net.x), [0], [1], [1], shrink_axis_mask=1)
    return net.add("Reshape", moved(net), net.add("Stack", batch, -1, axis=0))


CASES = {
    "same": (
        lambda net: net.conv(net.x, KERNEL, strides=[2, 2], implicit_padding="same"),
        lambda: np.einsum("nhwcij,ijck->nhwk", windows((0, 1), 2), KERNEL),
    ),
    "depthwise": (
        lambda net: net.conv(net.x, DEPTHWISE, number_groups=4, padding=[1, 1]),
        lambda: np.einsum("nhwcij,ijcm->nhwcm", windows((1, 1)), DEPTHWISE).reshape(2, 6, 6, 8),
    ),
    "transposed": (
        lambda net: net.add(
            "ConvTranspose",
            net.x,
            KERNEL,
            [2, 12, 12, 4],
            strides=[2, 2],
            implicit_padding="same",
            inputs_orders=["N+C", "+KC"],
        ),
        upsampled,
    ),
    "average": (
        lambda net: net.add("Pool", net.x, func="avg", kernel=[3, 3], strides=[1, 1], padding=[1, 1]),
        lambda: windows((1, 1)).mean((4, 5)),
    ),
    "batch norm": (
        lambda net: net.add("BatchNorm", net.x, V, V, V, V, epsilon=0.5, inputs_orders=["N+C"]),
        lambda: (X - V) / np.sqrt(V + 0.5) * V + V,
    ),
    "binary": (
        lambda net: net.add(
            "Binary", net.add("Binary", net.add("Unary", V, func="rsqrt"), moved(net), func="sub"), net.x, func="mul"
        ),
        lambda: (V**-0.5 - X) * X,
    ),
    "concat": (lambda net: net.add("Concat", moved(net), net.x, axis=3), lambda: np.concatenate([X, X], 3)),
    "pad": (
        lambda net: net.add("Pad", moved(net), [[0, 0], [1, 2], [3, 0], [0, 1]]),
        lambda: np.pad(X, [[0, 0], [1, 2], [3, 0], [0, 1]]),
    ),
    "mean": (
        lambda net: net.add("Reduce", moved(net), func="mean", axes=[1, 2], keepdims=False),
        lambda: X.mean((1, 2)),
    ),
    "softmax": (
        lambda net: net.add("Softmax", moved(net), axis=0),
        lambda: np.exp(X) / np.exp(X).sum(3, keepdims=True),
    ),
    "computed shape": (flattened, lambda: X.reshape(2, -1)),
}


@pytest.mark.parametrize("case", CASES)
def test_layers(tmp_path, case):
    (make, expected), net = CASES[case], Uff()
    output = make(net)
    outputs = halfstep.load(net.save(tmp_path, output), device="reference").run({net.x: X})
    np.testing.assert_allclose(outputs[output], expected(), rtol=1e-4, atol=1e-5)


def test_nothing_is_transposed_between_convolutions(tmp_path):
    net = Uff()
    hidden = net.add("Activation", net.add("Binary", net.conv(net.x, KERNEL), V, func="add"), func="relu6")
    graph = load_model(net.save(tmp_path, net.conv(hidden, KERNEL)))
    assert [node.op for node in graph.nodes] == ["Transpose", "Conv", "Clip", "Conv", "Transpose"]
    assert hidden in graph.producers


def test_an_unsupported_layer_and_a_cut_file_are_named(tmp_path):
    net = Uff()
    path = net.save(tmp_path, net.add("_NMS_TRT", net.x))
    with pytest.raises(halfstep.ModelError, match=r"'_NMS_TRT_1' \(NMS_TRT\) is not supported"):
        load_model(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(halfstep.ModelError, match=r"net\.uff is cut short"):
        load_model(path)
