"""Word error rate for a CTC speech model with wav2vec2's letters. It needs `jiwer`."""

from itertools import groupby

import jiwer
import numpy as np
from scipy.io import wavfile

RATE = 16_000
LETTERS = ["", "", "", "", *" ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
"""By class, as in facebook/wav2vec2-base-960h. The first is CTC's blank."""


class WordErrors:
    metric = "wer"
    lower_is_better = True

    def preprocess(self, path):
        rate, sound = wavfile.read(path)
        if rate != RATE or sound.ndim != 1:
            raise ValueError(f"it must have one channel at {RATE} Hz")
        sound = sound.astype(np.float32)
        return (sound - sound.mean()) / (sound.std() + 1e-7)

    def decode(self, outputs, context):
        classes = outputs["logits"].argmax(axis=-1)
        return " ".join("".join(LETTERS[index] for index, _ in groupby(classes)).split())

    def score(self, answer, label):
        edits = jiwer.process_words(str(label).upper(), answer)
        wrong, right = edits.substitutions + edits.deletions, edits.hits
        return wrong + edits.insertions, wrong + right

    def total(self, counts):
        errors, words = counts
        return 100 * errors / words
