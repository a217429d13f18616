"""A small tokenizer, and models that take its tokens."""

import numpy as np
import pytest

from tests.models import Net

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "good", "bad", "film", ",", '"', "café"]
PAD, CLS, SEP, A, GOOD, BAD, FILM, COMMA, QUOTE, CAFE = range(1, 11)


def word_tokenizer(words=WORDS, special=True):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if special:
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    return tokenizer


def sentiment_model():
    """Counts `good` against `bad`."""
    net = Net()
    ids, mask = (net.input(name, ["batch", "tokens"], np.int64) for name in ("input_ids", "attention_mask"))
    table = np.zeros((len(WORDS), 2), np.float32)
    table[BAD, 0] = table[GOOD, 1] = 1
    counted = net.Mul(net.Gather(table, ids), net.Unsqueeze(net.Cast(mask, to=1), [2]))
    return net.model(net.ReduceSum(counted, [1], keepdims=0, outputs=["scores"]))
