"""F1 over the tokens of a tagger, such as one for named entities."""

import numpy as np

OUTSIDE = 0
"""The tag of a token that belongs to no entity."""


class TokenF1:
    metric = "f1"

    def decode(self, outputs, inputs):
        return np.where(inputs["attention_mask"] == 1, outputs["logits"].argmax(axis=-1), -1)

    def score(self, tags, label):
        """A label below 0, such as the usual -100, marks a token that does not count."""
        counts = (tags >= 0) & (label >= 0)
        found, true = tags[counts], label[counts]
        return np.sum((found == true) & (true != OUTSIDE)), np.sum(found != OUTSIDE), np.sum(true != OUTSIDE)

    def total(self, counts):
        right, found, true = counts
        return 200 * right / (found + true)
