"""Turn SST-2's `sentence<TAB>label` rows into a folder of unpadded feeds. Needs transformers."""

import argparse
import csv
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def feeds(table, **tokeniser_options):
    tokeniser = AutoTokenizer.from_pretrained(MODEL)
    with table.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            tokens = tokeniser([row["sentence"]], truncation=True, return_tensors="np", **tokeniser_options)
            yield {
                "input_ids": tokens["input_ids"],
                "attention_mask": tokens["attention_mask"],
                "labels": np.array([int(row["label"])]),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for number, feed in enumerate(feeds(options.table)):
        np.savez(options.folder / f"{number:05}.npz", **feed)


if __name__ == "__main__":
    main()
