"""What each side of `benchmarks.decode` does in its own process. Each imports its own library, and no other."""

import json
import time
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import llama_cpp
from benchmarks.loaders import onnxruntime_session
from benchmarks.resident import memory_mb

_SETTLE_SECONDS = 0.1
_PROMPT_REPEATS = 3
_loaded = {}


class Turn(NamedTuple):
    first_s: float
    """For the prompt, or for the encoder."""
    decoding_s: float
    peak_mb: float
    tokens: list | None = None


def decoder_request(tokens, past):
    total = past + len(tokens)
    return {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
    }


class Halfstep:
    def __init__(self, path, threads, capacity):
        import halfstep

        self._context = halfstep.load(path, threads=threads).context()
        self.reset = self._context.reset

    def logits(self, feed):
        return self._context.run(feed)["logits"]


class OnnxRuntime:
    """With I/O binding, so that the cache stays in ONNX Runtime's memory from call to call."""

    def __init__(self, path, threads, capacity):
        self._session = onnxruntime_session(path, threads)
        inputs = {each.name: each.shape for each in self._session.get_inputs()}
        self._shapes = {name: shape for name, shape in inputs.items() if name.startswith("past_key_values")}
        self._given = inputs.keys() - self._shapes.keys()
        self._presents = [name.replace("past_key_values", "present") for name in self._shapes]

    def _blank_cache(self, length):
        from onnxruntime import OrtValue

        blanks = (np.zeros((1, shape[1], length, shape[3]), np.float32) for shape in self._shapes.values())
        return [OrtValue.ortvalue_from_numpy(each) for each in blanks]

    def reset(self):
        self._binding, self._cache = self._session.io_binding(), self._blank_cache(0)

    def logits(self, feed):
        for name, present, value in zip(self._shapes, self._presents, self._cache, strict=True):
            self._binding.bind_ortvalue_input(name, value)
            self._binding.bind_output(present)
        self._run(feed)
        *self._cache, logits = self._binding.get_outputs()
        return logits.numpy()

    def _run(self, feed):
        for name in self._given:
            self._binding.bind_cpu_input(name, feed[name])
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)


class OnnxRuntimeInPlace(OnnxRuntime):
    """For GroupQueryAttention nodes, which append to one buffer that is both their input and their output."""

    def __init__(self, path, threads, capacity):
        super().__init__(path, threads, capacity)
        config = json.loads(path.with_name("genai_config.json").read_bytes())["model"]["decoder"]
        self._shapes = dict.fromkeys(self._shapes, (1, config["num_key_value_heads"], 0, config["head_size"]))
        self._binding, self._cache = self._session.io_binding(), self._blank_cache(capacity)
        self._binding.bind_output("logits")
        for name, present, value in zip(self._shapes, self._presents, self._cache, strict=True):
            self._binding.bind_ortvalue_input(name, value)
            self._binding.bind_ortvalue_output(present, value)

    def reset(self):
        """The mask alone says how much of the buffer is in use."""

    def logits(self, feed):
        self._run(feed)
        return self._binding.get_outputs_as_ortvaluevector()[0].numpy()


def generate(decoder, prompt, count):
    """Greedily. The prompt's time is the least of a few, and choosing each token counts."""
    prompt_times = []
    for _ in range(_PROMPT_REPEATS):
        decoder.reset()
        started = time.perf_counter()
        tokens = [int(decoder.logits(decoder_request(prompt, 0))[0, -1].argmax())]
        prompt_times.append(time.perf_counter() - started)
    started = time.perf_counter()
    for past in range(len(prompt), len(prompt) + count):
        tokens.append(int(decoder.logits(decoder_request(tokens[-1:], past))[0, -1].argmax()))
    return Turn(min(prompt_times), time.perf_counter() - started, memory_mb("VmHWM"), tokens)


def load_decoder(kind, path, threads, prompt, count):
    decoder = kind(path, threads, len(prompt) + count)
    generate(decoder, prompt, 2)
    _loaded["turn"] = partial(generate, decoder, prompt, count)


def load_llama_cpp(path, programs, threads, prompt, count, flash_attention):
    timed = partial(llama_cpp.timed, path, programs, threads, len(prompt), _PROMPT_REPEATS, count, flash_attention)
    _loaded["turn"] = lambda: Turn(*timed())


def load_whisper(encoder_path, decoder_path, threads, clips):
    import halfstep
    from examples.decoding.transcribe import Whisper

    whisper = Whisper()
    encoder, decoder = (halfstep.load(path, threads=threads) for path in (encoder_path, decoder_path))
    _load_transcriber(lambda clip: encoder.run({"input_features": clip}), partial(whisper.tokens, decoder), clips)


def load_ctranslate2(folder, threads, clips, prompt):
    import ctranslate2

    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=threads)
    _load_transcriber(
        lambda clip: model.encode(ctranslate2.StorageView.from_array(clip)),
        lambda encoded: model.generate(encoded, [prompt], beam_size=1)[0].sequences_ids[0],
        clips,
    )


def _load_transcriber(encode, decode, clips):
    def transcribe_all():
        encoding_s, decoding_s, transcripts = 0.0, 0.0, []
        for clip in clips:
            started = time.perf_counter()
            encoded = encode(clip)
            between = time.perf_counter()
            transcripts.append(decode(encoded))
            encoding_s, decoding_s = encoding_s + between - started, decoding_s + time.perf_counter() - between
        return Turn(encoding_s, decoding_s, memory_mb("VmHWM"), transcripts)

    decode(encode(clips[0]))
    _loaded["turn"] = transcribe_all


def turn():
    """The other sides' threads first go to sleep."""
    time.sleep(_SETTLE_SECONDS)
    return _loaded["turn"]()
