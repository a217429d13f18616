"""What the five examples share: a scratch folder, the command line, and two made-up models."""

import io
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import onnx

from halfstep.cli import main

MNIST = Path(__file__).resolve().parents[1] / "mnist"


def sized(full: int, small: int) -> int:
    return small if "--small" in sys.argv else full


@contextmanager
def workspace() -> Iterator[None]:
    """A temporary folder that holds lenet.onnx, digits.npz to score on, and calib.npz."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), np.load(MNIST / "digits.npz") as digits:
        shutil.copy(MNIST / "lenet.onnx", ".")
        count = sized(1800, 160)
        np.savez("digits.npz", image=digits["image"][:count], labels=digits["labels"][:count])
        np.savez("calib.npz", image=digits["image"][-sized(200, 16) :])
        yield


def halfstep(arguments: str, show: bool = True) -> None:
    """Run a command as the shell would, and stop if it fails."""
    print(f"\n$ halfstep {arguments}", flush=True)
    try:
        with redirect_stdout(sys.stdout if show else io.StringIO()):
            main([*shlex.split(arguments), "--quiet"])
    except SystemExit as stop:
        if stop.code:
            raise


def ten_convolutions(size: int) -> onnx.ModelProto:
    """3x3, from 4 channels to 16, with Xavier-uniform weights and no bias."""
    rng, weights, lines = np.random.default_rng(0), {}, []
    for index, channels in enumerate([4] + [16] * 9):
        bound = np.sqrt(6 / (9 * (channels + 16)))
        weights[f"w{index}"] = rng.uniform(-bound, bound, (16, channels, 3, 3))
        lines.append(f"[conv{index + 1}] x{index + 1} = Conv<pads=[1,1,1,1]>(x{index}, w{index})")
    return _model(f"(float[1,4,{size},{size}] x0) => (float[1,16,{size},{size}] x10)", lines, weights)


def transformer(blocks: int, width: int, tokens: int) -> onnx.ModelProto:
    """Encoder blocks with one head and random weights."""
    rng, weights, lines = np.random.default_rng(0), {"gain": np.ones(width), "scale": np.array(width**-0.5)}, []
    sizes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    for i in range(blocks):
        weights |= {f"w_{name}{i}": rng.normal(0, shape[0] ** -0.5, shape) for name, shape in sizes.items()}
        lines += [
            f"n{i} = LayerNormalization(x{i}, gain)",
            *(f"[attention_{name}{i}] {name}{i} = MatMul(n{i}, w_{name}{i})" for name in "qkv"),
            f"t{i} = Transpose<perm=[0,2,1]>(k{i})  s{i} = MatMul(q{i}, t{i})  u{i} = Mul(s{i}, scale)",
            f"[attend{i}] p{i} = Softmax(u{i})  a{i} = MatMul(p{i}, v{i})",
            f"[attention_o{i}] o{i} = MatMul(a{i}, w_o{i})  r{i} = Add(x{i}, o{i})",
            f"m{i} = LayerNormalization(r{i}, gain)  [mlp_up{i}] h{i} = MatMul(m{i}, w_up{i})  g{i} = Gelu(h{i})",
            f"[mlp_down{i}] d{i} = MatMul(g{i}, w_down{i})  x{i + 1} = Add(r{i}, d{i})",
        ]
    return _model(f"(float[1,{tokens},{width}] x0) => (float[1,{tokens},{width}] x{blocks})", lines, weights)


def _model(signature: str, lines: list[str], weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {signature} {{ {" ".join(lines)} }}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(w, np.float32), name) for name, w in weights.items()
    )
    return model
