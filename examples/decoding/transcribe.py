"""Transcribe English clips with Whisper. The encoder runs once for a clip, and the decoder once for each token."""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import halfstep

SOURCE = "openai/whisper-tiny"
FILES = ["tokenizer.json", "preprocessor_config.json", "generation_config.json"]
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Whisper:
    """All of the model but its two networks."""

    def __init__(self, folder=None):
        folder = Path(folder or snapshot_download(SOURCE, allow_patterns=FILES))
        tokenizer = Tokenizer.from_file(str(folder / FILES[0]))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1 on.
        self.audio, self.generation = (json.loads((folder / name).read_bytes()) for name in FILES[1:])
        self.prompt = [self.tokenizer.token_to_id(token) for token in PROMPT]

    def features(self, path):
        """The log-mel spectrogram of a clip, padded with silence."""
        rate, samples, size, hop = (self.audio[key] for key in ("sampling_rate", "n_samples", "n_fft", "hop_length"))
        with wave.open(str(path)) as clip:
            if clip.getparams()[:3] != (1, 2, rate) or clip.getnframes() > samples:
                raise SystemExit(f"{path} must be mono, 16-bit, at {rate} Hz, and at most {samples // rate} s long.")
            sound = np.frombuffer(clip.readframes(samples), "<i2") / 32768
        padded = np.pad(np.pad(sound, (0, samples - len(sound))), size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, size)[:-1:hop] * np.hanning(size + 1)[:-1]
        mel = np.log10(np.maximum(self.audio["mel_filters"] @ np.abs(np.fft.rfft(frames)).T ** 2, 1e-10))
        return np.float32((np.maximum(mel, mel.max() - 8) + 4) / 4)[None]

    def tokens(self, decoder, encoded):
        """Greedy decoding. The context starts with the keys and values of the clip, and adds those of the text."""
        context, new, tokens = decoder.context(encoded), self.prompt, []
        never = np.array(self.generation["suppress_tokens"], np.intp)
        while len(self.prompt) + len(tokens) < self.generation["max_length"]:
            logits = context.run({"input_ids": [new]})["logits"][0, -1]
            logits[never] = -np.inf
            if not tokens:
                logits[self.generation["begin_suppress_tokens"]] = -np.inf
            new = [int(logits.argmax())]
            if new[0] == self.generation["eos_token_id"]:
                break
            tokens += new
        return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", help="an engine, or the ONNX model itself")
    parser.add_argument("decoder")
    parser.add_argument("clips", nargs="+", help="WAV files")
    parser.add_argument("--configs", help=f"a folder with {', '.join(FILES)} (default: those of {SOURCE})")
    options = parser.parse_args()

    whisper, encoder, decoder = Whisper(options.configs), halfstep.load(options.encoder), halfstep.load(options.decoder)
    for path in options.clips:
        encoded = encoder.run({"input_features": whisper.features(path)})
        print(whisper.tokenizer.decode(whisper.tokens(decoder, encoded)).strip())


if __name__ == "__main__":
    main()
