"""Bits a weight, KL divergence from FP32, and perplexity of SmolLM2 in INT8, INT4 and two peers' 4-bit files."""

import argparse
import json
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx

import halfstep
from benchmarks.loaders import onnxruntime_runner
from benchmarks.models import SMOLLM2, SMOLLM2_4BIT, SMOLLM2_SOURCE, add_folder_options, model_path
from halfstep.ir.tensors import stored_size

WINDOW = 512
BUILDS = {
    "int8": {"precision": "int8"},
    "int4": {"precision": "int4"},
    "int4-uncalibrated": {"precision": "int4", "calib": None},
}
ONNXRUNTIME, LLAMA_CPP = "onnxruntime-4bit", "llama.cpp-q4_0"
_LEAST_COUNTED = 256
"""Smaller tensors are shapes and factors of the graph, and not weights."""


class Score:
    """llama.cpp scores only the tokens after each window's middle, so those get a perplexity of their own."""

    def __init__(self):
        self.divergences, self.losses = [], []

    def add(self, tokens, logits, exact, probabilities):
        found = log_softmax(logits)
        self.losses.append(-found[np.arange(WINDOW - 1), tokens[1:]])
        self.divergences.append(np.einsum("tv,tv->t", probabilities, exact - found).mean())

    def figures(self):
        losses = np.array(self.losses, np.float64)
        return {
            "kl": float(np.mean(self.divergences)),
            "kl_error": float(np.std(self.divergences) / np.sqrt(len(losses))),
            "perplexity": float(np.exp(losses.mean())),
            "late_perplexity": float(np.exp(losses[:, WINDOW // 2 :].mean())),
        }


def log_softmax(logits):
    shifted = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def windows_of(text):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2_SOURCE, "tokenizer.json"))
    tokens = np.array(tokenizer.encode(text.read_text(encoding="utf-8")).ids, np.int64)
    return tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)


def weight_bytes(path):
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return sum(stored_size(tensor) for tensor in tensors if np.prod(tensor.dims) >= _LEAST_COUNTED)


def parameter_count(path):
    """The exporter writes the table a second time for the head, and a weight counts once."""
    shapes = [tuple(tensor.dims) for tensor in onnx.load(path).graph.initializer]
    sizes = [int(np.prod(shape)) for shape in shapes if np.prod(shape) >= _LEAST_COUNTED]
    return sum(sizes) - max(sizes)


def empty_cache(path):
    inputs = onnx.load(path).graph.input
    shapes = {each.name: [size.dim_value for size in each.type.tensor_type.shape.dim] for each in inputs}
    return {name: np.zeros((1, *shape[1:]), np.float32) for name, shape in shapes.items() if len(shape) == 4}


def built(model, name, options):
    """The engine's file, and the seconds that it took unless it was there already."""
    path = options.engines / f"{SMOLLM2}.{name}.engine.onnx"
    if path.exists():
        return path, None
    start, text = time.monotonic(), {"task": "language", "tokenizer": f"hf://{SMOLLM2_SOURCE}"}
    halfstep.build(model, path, threads=options.threads, **{"calib": options.calib, **text, **BUILDS[name]})
    return path, time.monotonic() - start


def llama_cpp_figures(options, windows):
    command = [options.llama_cpp / "llama-perplexity", "-m", options.gguf, "-f", options.text, "-c", WINDOW]
    command += ["-b", WINDOW, "--chunks", windows, "-t", options.threads]
    printed = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return {"late_perplexity": float(re.search(r"PPL = ([\d.]+)", printed.stdout + printed.stderr)[1])}


def gguf_bytes(path):
    import gguf

    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def measure(options):
    model = model_path(SMOLLM2, options.folder)
    windows, cache, count = windows_of(options.text)[: options.windows], empty_cache(model), parameter_count(model)
    rows, runners = {"fp32": {"bits": 32.0}}, {}
    for name in options.names:
        if name in BUILDS:
            path, seconds = built(model, name, options)
            runners[name] = halfstep.load(path, threads=options.threads).run
        else:
            path, seconds = model_path(SMOLLM2_4BIT, options.folder), None
            runners[name] = onnxruntime_runner(path, options.threads)
        rows[name] = {"bits": 8 * weight_bytes(path) / count, "build_s": seconds}
    baseline, scores = halfstep.load(model, threads=options.threads).run, {name: Score() for name in rows}
    for tokens in windows:
        feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": np.arange(WINDOW)}
        feed = {name: value[None] for name, value in feed.items()} | cache
        exact = log_softmax(baseline(feed)["logits"][0])
        probabilities = np.exp(exact)
        for name, score in scores.items():
            score.add(tokens, runners[name](feed)["logits"][0] if name in runners else exact, exact, probabilities)
    rows = {name: row | scores[name].figures() for name, row in rows.items()}
    if options.llama_cpp:
        rows[LLAMA_CPP] = {"bits": 8 * gguf_bytes(options.gguf) / count} | llama_cpp_figures(options, len(windows))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*BUILDS, ONNXRUNTIME]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(choices)}")
    parser.add_argument("--text", type=Path, required=True, help="the text to score, such as WikiText-2's test set")
    parser.add_argument("--calib", type=Path, required=True, help="other text, to calibrate on")
    parser.add_argument("--windows", type=int, help=f"score only the first so many windows of {WINDOW} tokens")
    parser.add_argument("--engines", type=Path, default=Path(), help="where engines are kept, and found again")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="the folder of llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, help="its Q4_0 file")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path)
    add_folder_options(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - set(choices):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    if bool(options.llama_cpp) != bool(options.gguf):
        parser.error("--llama-cpp and --gguf go together")
    options.names = options.names or choices
    rows = measure(options)
    columns = {"bits": 2, "kl": 4, "kl_error": 4, "perplexity": 2, "late_perplexity": 2, "build_s": 0}
    print(f"{'':20}", *(f"{key:>15}" for key in columns))
    for name, row in rows.items():
        cells = ("" if row.get(key) is None else f"{row[key]:.{digits}f}" for key, digits in columns.items())
        print(f"{name:20}", *(f"{cell:>15}" for cell in cells))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
