"""A gate passes only on evidence: a proven budget, every output, and a baseline that is right itself."""

import json

import numpy as np
import pytest
from onnx import numpy_helper, parser

import halfstep
from halfstep.report.json import plain
from halfstep.report.terminal import terminal_text
from tests.commands import classifier, pretend_speeds, samples
from tests.models import Net
from tests.search.test_search import pretend

RANDOM = np.random.default_rng(0)
X, HIDDEN, HEAD, SIDE = (RANDOM.standard_normal(size, np.float32) for size in [(200, 6), (6, 12), (12, 4), (12, 3)])
LOGITS = np.maximum(X @ HIDDEN, 0) @ HEAD
LABELLED = {"x": X, "labels": LOGITS.argmax(axis=1)}
SCORES = "float[N,4] scores"


def model(outputs, body="", **changes):
    """A classifier of `X` with `features` and `scores`, and whatever `body` adds."""
    made = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> g(float[N,6] x) => ({outputs}) '
        f"{{a = MatMul(x, hidden) features = Relu(a) scores = MatMul(features, head) {body}}}"
    )
    weights = {"hidden": HIDDEN, "head": HEAD, "side": SIDE} | changes
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items())
    return made


def gate(*models, data=LABELLED, **options):
    return halfstep.eval(*models, data=data, **{"device": "reference", "max_drop": 5, "batch": 50} | options)


def words(result):
    return " ".join(terminal_text(result).split())


def codes(result):
    return [finding.code for finding in result.findings]


def test_an_unproven_budget_fails_and_says_what_would_settle_it():
    same = [model(SCORES)] * 2

    def first(count):
        return {name: values[:count] for name, values in LABELLED.items()}

    few = gate(*same, data=first(20))
    needed = few.comparisons[0].samples_to_prove
    assert (few.passed, few.comparisons[0].budget) == (False, "unproven")
    assert f"About {needed} samples would settle it, and --no-strict passes it now." in words(few)
    assert gate(*same, data=first(20), strict=False).passed
    assert (gate(*same, data=first(needed)).passed, gate(*same, data=first(needed * 3 // 4)).passed) == (True, False)


def test_strict_without_a_gate_is_no_error():
    assert gate(model(SCORES), model(SCORES), max_drop=None, strict=True).passed


@pytest.mark.parametrize("device", ["cpu", "dla-sim"])
def test_optimize_names_the_engine_that_only_lacks_proof(monkeypatch, tmp_path, device):
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    options = {"calib": samples(50, seed=1), "max_drop": 10, "threads": 1, "device": device}
    options |= {"allow_gpu_fallback": True} if device == "dla-sim" else {}
    result = halfstep.optimize(classifier(), samples(12), report=tmp_path / "r.html", **options)
    assert (result.chosen, plain(result)["unproven"], result.plans_scored) == ("fp32", "int8", 1)
    way_out = f"About {plain(result)['samples_to_prove']} samples would settle it, and --no-strict takes it now."
    assert way_out in words(result)
    assert way_out in (tmp_path / "r.html").read_text()
    assert halfstep.optimize(classifier(), samples(12), strict=False, **options).chosen == "int8"


STRINGS = 'picked = ArgMax<axis=1, keepdims=0>(value) extra = ai.onnx.ml.LabelEncoder<keys_int64s=[0,1,2], values_strings=["a","b","c"]>(picked)'  # noqa: E501
EXTRAS = {
    "floats": ("float[N,3] extra", "extra = Identity(value)"),
    "integers": ("int64[N] extra", "extra = ArgMax<axis=1, keepdims=0>(value)"),
    "large ids": (
        "int64[N] extra",
        "k = ArgMax<axis=1, keepdims=0>(value) first = Constant<value_int=1000000>() extra = Add(k, first)",
    ),
    "strings": ("string[N] extra", STRINGS),
    "a sequence": ("seq(float[N,3]) extra", "extra = SequenceConstruct(value, value)"),
    "maps": ("seq(map(int64, float)) extra", "extra = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(value)"),
}


@pytest.mark.parametrize("data", [LABELLED, {"x": X}], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("kind", EXTRAS)
def test_every_output_counts(kind, data):
    output, body = EXTRAS[kind]
    right, close, wrong = (
        model(f"{output}, {SCORES}", f"value = MatMul(features, side) {body}", side=side)
        for side in (SIDE, SIDE * np.float32(1.001), -SIDE)
    )
    result = gate(right, close, wrong, data=data)
    assert [each.budget for each in result.comparisons] == ["met", "missed"]
    if "labels" in data:
        assert (result.engines[2].metrics["top1"], result.comparisons[1].ruined) == (100, ("extra",))
        assert "model #3 ruins the output 'extra'" in words(result)


@pytest.mark.parametrize("data", [LABELLED, {"x": X}], ids=["labelled", "unlabelled"])
def test_an_output_that_an_engine_lacks_leaves_the_budget_unproven(data):
    pair = model(f"{SCORES}, float[N,12] features"), model(SCORES)
    result = gate(*pair, data=data)
    assert (result.passed, result.comparisons[0].unchecked) == (False, ("features",))
    assert "model #2 gives no such output. --no-strict passes it now." in words(result)
    assert gate(*pair, data=data, strict=False).passed


@pytest.mark.parametrize(("unit", "gains"), [(1e-9, (1.001, 0)), (0, (2, 1))])
def test_an_output_of_tiny_values_counts_without_labels(unit, gains):
    text = f"{SCORES}, float[N,6] extra", "extra = Mul(x, unit)"
    result = gate(*(model(*text, unit=np.float32(unit * gain)) for gain in (1, *gains)), data={"x": X})
    assert [each.budget for each in result.comparisons] == ["met", "missed" if unit else "met"]


def test_a_narrow_detector_with_ruined_scores_fails_the_gate_and_not_the_command(tmp_path):
    pytest.importorskip("pycocotools")

    def detector(first, others):
        net = Net()
        zero = net.Reshape(net.Mul(net.ReduceMean(net.input("x", [1, 3, 8, 8])), 0.0), [1, 1, 1])
        logits, boxes = np.float32([[first, *[others] * 19]]), np.full((1, 20, 4), 0.5, np.float32)
        return net.model(net.Add(zero, logits, outputs=["logits"]), net.Add(zero, boxes, outputs=["boxes"]))

    objects = [{"image_id": n, "category_id": 1, "bbox": [2, 2, 4, 4]} for n in range(12)]
    coco = {"images": [{"id": n} for n in range(12)], "annotations": objects, "categories": [{"id": 1}]}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    options = {"data": pixels, "labels": tmp_path / "coco.json", "task": "detr", "batch": 1}
    right, ruined = detector([-5, 4, -1], [-5, -4, 5]), detector([-4, -5, -6], [-4, -5, -6])
    result = gate(right, halfstep.build(ruined, precision="bf16", device="reference"), **options)
    assert ([each.metrics["map"] for each in result.engines], result.passed) == (pytest.approx([100, 0]), False)
    with pytest.raises(halfstep.DataError, match="--task dino"):
        gate(right, ruined, **options)


def test_one_infinity_fails_even_a_lenient_gate():
    text = f"{SCORES}, float[N,6] extra", "d = Sub(x, pole) extra = Reciprocal(d)"
    result = gate(model(*text, pole=X[7] + np.float32(1e-3)), model(*text, pole=X[7]), strict=False)
    assert (result.passed, result.comparisons[0].non_finite, codes(result)) == (False, 1, ["non-finite"])


def test_a_decoder_of_ones_own_answers_only_for_what_it_reads(tmp_path):
    task = tmp_path / "task.py"
    task.write_text("class T:\n  preprocess = print\n  def decode(self, outputs, context): return outputs['scores']")
    text = f"float[N,3] extra, {SCORES}", "extra = MatMul(features, side)"
    result = gate(model(*text), model(*text, head=2 * HEAD), model(*text, side=2 * SIDE), task=f"{task}:T")
    assert [each.ruined for each in result.comparisons] == [(), ("extra",)]


@pytest.mark.parametrize(
    ("first", "body"),
    [
        ("float[N,12] features", ""),
        ("float[N,4] logits", "logits = Neg(scores)"),
        ("float[N,3] probabilities", "probabilities = MatMul(features, side)"),
        ("float[N,4] probabilities", "probabilities = Softmax(scores)"),
        ("float[N,4] weaker", "s = MatMul(x, blur) weaker = Add(scores, s)"),
    ],
)
def test_the_labels_tell_which_output_holds_the_scores(first, body):
    assert gate(model(f"{first}, {SCORES}", body, blur=3 * HEAD[:6]), max_drop=None).engines[0].metrics["top1"] == 100


def test_a_single_logit_is_found_after_features():
    data = {"x": X, "labels": (LOGITS[:, 0] > 0).astype(int)}
    binary = model("float[N,12] features, float[N,1] scores", head=HEAD[:, :1])
    assert gate(binary, data=data, max_drop=None).engines[0].metrics["top1"] == 100


def test_two_heads_that_both_fit_are_an_error():
    tilt = np.float32([0.5, 0, 0, 0])
    twins = model(f"float[N,4] twin, {SCORES}", "twin = Add(scores, tilt)", tilt=tilt)
    labels = LABELLED["labels"].copy()
    changed = np.flatnonzero((LOGITS + tilt).argmax(axis=1) != labels)
    labels[changed[::2]] = 0
    with pytest.raises(halfstep.UsageError, match=r"outputs 'scores', 'twin' about equally"):
        gate(twins, twins, data={"x": X, "labels": labels})


def test_each_engine_has_its_own_threshold():
    data, head = {"x": X, "labels": (LOGITS[:, 0] > 0).astype(int)}, HEAD[:, :1]
    logit = model("float[N,1] y", "y = Identity(scores)", head=head)
    rounded = model("float[N,1] y", "p = Sigmoid(scores) y = Mul(p, k)", head=head, k=np.float32(1.00001))
    pair = model("float[N,2] y", "n = Neg(scores) y = Concat<axis=1>(n, scores)", head=head)
    saved = {"y": 1 / (1 + np.exp(-LOGITS[:, :1]))}
    for engines in ([logit, rounded, pair, saved], [rounded, logit], [pair, rounded, logit], [saved, logit]):
        result = gate(*engines, data=data)
        assert ({each.metrics["top1"] for each in result.engines}, result.passed) == ({100}, True)


def test_a_baseline_that_guesses_is_an_error_where_a_choice_rests_on_it():
    data, same, options = samples(80), [classifier()] * 2, {"device": "reference"}
    for command in (halfstep.eval, halfstep.diff):
        assert "low-baseline" not in codes(command(*same, data=data, **options))
    data["labels"] = (data["labels"] + 5) % 10
    for command in (halfstep.eval, halfstep.diff):
        assert "low-baseline" in codes(command(*same, data=data, **options))
    for call in (
        lambda: gate(*same, data=data, strict=False),
        lambda: halfstep.optimize(classifier(), data, **options),
        lambda: halfstep.optimize(classifier(), data, time_limit=600, **options),
        lambda: halfstep.optimize(classifier(), data, device="dla-sim", allow_gpu_fallback=True),
    ):
        with pytest.raises(halfstep.DataError, match=r"told from guessing.*Likely causes: the preprocessing"):
            call()


def test_a_baseline_of_nan_proves_nothing_without_labels():
    with pytest.raises(halfstep.DataError, match="not finite on every sample"):
        gate(model(SCORES, head=HEAD * np.nan), model(SCORES), data={"x": X})


NOISES = {
    "node": "[source] r = RandomUniformLike(scores) y = Mul(scores, r)",
    "dropout": "half = Constant<value_float=0.5>() [source] y = Dropout(scores, half, yes)",
    "branch": """top = ReduceMax<keepdims=0>(x) limit = Constant<value_float=1.0>() high = Greater(top, limit)
        y = If(high) <then_branch = t() => (float[N,4] u) {[source] u = RandomNormalLike(scores)},
                      else_branch = e() => (float[N,4] v) {v = Identity(scores)}>""",
}


@pytest.mark.parametrize("kind", NOISES)
def test_noise_is_told_first_and_no_layer_is_blamed(monkeypatch, kind):
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    noisy, data = model("float[N,4] y", NOISES[kind], yes=True), {"x": X[:40]}
    judged = gate(noisy, noisy, data=data, strict=False)
    compared = halfstep.diff(noisy, noisy, data=data, device="reference")
    chosen = halfstep.optimize(noisy, data, threads=1)
    assert (judged.passed, compared.culprits, chosen.culprits, chosen.chosen) == (False, (), (), "fp32")
    for result in (judged, compared, chosen):
        assert (codes(result)[0], "source" in result.findings[0].nodes) == ("random-outputs", True)
        assert "cannot be compared" in words(result)[:50]


def test_noise_that_is_never_drawn_is_no_obstacle():
    quiet = model("float[N,4] y", NOISES["branch"])
    result = gate(quiet, quiet, data={"x": X / 10})
    assert (result.passed, codes(result)) == (True, [])


def test_noise_in_an_unread_output_leaves_the_budget_unproven():
    noisy = model(f"{SCORES}, float[N,12] extra", "extra = RandomNormalLike(features)")
    result = gate(noisy, noisy)
    assert (result.comparisons[0].budget, result.comparisons[0].ruined) == ("unproven", ())
    assert "the output 'extra' cannot be compared" in words(result)


def test_counts_that_differ_are_told_first_and_no_layer_is_blamed():
    picks = "kept = Greater(features, one) where = NonZero(kept) at = Transpose(where) found = GatherND(features, at)"
    a, b = (model("float[K] found", picks, one=np.float32(1), hidden=HIDDEN * np.float32(k)) for k in (1, 1.1))
    judged, compared = gate(a, b, data={"x": X}), halfstep.diff(a, b, data={"x": X}, device="reference")
    assert (judged.passed, judged.comparisons[0].verdict, compared.culprits) == (False, "undecided", ())
    for result in (judged, compared):
        assert codes(result)[0] == "shape-mismatch"
        assert words(result).startswith("model #2 cannot be compared with model #1 in the output 'found': the shapes")


def test_data_that_overrides_a_default_is_scored_with_it():
    flipped = model(SCORES, head=-HEAD)
    flipped.graph.input.append(parser.parse_graph("g(float[12,4] head) => () {}").input[0])
    feeds = [{"x": X[[at]], "head": HEAD, "labels": LABELLED["labels"][[at]]} for at in range(20)]
    assert gate(flipped, data=feeds, max_drop=None).engines[0].metrics["top1"] == 100


def test_an_overflow_fails_its_own_engine_even_if_the_answers_stay():
    saturating = model(
        f"{SCORES}, float[N,3] gate",
        "big = MatMul(features, side) t = MatMul(big, mix) gate = Tanh(t)",
        side=SIDE * np.float32(1e5),
        mix=np.eye(3, dtype=np.float32),
    )
    half = halfstep.build(saturating, precision="fp16", threads=1)
    result = gate(saturating, half, saturating, device=None, threads=1, strict=False)
    assert [(each.overflows, each.budget) for each in result.comparisons] == [(True, "missed"), (False, "met")]
    assert (codes(result)[0], bool(result.findings[0].nodes)) == ("overflow", True)
    assert codes(halfstep.diff(saturating, half, data=LABELLED, threads=1))[0] == "overflow"
    assert halfstep.bench(half, rounds=6, streams=2).engines[0].median_ms > 0
    with pytest.raises(halfstep.DataError, match="FP16"):
        halfstep.bench(half, data=LABELLED, batch=50, rounds=6)


def test_optimize_goes_on_past_a_candidate_that_overflows(monkeypatch):
    pretend(monkeypatch, halves=("fp16",))
    pretend_speeds(monkeypatch, fp32=3, fp16=1, int8=2)
    x = X.copy()
    x[0] *= 1e5
    result = halfstep.optimize(model(SCORES), LABELLED | {"x": x}, calib={"x": -X}, max_drop=20, threads=1)
    assert {each.name: each.reason for each in result.candidates}["fp16"] == "overflows FP16"
    assert result.engine.precision != "fp16"


def with_a_fragile_head(finish):
    """A sturdy classifier, and a second head whose twin channels all but cancel. `finish` makes outputs of both."""
    net = Net()
    random, x = net.random, net.input("x", ["batch", 16])
    for index in range(5):
        x = net.Add(
            x, net.Relu(net.MatMul(x, 0.05 * random.standard_normal((16, 16), np.float32), name=f"trunk{index}"))
        )
    twins = np.repeat(random.standard_normal((16, 16), np.float32), 2, axis=1)
    twins[:, 1::2] += 0.002 * random.standard_normal((16, 16), np.float32)
    signs = np.repeat(random.standard_normal((16, 4), np.float32), 2, axis=0) * np.float32([[1], [-1]] * 16)
    value = net.MatMul(net.Relu(net.MatMul(x, twins, name="twins")), signs, name="value")
    logits = net.MatMul(x, np.eye(16, 4, dtype=np.float32), name="head", outputs=["logits"])
    labels = random.integers(0, 4, 300)
    inputs = random.standard_normal((300, 16), np.float32) + 8 * np.eye(16, dtype=np.float32)[labels]
    return net.model(*finish(net, logits, value)), {"x": inputs, "labels": labels}


def test_the_search_widens_just_the_layers_that_ruin_an_unread_output(monkeypatch):
    pretend(monkeypatch, cost=lambda name: 0.05)
    fragile, data = with_a_fragile_head(lambda net, logits, value: [logits, net.Add(value, np.float32(20))])
    result = halfstep.optimize(fragile, data, max_drop=3, batch=30, threads=1)
    assert result.candidates[1].reason.startswith("ruins the output")
    assert (result.chosen, set(result.candidates[-1].widened)) == ("int8+2xfp32", {"twins", "value"})


def test_the_search_is_steered_by_what_comes_before_a_count_that_varies(monkeypatch, tmp_path):
    def positives(net, logits, value):
        return [
            net.Compress(net.Reshape(net.Neg(logits), [-1]), net.Reshape(net.Greater(value, np.float32(0)), [-1])),
            value,
        ]

    pretend(monkeypatch, cost=lambda name: 0.05)
    fragile, data = with_a_fragile_head(positives)
    names = [each.name for each in fragile.graph.output]
    data["labels"] = halfstep.load(fragile).run({"x": data["x"]})[names[1]].argmax(axis=1)
    task = tmp_path / "task.py"
    decode = f"o[{names[1]!r}] + 1e-9 * o[{names[0]!r}].sum()"
    task.write_text(f"class T:\n  preprocess = print\n  def decode(self, o, _): return {decode}")
    result = halfstep.optimize(fragile, data, task=f"{task}:T", max_drop=25, threads=1)
    assert set(result.candidates[-1].widened[:2]) == {"twins", "value"}
    assert (result.chosen, result.culprits) == (result.candidates[-1].name, ())


def test_a_smaller_batch_cannot_pass_for_a_speedup():
    with pytest.raises(halfstep.UsageError, match=r"equal batches, but model #1 takes 8, model #2 takes 1"):
        halfstep.bench(classifier(batch=8), classifier(batch=1), min_speedup=2, device="reference")
