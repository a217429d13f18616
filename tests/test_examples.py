import json
import runpy

import numpy as np
import onnx
import pytest
from scipy.io import wavfile

from benchmarks.decode_side import decoder_request
from tests.devices import EXAMPLES
from tests.models import Net
from tests.runtime.state.decoders import DEPTH, KEY_HEADS, PARTS, ByHand, cross_attention, spelled_out, untuned
from tests.texts import WORDS, word_tokenizer

ANSWERS = {
    "1": ["unrelated-outputs", "positions 30, 31 in batches of 32"],
    "2": ["Time by precision", "float-fallback", "mlp_"],
    "3": ["95% interval", "First call"],
    "4": ["under each arithmetic", "INT8 steps", "neither is the worse"],
    "5": ["passes on cpu", "Shrunk from 11 nodes to 1", "are random"],
}


@pytest.mark.parametrize("script", sorted((EXAMPLES / "questions").glob("[0-9]*.py")), ids=lambda path: path.stem)
def test_an_example_answers_its_question(script, capsys, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr("sys.argv", [script.name, "--small"])
    monkeypatch.setattr("halfstep.runtime.target.allowed_cores", lambda: 1)
    monkeypatch.setenv("HALFSTEP_ISA", "")
    runpy.run_path(str(script))
    printed = " ".join(capsys.readouterr().out.split())
    assert [answer for answer in ANSWERS[script.name[0]] if answer not in printed] == []


def test_the_plugin_example_rolls_its_input(capsys):
    runpy.run_path(str(EXAMPLES / "plugins" / "roll.py"), run_name="__main__")
    assert capsys.readouterr().out == "[[ 5. -1.  3.  7.]]\n"


def decoding_example(name, arguments, monkeypatch):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    monkeypatch.setattr("halfstep.runtime.target.allowed_cores", lambda: 1)
    runpy.run_path(str(EXAMPLES / "decoding" / f"{name}.py"), run_name="__main__")


def greedy_by_hand(model, prompt, start, count, never=()):
    by_hand, new, tokens = ByHand(untuned(model), 1, start), prompt, []
    while len(tokens) < count:
        feed = decoder_request(new, len(prompt) + len(tokens) - len(new))
        logits = by_hand.run({name: feed[name] for name in feed if name in by_hand.shapes})[0, -1]
        logits[list(never)] = -np.inf
        tokens += (new := [int(logits.argmax())])
    return tokens


def test_the_text_example_continues_its_prompt_greedily(tmp_path, capsys, monkeypatch):
    vocabulary, model = tmp_path / "tokenizer.json", spelled_out(1)
    vocabulary.write_text(json.dumps(word_tokenizer(special=False)))
    onnx.save(model, tmp_path / "model.onnx")
    arguments = tmp_path / "model.onnx", "a good film", "--tokenizer", vocabulary, "--max-tokens", 6
    decoding_example("generate", arguments, monkeypatch)
    from examples.decoding.generate import CHAT, read_tokenizer

    prompt = read_tokenizer(vocabulary).encode(CHAT.format("a good film")).ids
    assert capsys.readouterr().out.split() == [WORDS[token] for token in greedy_by_hand(model, prompt, {}, 6)]


def test_the_text_example_draws_tokens_as_their_softmax_says():
    pytest.importorskip("tokenizers")
    from examples.decoding.generate import sample

    random = np.random.default_rng(0)
    assert np.mean([sample(np.log([1, 9]), 2, random) for _ in range(2000)]) == pytest.approx(0.75, abs=0.03)


def test_the_speech_example_decodes_from_what_the_encoder_gives(tmp_path, capsys, monkeypatch):
    words = [*WORDS[:7], "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    audio = {"sampling_rate": 8000, "n_samples": 64, "n_fft": 16, "hop_length": 8, "mel_filters": np.eye(4, 9).tolist()}
    generation = {"suppress_tokens": [0, 7], "begin_suppress_tokens": [], "max_length": 9, "eos_token_id": 0}
    files = {"tokenizer": word_tokenizer(words, False), "preprocessor_config": audio, "generation_config": generation}
    pytest.importorskip("huggingface_hub")
    from examples.decoding.transcribe import Whisper

    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    wavfile.write(clip := tmp_path / "clip.wav", 8000, np.int16(9000 * np.sin(np.arange(50))))
    net, decoder = Net(), cross_attention(False)
    heads = net.Reshape(net.input("input_features", [1, 4, 8]), [1, KEY_HEADS, 2, DEPTH])
    encoder = net.model(*(net.Identity(heads, outputs=[f"past_key_values.0.encoder.{part}"]) for part in PARTS))
    for model, path in zip((encoder, decoder), paths := [tmp_path / "e.onnx", tmp_path / "d.onnx"], strict=True):
        onnx.save(model, path)

    decoding_example("transcribe", [*paths, clip, "--configs", tmp_path], monkeypatch)
    encoded = untuned(encoder).run({"input_features": Whisper(tmp_path).features(clip)})
    expected = greedy_by_hand(decoder, [7, 8, 9, 10], encoded, 5, never=[0, 7])
    assert capsys.readouterr().out.split() == [words[token] for token in expected]
    wavfile.write(clip, 44100, np.zeros(50, np.int16))
    with pytest.raises(SystemExit, match="at 8000 Hz"):
        decoding_example("transcribe", [*paths, clip, "--configs", tmp_path], monkeypatch)
