from pathlib import Path

import numpy as np
import pytest

BUILD = "build model.onnx -o kept"
INT8 = f"{BUILD} --precision int8 --calib"
READERS_OF_DATA = [
    "run model.onnx -o kept --input",
    "eval model.onnx other.onnx --json kept --data",
    "bench model.onnx --json kept --data",
    "optimize model.onnx -o kept --data",
    INT8,
]
READERS_OF_MODELS = [
    "build -o kept",
    "run --input data.npz -o kept",
    "inspect --json kept",
    "bench --json kept model.onnx",
    "eval --data data.npz --json kept model.onnx",
    "optimize --data data.npz -o kept",
]


@pytest.fixture
def refused(halfstep):
    """Checks that a command exits 2 with one line that holds every cause, and leaves the files as they were."""
    x = np.zeros((6, 3, 8, 8), np.float32)
    Path("kept").write_bytes(b"precious")
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:4000])
    Path("notes.onnx").write_text("These are my notes.\n")
    Path("five.txt").write_text("1\n2\n3\n4\n5\n")
    np.savez("name.npz", image=x)
    np.savez("shape.npz", x=x[:, :, :7])
    np.savez("type.npz", x=x.astype(str))
    np.savez("empty.npz", x=x[:0])
    np.savez("count.npz", x=x, labels=np.arange(5))
    np.savez("classes.npz", x=np.load("calib.npz")["x"], labels=np.arange(32))
    np.savez("one.npz", x=x)

    def check(command, *causes):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        outcome = halfstep(command)
        assert (outcome.status, outcome.out) == (2, "")
        assert outcome.err.startswith("Error: ")
        assert outcome.err.count("\n") == 1
        for cause in causes:
            assert cause in outcome.err
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    return check


@pytest.mark.parametrize("command", READERS_OF_MODELS)
@pytest.mark.parametrize("file", ["missing.onnx", "cut.onnx", "notes.onnx"])
def test_bad_models(refused, command, file):
    refused(f"{command} {file}", file)


@pytest.mark.parametrize("command", READERS_OF_DATA)
@pytest.mark.parametrize(
    ("file", "causes"),
    [
        ("missing.npz", []),
        ("name.npz", ["'x'", "'image'"]),
        ("shape.npz", ["'x'", "shape"]),
        ("type.npz", ["'x'", "float32"]),
        ("empty.npz", ["no samples"]),
        ("count.npz", ["5 labels", "6 samples"]),
    ],
)
def test_bad_data(refused, command, file, causes):
    refused(f"{command} {file}", file, *causes)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{BUILD} --precision int8", "--calib"),
        (f"{BUILD} --layer-precision conv=int8", "--calib"),
        (f"{BUILD} --precision int2", "int2"),
        (f"{BUILD} --device abacus", "abacus"),
        (f"{BUILD} --threads 0", "threads"),
        (f"{BUILD} --threads many", "--threads"),
        (f"{BUILD} --seed -1", "--seed"),
        (f"{BUILD} --shapes 1x3x8x8", "NAME:SHAPE"),
        (f"{BUILD} --shapes y:1x3x8x8", "'y'"),
        (f"{BUILD} --shapes x:0x3x8x8", "1 or more"),
        (f"{BUILD} --min-shapes x:1x3", "'x'"),
        (f"{BUILD} --shapes x:9x3x8x8 --max-shapes x:4x3x8x8", "'x'"),
        (f"{BUILD} --layer-precision conv", "PATTERN=PRECISION"),
        (f"{BUILD} --layer-precision cnv=fp32", "'conv'"),
        (f"{BUILD} --task painting", "painting"),
        (f"{BUILD} --json kept", "kept"),
        (f"{BUILD} --colour", "--colour"),
        (f"{INT8} calib.npz --calibrator guess", "guess"),
        ("build model.onnx", "--output"),
        ("build model.onnx -o model.onnx", "model.onnx"),
        ("build model.onnx -o nowhere/engine.onnx", "nowhere"),
        ("build model.onnx -o .", "folder"),
        ("run model.onnx --input data.npz -o data.npz", "data.npz"),
        ("run model.onnx --input data.npz -o kept --batch 0", "--batch"),
        ("run model.onnx --input data.npz -o scores.npy", ".npz"),
        (f"{INT8} five.txt", "--calib-cache"),
        ("eval model.onnx --data five.txt", "--labels"),
        ("eval model.onnx --data calib.npz", "no labels"),
        ("eval model.onnx --data classes.npz", "0 to 9"),
        ("eval model.onnx --data data.npz --labels five.txt", "5 labels"),
        ("eval model.onnx --data data.npz --max-drop 1", "--max-drop"),
        ("eval model.onnx other.onnx --data data.npz --margin nan", "--margin"),
        ("bench model.onnx --rounds 2", "--rounds"),
        ("bench model.onnx --batch 2 --shapes x:4x3x8x8", "--batch"),
        ("optimize model.onnx --data one.npz -o kept", "too few"),
        ("optimize model.onnx --data data.npz --max-drop -1", "--max-drop"),
        ("optimize model.onnx --data data.npz --time-limit 0", "--time-limit"),
        ("optimise model.onnx", "'optimize'"),
    ],
)
def test_bad_usage(refused, command, cause):
    refused(command, cause)


def test_numbers_parted_by_spaces_are_not_taken_for_engines(refused):
    refused("eval model.onnx --data data.npz --json kept --mean 0.485 0.456 0.406", "0.456", "commas")
