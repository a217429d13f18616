"""A small tokenizer, and models that take its tokens."""

import numpy as np
import pytest

from tests.models import Net

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "good", "bad", "film", ",", '"', "café"]
PAD, CLS, SEP, A, GOOD, BAD, FILM, COMMA, QUOTE, CAFE = range(1, 11)


def word_tokenizer(words=WORDS, special=True):
    """The content of its tokenizer.json."""
    pytest.importorskip("tokenizers")
    return {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "[UNK]"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", SEP], "cls": ["[CLS]", CLS]} if special else None,
    }


def sentiment_model():
    """Counts `good` against `bad`."""
    net = Net()
    ids, mask = (net.input(name, ["batch", "tokens"], np.int64) for name in ("input_ids", "attention_mask"))
    table = np.zeros((len(WORDS), 2), np.float32)
    table[BAD, 0] = table[GOOD, 1] = 1
    counted = net.Mul(net.Gather(table, ids), net.Unsqueeze(net.Cast(mask, to=1), [2]))
    return net.model(net.ReduceSum(counted, [1], keepdims=0, outputs=["scores"]))
