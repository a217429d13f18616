"""Answer a question with SmolLM2-Instruct, a token at a time. The context keeps the keys and values."""

import argparse
from itertools import islice, takewhile

import numpy as np
from tokenizers import Tokenizer

import halfstep

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|im_end|>"
CHAT = f"<|im_start|>system\nYou are a helpful assistant.{END}\n<|im_start|>user\n{{}}{END}\n<|im_start|>assistant\n"


def read_tokenizer(path):
    """From version 1 on, `tokenizers` compiles one before use. transformers still installs an older version."""
    tokenizer = Tokenizer.from_file(str(path)) if path else Tokenizer.from_pretrained(SOURCE)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def sample(logits, temperature, random):
    """Adding Gumbel noise and taking the highest draws from the softmax. At a temperature of 0 it is greedy."""
    return int(np.argmax(logits + temperature * random.gumbel(size=len(logits)) if temperature else logits))


def continuation(engine, prompt, temperature=0.0, seed=0):
    """Tokens without end."""
    context, random = engine.context(), np.random.default_rng(seed)
    new, length = prompt, 0
    while True:
        positions = np.arange(length, length := length + len(new))
        feed = {"input_ids": [new], "attention_mask": np.ones((1, length), np.int64), "position_ids": [positions]}
        new = [sample(context.run(feed)["logits"][0, -1], temperature, random)]
        yield new[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="an engine, or the ONNX model itself")
    parser.add_argument("question")
    parser.add_argument("--tokenizer", help=f"a tokenizer.json (default: that of {SOURCE})")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--max-tokens", type=int, default=200)
    options = parser.parse_args()

    tokenizer = read_tokenizer(options.tokenizer)
    prompt, end = tokenizer.encode(CHAT.format(options.question)).ids, tokenizer.token_to_id(END)
    tokens = continuation(halfstep.load(options.engine), prompt, options.temperature)
    answer, shown = [], ""
    for token in takewhile(lambda token: token != end, islice(tokens, options.max_tokens)):
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may take several tokens.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()


if __name__ == "__main__":
    main()
