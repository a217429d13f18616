"""A causal language model, scored by the perplexity of the text that it reads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Recipe
from halfstep.errors import DataError
from halfstep.ir.graph import Feed
from halfstep.tasks.task import Record, SameValues, Scored, Share, Task, unfit_outputs
from halfstep.tasks.tokens import real_positions, token_ids

_GUESSING = 0.9
"""A perplexity of this share of the vocabulary's size is what an even guess gives, or nearly."""


@dataclass(frozen=True, eq=False)
class NextTokens:
    losses: np.ndarray
    """For each token that follows a real one, minus the log of the probability that the model gave it."""
    likeliest: np.ndarray
    """The token that the model expects after each real one."""
    vocabulary: int


class LanguageModel(Task, Scored):
    decoder = "language"
    metric = "perplexity"
    lower_is_better = True
    reads_running_text = True
    is_own_label = True

    def needed_outputs(self, outputs: Feed, sample: Sample) -> tuple[str, ...]:
        if (tokens := token_ids(sample.values)) is None:
            raise DataError("--task language needs a model that takes a sequence of token ids. Choose another --task.")
        names = [
            name
            for name, value in outputs.items()
            if is_float(value.dtype) and value.ndim >= 2 and value.size == len(tokens) * value.shape[-1]
        ]
        if not names:
            raise unfit_outputs(outputs, f"logits for each of its {len(tokens)} tokens")
        return (max(names, key=lambda name: ("logit" in name.lower(), outputs[name].shape[-1])),)

    def decode_sample(self, outputs: Feed, sample: Sample) -> NextTokens:
        from scipy.special import logsumexp

        (name,), tokens = self.needed_outputs(outputs, sample), token_ids(sample.values)
        assert tokens is not None
        logits, real = outputs[name].reshape(len(tokens), -1), np.flatnonzero(real_positions(sample, len(tokens)))
        following, vocabulary = tokens[real[1:]], logits.shape[1]
        if following.size and not 0 <= following.min() <= following.max() < vocabulary:
            raise DataError(
                f"{sample.name} has token ids from {following.min()} to {following.max()}, but '{name}' scores only "
                f"{vocabulary} tokens. Check the tokenizer, and that this is a language model with its head."
            )
        with np.errstate(all="ignore"):
            losses = [
                logsumexp(logits[place].astype(np.float64)) - float(logits[place, token])
                for place, token in zip(real, following, strict=False)
            ]
        return NextTokens(np.array(losses, np.float64), logits.argmax(axis=1)[real], vocabulary)

    def takes(self, label: object, answer: NextTokens) -> bool:
        return False

    def score(self, answer: NextTokens, label: object) -> tuple[float, int, float]:
        """The loss, the tokens, and the loss of an even guess."""
        if not np.isfinite(answer.losses).all():
            raise DataError("The logits hold NaN or infinity, so there is no perplexity. Check the data and the model.")
        return float(answer.losses.sum()), len(answer.losses), len(answer.losses) * math.log(answer.vocabulary)

    def total(self, counts: np.ndarray, samples: int) -> float:
        loss, tokens, _ = counts
        if not tokens:
            raise DataError("No sample has two tokens, so there is none to predict. Give longer texts.")
        return float(np.exp(loss / tokens))

    def guessing(self, counts: np.ndarray) -> str:
        loss, tokens, even = counts
        words = (
            f"has a perplexity of {np.exp(loss / tokens):,.0f}, where an even guess has {np.exp(even / tokens):,.0f}"
        )
        return words if loss >= even + tokens * math.log(_GUESSING) else ""

    def new_agreement(self) -> SameValues:
        return SameValues(lambda answer: answer.likeliest)

    def distance(self, expected: NextTokens, answer: NextTokens) -> Share:
        return float(np.abs(answer.losses - expected.losses).sum()), float(expected.losses.sum())

    def records(self, outputs: Feed, sample: Sample) -> Iterator[Record]:
        answer = self.decode_sample(outputs, sample)
        with np.errstate(all="ignore"):
            perplexity = float(np.exp(answer.losses.mean())) if answer.losses.size else None
        yield {"sample": sample.name, "perplexity": perplexity, "next_tokens": answer.likeliest.tolist()}


LANGUAGE = LanguageModel("language", Recipe())
