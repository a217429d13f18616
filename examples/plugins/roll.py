"""A model with an operator of its own, and a plugin for it. This file also serves as `--plugin roll.py`."""

import numpy as np
import onnx.parser

import halfstep

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
shifted (float[batch, 4] x) => (float[batch, 4] y) {
    positive = Relu (x)
    rolled = com.example.Roll <by = 1> (positive)
    y = Add (rolled, x)
}
"""


@halfstep.plugin("com.example::Roll", outputs=lambda x, **attributes: [x])
def roll(x, *, by=1):
    """On a GPU, `x` is a PyTorch CUDA tensor."""
    return np.roll(x, by, axis=1) if isinstance(x, np.ndarray) else x.roll(by, 1)


if __name__ == "__main__":
    engine = halfstep.build(onnx.parser.parse_model(MODEL), plugins=[roll], no_fallback=True)
    print(engine.run({"x": np.float32([[1, -2, 3, 4]])})["y"])
