"""Decode with SmolLM2 and Whisper-tiny: FP32 against transformers, and narrow engines against their peers."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import decode_side, llama_cpp, models
from benchmarks.cases import add_case_options
from benchmarks.decode_side import decoder_request
from benchmarks.processes import Side
from benchmarks.race import OURS
from benchmarks.workloads import wikitext_prompt
from halfstep.measure.speed.latency import compare_speed
from halfstep.measure.statistics import MIN_ROUNDS
from halfstep.timer import Timing, turns

PROMPT_TOKENS, NEW_TOKENS = 128, 300
LENGTHS, TOKENS_AT_A_LENGTH = (32, 128, 512, 1024, 2048, 4096), 10
FLASH_ATTENTION = {"llama.cpp": False, "llama.cpp, flash attention": True}


def race(loads, rounds):
    """Each side's turns. `loads` has the function that loads each in its own process, and its arguments."""
    names, taken = list(loads), {name: [] for name in loads}
    with closing(Side(decode_side)) as first:  # It fills the code cache, so that the compiler's memory is not counted.
        first.ask(*loads[OURS])
    with ExitStack() as stack:
        sides = [Side(decode_side) for _ in names]
        for side, load in zip(sides, loads.values(), strict=True):
            stack.callback(side.close)
            side.ask(*load)
        for index in turns(rounds, len(names)):
            taken[names[index]].append(sides[index].ask(decode_side.turn))
    return taken


def figures(taken, seconds_of):
    """For each side, the median seconds, and how many times as fast we are, with its interval."""
    timings = {name: Timing([], [[seconds_of(turn)] for turn in each]) for name, each in taken.items()}
    comparisons = {name: compare_speed((name, OURS), timing, timings[OURS]) for name, timing in timings.items()}
    return {
        name: {"seconds": timings[name].median, "speedup": each.speedup, "interval": each.interval}
        for name, each in comparisons.items()
    }


def _ratio(figure):
    return "{:5.2f}x ({:.2f} to {:.2f})".format(figure["speedup"], *figure["interval"])


def _phases(taken):
    return figures(taken, lambda turn: turn.first_s), figures(taken, lambda turn: turn.decoding_s)


def _made(target, make):
    """`make` writes a file or a folder, unless it is there from an earlier run."""
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            make(Path(scratch, target.name))
            Path(scratch, target.name).rename(target)
    return target


def text_engine(options):
    """It is calibrated on every position's logits, and those weights are then built into the export that is timed."""

    def calibrate(path):
        tokenizer, calib = f"hf://{models.SMOLLM2_SOURCE}", options.data / "wikitext/calib.txt"
        halfstep.build(whole, path, precision="int4", calib=calib, tokenizer=tokenizer, task="language")

    if options.engine:
        return options.engine
    whole, last = (models.model_path(name, options.folder) for name in (models.SMOLLM2, models.SMOLLM2_LAST))
    calibrated = _made(whole.with_suffix(".int4.onnx"), calibrate)
    return _made(last.with_suffix(".int4.onnx"), partial(halfstep.build, last, plan=calibrated))


def _build_with_genai(folder):
    settings = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false", "prune_lm_head=true"]
    places = ["-m", models.SMOLLM2_SOURCE, "-o", folder, "-c", folder.parent / "cache"]
    subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *places, *settings], check=True)


def text_speed(options):
    prompt = wikitext_prompt(options.data, PROMPT_TOKENS)
    files = {
        OURS: (decode_side.Halfstep, text_engine(options)),
        "ort": (decode_side.OnnxRuntime, models.model_path(models.SMOLLM2_LAST_4BIT, options.folder)),
    }
    if find_spec("onnxruntime_genai"):
        folder = _made(options.folder / "smollm2.genai", _build_with_genai)
        files["ort, genai's export"] = decode_side.OnnxRuntimeInPlace, folder / "model.onnx"
    for threads in options.threads:
        loads = {name: (decode_side.load_decoder, *each, threads, prompt, NEW_TOKENS) for name, each in files.items()}
        if programs := options.llama_cpp:
            write = partial(llama_cpp.write_q4, models.SMOLLM2_SOURCE, "smollm", programs)
            path = _made(options.folder / "smollm2.q4_0.gguf", write)
            for name, is_on in FLASH_ATTENTION.items():
                loads[name] = decode_side.load_llama_cpp, path, programs, threads, prompt, NEW_TOKENS, is_on
        taken = race({name: load for name, load in loads.items() if name not in options.without}, options.rounds)
        prompts, decodings = _phases(taken)
        for name, first, later in zip(taken, prompts.values(), decodings.values(), strict=True):
            peak = max(turn.peak_mb for turn in taken[name])
            line = (
                f"{threads} threads {name:26} prompt {PROMPT_TOKENS / first['seconds']:6.0f}/s {_ratio(first)}, "
                f"decoding {NEW_TOKENS / later['seconds']:6.1f}/s {_ratio(later)}, peak {peak:.0f} MB"
            )
            yield line, {"side": name, "threads": threads, "prompt": first, "decoding": later, "peak_mb": peak}


def text_agreement(options):
    import torch

    prompt, model = wikitext_prompt(options.data, PROMPT_TOKENS), models.smollm2(True)
    model.generation_config.eos_token_id = None
    generated = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS + 1)
    expected = generated[0, PROMPT_TOKENS:].tolist()
    for threads in options.threads:
        decoder = decode_side.Halfstep(models.model_path(models.SMOLLM2_LAST, options.folder), threads, None)
        pairs = zip(decode_side.generate(decoder, prompt, NEW_TOKENS).tokens, expected, strict=True)
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        line = f"{threads} threads: the first {same} of {len(expected)} greedy tokens in FP32 are transformers'"
        yield line, {"threads": threads, "same": same, "wrong": same < len(expected)}


def growth(options):
    """A context for each length. They take turns, and each is cut back after its own."""
    tokens = np.resize(wikitext_prompt(options.data, PROMPT_TOKENS), max(LENGTHS)).tolist()
    for threads in options.threads:
        engine = halfstep.load(text_engine(options), threads=threads)
        contexts, seconds = [engine.context() for _ in LENGTHS], [[] for _ in LENGTHS]
        for context, length in zip(contexts, LENGTHS, strict=True):
            context.run(decoder_request(tokens[:length], 0))
        for index in turns(options.rounds, len(LENGTHS)):
            for past in range(LENGTHS[index], LENGTHS[index] + TOKENS_AT_A_LENGTH):
                feed, started = decoder_request(tokens[:1], past), time.perf_counter()
                contexts[index].run(feed)
                seconds[index].append(time.perf_counter() - started)
            contexts[index].truncate(LENGTHS[index])
        for length, times in zip(LENGTHS, seconds, strict=True):
            row = {"threads": threads, "length": length, "ms": 1000 * statistics.median(times)}
            yield "{threads} threads, after {length:4} tokens: {ms:.2f} ms".format(**row), row


def _clips(options, split):
    from examples.decoding.transcribe import Whisper

    whisper, paths = Whisper(), sorted((options.data / "speech" / split).glob("*.wav"))
    return whisper, paths, [whisper.features(path) for path in paths]


def _float_transcripts(options, whisper, clips, threads=None):
    """Each clip's keys and values, and its tokens."""
    encoder, decoder = (halfstep.load(models.model_path(at, options.folder), threads=threads) for at in models.WHISPERS)
    for clip in clips:
        encoded = encoder.run({"input_features": clip})
        yield encoded, whisper.tokens(decoder, encoded)


def speech_engines(options):
    whisper, _, clips = _clips(options, "calib")

    def decoder_feeds():
        for encoded, tokens in _float_transcripts(options, whisper, clips):
            empty = {name.replace("encoder", "decoder"): value[:, :, :0] for name, value in encoded.items()}
            yield {"input_ids": np.array([whisper.prompt + tokens]), **empty, **encoded}

    def built(name, feeds):
        model = models.model_path(name, options.folder)
        return _made(
            model.with_suffix(".int8.onnx"), lambda at: halfstep.build(model, at, precision="int8", calib=feeds)
        )

    encoder = built(models.WHISPER_ENCODER, ({"input_features": clip} for clip in clips))
    return encoder, built(models.WHISPER_DECODER, decoder_feeds())


def speech_speed(options):
    import jiwer
    from ctranslate2.converters import TransformersConverter

    def convert(folder):
        TransformersConverter(models.WHISPER_SOURCE).convert(str(folder), quantization="int8")

    whisper, _, clips = _clips(options, "test")
    engines, folder = speech_engines(options), _made(options.folder / "whisper_tiny.ct2", convert)
    expected = whisper.tokenizer.decode_batch([tokens for _, tokens in _float_transcripts(options, whisper, clips)])
    for threads in options.threads:
        loads = {
            OURS: (decode_side.load_whisper, *engines, threads, clips),
            "ctranslate2": (decode_side.load_ctranslate2, folder, threads, clips, whisper.prompt),
        }
        taken = race(loads, options.rounds)
        phases = *_phases(taken), figures(taken, lambda turn: turn.first_s + turn.decoding_s)
        for name, (*_, last) in taken.items():
            row = dict(zip(("encoding", "decoding", "total"), (phase[name] for phase in phases), strict=True))
            times = ", ".join(f"{key} {each['seconds']:.3f} s {_ratio(each)}" for key, each in row.items())
            errors = 100 * jiwer.wer(expected, whisper.tokenizer.decode_batch(last.tokens))
            count = sum(map(len, last.tokens))
            line = f"{threads} threads {name:11} {times}, {count} tokens, {errors:.1f}% of words differ from FP32's"
            yield line, row | {"side": name, "threads": threads, "tokens": count, "word_errors": errors}


def speech_agreement(options):
    """transformers makes its own features, too."""
    from scipy.io import wavfile
    from transformers import WhisperProcessor

    whisper, paths, clips = _clips(options, "test")
    model, processor = models.whisper_tiny(True), WhisperProcessor.from_pretrained(models.WHISPER_SOURCE)
    expected = []
    for rate, sound in map(wavfile.read, paths):
        features = processor(sound / 32768, sampling_rate=rate, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe", do_sample=False)
        expected += processor.batch_decode(tokens, skip_special_tokens=True)
    for threads in options.threads:
        found = [whisper.tokenizer.decode(each) for _, each in _float_transcripts(options, whisper, clips, threads)]
        same = sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
        line = f"{threads} threads: {same} of {len(paths)} transcripts in FP32 are transformers'"
        yield line, {"threads": threads, "same": same, "wrong": same < len(paths)}


PARTS = {
    "text": text_speed,
    "text-fp32": text_agreement,
    "growth": growth,
    "speech": speech_speed,
    "speech-fp32": speech_agreement,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, list(PARTS), f"parts: {', '.join(PARTS)}")
    on_path = (bench := shutil.which("llama-bench")) and Path(bench).parent
    parser.add_argument("--llama-cpp", type=Path, default=on_path, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("--engine", type=Path, help="of smollm2.last (default: INT4, calibrated on wikitext/calib.txt)")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="peers to leave out of `text`")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()
    if unknown := set(options.models) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    if options.rounds < MIN_ROUNDS:
        parser.error(f"an interval needs at least {MIN_ROUNDS} rounds")
    if options.random_weights:
        parser.error("decoding follows the published weights, so --random-weights does not apply")

    rows = []
    for part in options.models:
        for line, row in PARTS[part](options):
            print(f"{part}: {line}", flush=True)
            rows.append({"part": part} | row)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(any(row.get("wrong") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
