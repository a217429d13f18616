"""Run one engine with a dynamic length on a folder of unpadded feeds."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import halfstep


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    engine = halfstep.load(options.engine)
    hits, seconds, lengths = [], [], set()
    for path in sorted(options.folder.glob("*.npz")):
        feed = dict(np.load(path))
        label = feed.pop("labels")[0]
        start = time.perf_counter()
        logits = engine.run(feed)["logits"]
        seconds.append(time.perf_counter() - start)
        hits.append(logits.argmax() == label)
        lengths.add(feed["input_ids"].shape[1])
    if not hits:
        parser.error(f"{options.folder} holds no feeds. Make them with tokenise.py.")
    print(f"{len(hits)} sentences of {len(lengths)} lengths: {np.mean(hits):.2%} right")
    print(f"median {1000 * statistics.median(seconds):.1f} ms, slowest {1000 * max(seconds):.1f} ms")


if __name__ == "__main__":
    main()
