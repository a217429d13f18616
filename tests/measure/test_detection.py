import numpy as np
import pytest

from halfstep.data.coco import Annotations
from halfstep.measure.accuracy.detection import Detection
from halfstep.measure.statistics import judge
from halfstep.tasks.detection import Detections

pytest.importorskip("pycocotools")


def scenes(count, jitter, seed=0):
    """Pairs of detections and truth. Every `seed` and `jitter` sees the same objects."""
    world, detector = np.random.default_rng(0), np.random.default_rng(seed + 1)
    for image in range(count):
        objects = world.integers(0, 6)
        boxes = np.hstack([world.uniform(0, 200, (objects, 2)), world.uniform(20, 80, (objects, 2))])
        kinds = world.choice([1, 2, 7], objects, p=[0.6, 0.37, 0.03])
        truth = Annotations(image, boxes, kinds, boxes[:, 2:].prod(1), world.random(objects) < 0.1, (1, 2, 7, 9))
        corners = np.tile(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), (2, 1))
        found = corners + detector.normal(0, jitter, corners.shape)
        yield Detections(found, detector.random(2 * objects), np.tile(kinds, 2)), truth


def score(pairs):
    metric = Detection()
    for found, truth in pairs:
        metric.add(found, truth)
    return metric


def test_weights_give_what_pycocotools_gives_for_repeated_images():
    pairs = list(scenes(20, jitter=3))
    weights = np.vstack([np.ones(20, int), np.random.default_rng(0).multinomial(20, [0.05] * 20, 4)])
    repeated = [score(pairs[image] for image in np.repeat(range(20), row)).values()["map"] for row in weights]
    assert score(pairs).weighted_map(weights) == pytest.approx(repeated)


def test_verdicts():
    baseline = score(scenes(40, jitter=2))
    verdicts = [judge(score(scenes(40, jitter)).change_from(baseline, 0).interval, 0.5) for jitter in (0.5, 2, 5)]
    assert verdicts == ["better", "same", "worse"]


def test_equally_good_detectors_are_seldom_told_apart():
    metrics = [score(scenes(40, jitter=3, seed=seed)) for seed in range(40)]
    changes = [rival.change_from(baseline, 0) for baseline, rival in zip(metrics[::2], metrics[1::2], strict=True)]
    assert sum(change.p_value < 0.05 for change in changes) <= 3


def test_finding_nothing_scores_zero():
    nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    blind = score((nothing, truth) for _, truth in scenes(12, jitter=1))
    assert blind.values() == {"map": 0}
    assert blind.change_from(score(scenes(12, jitter=1)), 0).interval[1] < 0


def test_a_few_images_prove_nothing():
    assert judge(score(scenes(4, 2)).change_from(score(scenes(4, 2)), 0).interval, 0.5) == "undecided"
