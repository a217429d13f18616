import json

import numpy as np
import pytest

import halfstep
from halfstep.report.json import json_text
from halfstep.report.terminal import terminal_text
from tests.commands import classifier, samples
from tests.models import Net


def picker(operation):
    """A model whose scores are its input's, after `operation`."""
    net = Net()
    return net.model(operation(net, net.input("x", ["batch", 8])))


def evaluate(*models, **options):
    return halfstep.eval(*models, device="reference", **options)


def test_five_more_hits_are_not_better_however_often_they_are_repeated():
    x = np.random.default_rng(0).uniform(0.1, 1, (10_000, 8)).astype(np.float32)
    x[:, 0], labels = 2, np.zeros(10_000, int)
    x[:5, 0] = -2
    plain, absolute = picker(lambda net, x: net.Relu(x)), picker(lambda net, x: net.Abs(x))
    result = evaluate(
        plain, absolute, data={"x": np.tile(x, (4, 1)), "labels": np.tile(labels, 4)}, batch=500, margin=0
    )
    (comparison,) = result.comparisons
    assert (result.samples, result.duplicates) == (10_000, 30_000)
    assert (comparison.difference, comparison.p_value) == pytest.approx((0.05, 0.0625))
    assert comparison.verdict == "undecided"


def test_nan_is_never_a_hit():
    data = {"x": -np.random.default_rng(0).uniform(1, 2, (20, 8)).astype(np.float32), "labels": np.zeros(20, int)}
    result = evaluate(picker(lambda net, x: net.Relu(x)), picker(lambda net, x: net.Sqrt(x)), data=data)
    assert result.engines[1].metrics == {"top1": 0, "top5": 0}
    assert (result.findings[0].code, result.comparisons[0].non_finite) == ("non-finite", 20)
    assert json.loads(json_text(result))["comparisons"][0]["divergence"] is None
    assert "NaN" in terminal_text(result)


def test_equal_scores_are_not_five_hits():
    data = {"x": -np.arange(1, 65, dtype=np.float32).reshape(8, 8), "labels": np.arange(8)}
    assert evaluate(picker(lambda net, x: net.Relu(x)), data=data).engines[0].metrics == {"top1": 12.5, "top5": 62.5}


def test_without_labels_nothing_is_better():
    data = {"x": samples(30)["x"]}
    result = evaluate(classifier(), classifier(), classifier(seed=1), data=data, max_drop=1)
    same, other = result.comparisons
    assert (same.verdict, same.agreement, same.divergence, same.p_value, same.budget) == ("same", 100, 0, None, "met")
    assert (other.verdict, other.budget, other.difference) == ("worse", "missed", -other.divergence)
    assert (result.engines[0].metrics, result.passed) == ({}, False)
    assert "without labels" in " ".join(terminal_text(result).split())


def test_the_last_partial_batch_is_scored():
    result = evaluate(classifier(batch=8), classifier(), data=samples(21))
    assert (result.samples, result.engines[0].metrics["top1"], result.comparisons[0].agreement) == (21, 100, 100)


def test_other_names_are_matched_by_position():
    assert evaluate(classifier(), classifier(input_name="image"), data=samples(9)).comparisons[0].divergence == 0


def test_labels_that_cannot_be_scored_are_reported():
    data = samples(9) | {"labels": np.full((9, 4), 0.5)}
    assert [each.code for each in evaluate(classifier(), classifier(), data=data).findings] == ["labels-unused"]


def test_a_detector_is_scored_by_map(shared, tmp_path):
    pytest.importorskip("pycocotools")
    coco, model = shared / "data" / "coco", shared / "data" / "models" / "yolox_nano.onnx"
    for image in sorted((coco / "val").iterdir())[:12]:
        (tmp_path / image.name).symlink_to(image)
    engine = halfstep.load(model, threads=1)
    result = halfstep.eval(engine, engine, data=tmp_path, labels=coco / "instances_val.json", task="yolox")
    assert 15 < result.engines[0].metrics["map"] < 60
    assert (result.comparisons[0].metric, result.comparisons[0].verdict) == ("map", "same")
    labels = json.loads((coco / "instances_val.json").read_text())
    ids = [each["id"] for each in labels["categories"]]
    for box in labels["annotations"]:
        box["category_id"] = ids[ids.index(box["category_id"]) - 1]
    (wrong := tmp_path / "labels.json").write_text(json.dumps(labels))
    with pytest.raises(halfstep.DataError, match=r"mAP on 12 images.*the class map is wrong"):
        halfstep.eval(engine, engine, data=tmp_path, labels=wrong, task="yolox", max_drop=1)


def test_the_states_of_a_single_token_are_not_taken_for_class_scores():
    net = Net()
    x = net.input("x", ["batch", "sequence", 6])
    model = net.model(net.Neg(x), net.ReduceMean(x, [1], keepdims=0))
    sentences = [net.random.standard_normal((1, length, 6), np.float32) for length in (3, 1, 1, 2)]
    result = evaluate(model, data=[{"x": each, "labels": each.mean(1).argmax(1)} for each in sentences])

    assert result.engines[0].metrics["top1"] == 100


def test_a_first_sample_of_one_token_does_not_make_a_model_a_classifier():
    net = Net()
    model = net.model(net.Neg(net.input("x", ["batch", "sequence", 6])))
    feeds = [{"x": net.random.standard_normal((1, length, 6), np.float32)} for length in (1, 3, 2)]

    assert evaluate(model, model, data=feeds).comparisons[0].verdict == "same"


@pytest.mark.parametrize("shape", [(8, 1), (8,)])
@pytest.mark.parametrize("last", ["Sigmoid", "Identity"])
def test_one_score_for_each_sample_is_a_binary_classifier(last, shape):
    x = np.random.default_rng(0).standard_normal((50, 8), np.float32)
    labels = (x.sum(axis=1) > 0).astype(int)
    labels[:5] ^= 1
    model = picker(lambda net, x: net.node(last, net.MatMul(x, np.ones(shape, np.float32))))
    assert evaluate(model, data={"x": x, "labels": labels}, batch=7).engines[0].metrics == {"top1": 90}
    regression = evaluate(model, model, data={"x": x, "labels": np.arange(50)})
    assert (regression.engines[0].metrics, regression.findings[0].code) == ({}, "labels-unused")


def test_engines_with_inputs_in_different_layouts_are_named():
    net = Net()
    channels_last = net.model(net.Flatten(net.input("pixels", ["batch", 8, 8, 3])))
    with pytest.raises(halfstep.UsageError, match=r"model #2 takes 'pixels' as batchx8x8x3.*batchx3x8x8"):
        evaluate(classifier(), channels_last, data=samples(4))


def test_a_decoder_that_gives_one_row_for_each_token_is_no_classifier():
    net = Net()
    tokens, past = net.input("tokens", ["batch", "new", 6]), net.input("past", ["batch", "old", 6])
    model = net.model(net.Neg(tokens), net.Concat(past, tokens, axis=1))
    steps = [(3, 1), *((1, old) for old in range(4, 14))]
    feeds = [
        {name: net.random.random((1, size, 6), np.float32) for name, size in zip(("tokens", "past"), step, strict=True)}
        for step in steps
    ]
    (comparison,) = evaluate(model, model, data=feeds).comparisons
    assert (comparison.verdict, comparison.agreement) == ("same", None)


SCORES = np.random.default_rng(0).standard_normal((60, 8)).astype(np.float32)
WRONG_SIX = np.where(np.arange(60) < 6, SCORES.argmin(axis=1), SCORES.argmax(axis=1))
BIRDS = np.array(["wren", "owl", "Jay", "tit", "kite", "crow", "dove", "rook"], object)


def answering(ending):
    net = Net()
    x = net.input("x", ["batch", 8])
    return net.model(*ending(net, x, net.ArgMax(x, axis=1, keepdims=0)))


@pytest.mark.parametrize(
    ("ending", "labels"),
    [
        (lambda net, x, best: [best], WRONG_SIX),
        (lambda net, x, best: [net.ReduceMax(x, [1]), best], WRONG_SIX),
        (lambda net, x, best: [net.Softmax(x), best], WRONG_SIX),
        (lambda net, x, best: [net.Softmax(x), net.Mul(best, 10)], 10 * WRONG_SIX),
        (lambda net, x, best: [net.Gather(BIRDS, best)], [name.upper() for name in BIRDS[WRONG_SIX]]),
        (lambda net, x, best: [net.Softmax(x), net.Gather(BIRDS, best)], BIRDS[WRONG_SIX].tolist()),
        (lambda net, x, best: [net.Cast(best, to=8)], WRONG_SIX),
    ],
)
def test_a_class_index_or_a_string_is_an_answer(ending, labels, tmp_path):
    (tmp_path / "labels.json").write_text(json.dumps(np.array(labels).tolist()))
    model = answering(ending)
    result = evaluate(model, model, data={"x": SCORES}, labels=tmp_path / "labels.json", max_drop=10)
    assert (result.engines[1].metrics["top1"], result.comparisons[0].agreement, result.passed) == (90, 100, True)


def test_names_cannot_be_held_against_indices():
    with pytest.raises(halfstep.DataError, match="answers with names such as"):
        evaluate(answering(lambda net, x, best: [net.Gather(BIRDS, best)]), data={"x": SCORES}, labels=WRONG_SIX)
