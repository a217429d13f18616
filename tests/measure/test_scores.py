"""A score of the user's own, the two examples, and the intervals of every ratio of sums."""

import json
import runpy
from collections import Counter

import jiwer
import numpy as np
import onnx
import pytest
from scipy.io import wavfile
from sklearn.metrics import f1_score

import halfstep
from halfstep.measure.accuracy.scores import Scores
from halfstep.report.terminal import terminal_text
from halfstep.tasks.language import LANGUAGE, NextTokens
from halfstep.tasks.segmentation import SEGMENTATION, Mask
from halfstep.tasks.user_code import user_task
from tests.commands import call, pretend_speeds
from tests.data.helpers import write_files
from tests.devices import EXAMPLES
from tests.models import Net
from tests.tasks.helpers import answers, codes, evaluate, giving, padded_tokens, photos, token_model

X = np.random.default_rng(0).uniform(1, 10, (60, 1)).astype(np.float32)
DATA = {"x": X, "labels": X[:, 0] + np.linspace(-0.6, 0.6, 60)}
WordErrors = runpy.run_path(str(EXAMPLES / "scores/word_errors.py"))["WordErrors"]
TokenF1 = runpy.run_path(str(EXAMPLES / "scores/token_f1.py"))["TokenF1"]


def regressor(offset=0.0, other=1.0):
    net = Net()
    x = net.input("x", ["batch", 1])
    return net.model(net.Add(x, offset, outputs=["y"]), net.Mul(x, other, outputs=["other"]))


class Near:
    metric = "near"

    def decode(self, outputs, context):
        return float(outputs["y"][0])

    def score(self, answer, label):
        return 100.0 * (abs(answer - float(label)) < 0.5)


class Error(Near):
    metric, lower_is_better = "<b>rmse", True

    def score(self, answer, label):
        return {"squares": (answer - label) ** 2, "samples": 1}

    def total(self, counts):
        return (counts["squares"] / counts["samples"]) ** 0.5


def test_the_metric_is_the_mean_and_the_budget_follows_it():
    result = evaluate(regressor(), regressor(0.001), regressor(0.4), data=DATA, task=Near, max_drop=1)
    errors = [np.abs(X[:, 0] + offset - DATA["labels"]) for offset in (0, 0.001, 0.4)]
    assert [each.metrics for each in result.engines] == [
        {"near": pytest.approx(100 * np.mean(e < 0.5))} for e in errors
    ]
    assert [(each.metric, each.budget) for each in result.comparisons] == [("near", "met"), ("near", "missed")]


def test_where_lower_is_better_a_rise_is_a_loss_and_the_name_stays_text(tmp_path):
    result = evaluate(regressor(), regressor(1.0), data=DATA, task=Error(), max_drop=0.5, report=tmp_path / "r.html")
    before, after = (np.sqrt(np.mean((X[:, 0] + offset - DATA["labels"]) ** 2)) for offset in (0, 1))
    (comparison,) = result.comparisons
    assert (comparison.difference, comparison.verdict) == (pytest.approx(before - after), "worse")
    assert not result.passed
    assert f"<b>rmse changes by +{after - before:.2f}" in " ".join(terminal_text(result).split())
    assert "<b>rmse" not in (tmp_path / "r.html").read_text()


def test_without_labels_the_baselines_answers_stand_in():
    result = evaluate(regressor(), regressor(0.4), regressor(0.6), data={"x": X}, task=Near)
    assert [each.metrics["near"] for each in result.engines] == [100, 100, 0]
    with pytest.raises(halfstep.UsageError, match="nothing to score"):
        evaluate(regressor(), data={"x": X}, task=Near)


def test_no_engine_can_gain_on_the_baselines_own_answers():
    net = Net()
    x = net.input("x", ["batch", 1])
    clipped = net.model(net.Min(x, float(np.sort(X[:, 0])[-2]), outputs=["y"]), net.Identity(x, outputs=["other"]))
    low, high = evaluate(regressor(), clipped, data={"x": X}, task=Error).comparisons[0].interval
    assert low < high == 0


def test_an_output_that_the_score_does_not_read_must_not_be_ruined():
    class AllOutputs:
        def score(self, answer, label):
            return -abs(answer["y"][0] - label)

    (comparison,) = evaluate(regressor(), regressor(other=-1.0), data=DATA, task=AllOutputs, max_drop=1).comparisons
    assert (comparison.metric, comparison.ruined, comparison.budget) == ("score", ("other",), "missed")


def test_a_few_samples_prove_nothing_whatever_the_metrics_scale(tmp_path):
    few = {name: value[:9] for name, value in DATA.items()}
    result = evaluate(regressor(), regressor(), data=few, task=Error, max_drop=1e6, report=tmp_path / "r.html")
    assert (result.comparisons[0].budget, result.comparisons[0].samples_to_prove) == ("unproven", 10)


@pytest.mark.parametrize(("task", "labels"), [(Near, DATA["labels"] + 50), (Error, DATA["labels"][::-1])])
def test_a_baseline_that_only_guesses_is_an_error(task, labels):
    with pytest.raises(halfstep.DataError, match="can prove nothing"):
        evaluate(regressor(), regressor(), data={"x": X, "labels": labels}, task=task, max_drop=1)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"score": lambda answer, label: 1 // 0}, "sample 0. The task .* failed to score it: ZeroDivisionError"),
        ({"score": lambda answer, label: np.nan if answer == X[5, 0] else 1}, "sample 5. Its score in near is NaN"),
        ({"score": lambda answer, label: None}, "is None, which is not a number"),
        ({"score": lambda answer, label: "7"}, "is '7', which is not a number"),
        ({"score": lambda answer, label: (1, 2)}, "add a method total"),
        ({"score": lambda answer, label: [1] * int(answer), "total": sum}, "of another form"),
        ({"total": lambda counts: np.nan}, "total of near is NaN"),
        ({"total": lambda counts: np.inf}, "total of near is infinite"),
        ({"total": lambda counts: counts[3]}, "failed to total its counts: IndexError"),
        ({"score": None, "total": sum}, "but no score"),
        ({"metric": "divergence"}, "a name of its own"),
    ],
)
def test_a_faulty_score_gets_one_message(methods, message):
    vars(task := Near()).update(methods)
    with pytest.raises(halfstep.HalfstepError, match=message):
        evaluate(regressor(), regressor(), data=DATA, task=task)


def test_a_rival_that_gives_nan_fails_without_stopping_the_others():
    result = evaluate(regressor(), regressor(np.nan), regressor(), data=DATA, task=Error, max_drop=1)
    assert [each.budget for each in result.comparisons] == ["missed", "met"]
    assert codes(result) == ["non-finite", "unscorable"]


def test_a_narrow_rival_whose_counts_have_no_total_fails_alone():
    class Precision:
        def score(self, answer, label):
            return [np.array_equal(answer, label)] * 2

        def total(self, counts):
            return 100 * counts[0] / counts[1]

    net = Net()
    model = net.model(net.MatMul(net.input("x", ["batch", 60]), net.weight(60, 8)))
    narrow = halfstep.build(model, precision="fp16", device="reference")
    result = evaluate(model, narrow, model, data={"x": (X * X.T)[:10]}, task=Precision, max_drop=1)
    assert ([each.budget for each in result.comparisons], codes(result)) == (["missed", "met"], ["unscorable"])


def test_code_that_changes_its_arguments_or_reuses_a_buffer_changes_no_score(tmp_path):
    class Careless:
        lower_is_better, buffer = True, np.zeros(1)

        def preprocess(self, path):
            return np.load(path), {"scales": [2]}

        def decode(self, outputs, context):
            return np.multiply(outputs["y"], context["scales"].pop(), out=self.buffer)

        def score(self, answer, label):
            label -= answer
            return abs(label)

    folder = write_files(tmp_path, {f"{number}.npy": X[number] for number in range(3)})
    for labels in (None, list(2.0 * X[:3])):
        result = evaluate(regressor(), regressor(1.0), data=folder, labels=labels, task=Careless)
        assert [each.metrics["score"] for each in result.engines] == pytest.approx([0, 2])


def test_a_score_may_turn_the_labels_boxes_into_corners_in_place(tmp_path):
    class RightEdge:
        def score(self, answer, label):
            label.boxes[:, 2:] += label.boxes[:, :2]
            return label.boxes[0, 2]

    write_files(tmp_path, {"labels/0007.txt": "0 0.5 0.5 0.25 0.25"})
    model, folder = giving(out=np.zeros(3)), photos(tmp_path / "images", size=(64, 64))
    assert [each.metrics["score"] for each in evaluate(model, model, data=folder, task=RightEdge).engines] == [40, 40]


def test_answers_that_vary_in_length_are_no_class_scores():
    class Tokens:
        def decode(self, outputs, context):
            return list(range(int(outputs["y"][0]) - 1))

    result = evaluate(regressor(), regressor(), data={"x": X}, task=Tokens)
    assert (result.comparisons[0].metric, result.comparisons[0].agreement, codes(result)) == ("divergence", None, [])


def test_counters_are_summed_as_counters_and_a_budget_as_large_as_the_score_is_reported():
    class Share(Near):
        def score(self, answer, label):
            return Counter(["hit" if answer == label else "miss"])

        def total(self, counts):
            return counts["hit"] / (counts["hit"] + counts["miss"])

    results = [evaluate(regressor(), regressor(0.001), data={"x": X}, task=Share, max_drop=drop) for drop in (2, 0.5)]
    assert [each.metrics["near"] for each in results[0].engines] == [1, 0]
    assert list(map(codes, results)) == [["loose-budget"], []]
    with pytest.raises(halfstep.UsageError, match="even 0 is within a budget of 1"):
        halfstep.optimize(regressor(), {"x": X}, task=Share, device="reference")


def test_optimize_follows_a_score_from_a_file(tmp_path, capsys, monkeypatch):
    net, x = Net(), np.random.default_rng(0).standard_normal((80, 64)).astype(np.float32)
    onnx.save(net.model(net.MatMul(net.input("x", ["batch", 64]), net.weight(64, 64))), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "task.py").write_text(
        "class Gap:\n lower_is_better = True\n def score(s, a, b): return abs(a - b).max()"
    )
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    monkeypatch.chdir(tmp_path)
    command = "optimize model.onnx --data x.npy --task task.py:Gap --threads 1 --json - --report r.html --max-drop"
    assert [call(capsys, command, budget).json["chosen"] for budget in (0.5, 1e-6)] == ["int8", "fp32"]


def test_the_f1_example_is_scikit_learns():
    data, table = padded_tokens(), np.random.default_rng(0).standard_normal((50, 4))
    tags, is_real = table.argmax(axis=1)[data["input_ids"]], data["input_ids"] > 0
    labels = np.where(data["input_ids"] % 4, tags, data["input_ids"] % 3)
    result = evaluate(token_model(table), data=data | {"labels": labels}, task=TokenF1)
    expected = f1_score(labels[is_real], tags[is_real], labels=[1, 2, 3], average="micro")
    assert result.engines[0].metrics == {"f1": pytest.approx(100 * expected)}


def test_the_word_error_example_is_jiwers(tmp_path):
    """The model's logits are the sound itself, 32 values to a frame."""
    net, letters = Net(), "???? ETAONIHSRDLUMWCFGYPBVK'XJQZ"
    model = net.model(net.Reshape(net.input("sound", [1, "samples"]), [1, -1, 32], outputs=["logits"]))
    said, true = ["A GOOD DAY", "IT IS LATE NOW", "HELLO"], ["a good day", "it was late", "hello there"]
    (tmp_path / "clips").mkdir()
    for number, text in enumerate(said):
        frames = [index for letter in text for index in (letters.index(letter), letters.index(letter), 0)]
        wavfile.write(tmp_path / f"clips/{number}.wav", 16_000, np.eye(32, dtype=np.int16)[frames].ravel())
    assert [each["answer"] for each in answers(model, tmp_path / "clips", tmp_path, task=WordErrors)] == said
    (tmp_path / "words.json").write_text(json.dumps({f"{number}.wav": text for number, text in enumerate(true)}))
    result = evaluate(model, data=tmp_path / "clips", labels=tmp_path / "words.json", task=WordErrors)
    assert result.engines[0].metrics == {"wer": pytest.approx(100 * jiwer.wer([text.upper() for text in true], said))}


def masks(random):
    truth = random.choice(3, (6, 6), p=random.dirichlet([3, 2, 1]))
    first = np.where(random.random(truth.shape) < random.uniform(0, 0.4), random.integers(0, 3, truth.shape), truth)
    second = np.where(random.random(truth.shape) < 0.05, 0, first)
    return Mask(first, 3), Mask(second, 3), truth


def texts(random):
    losses = random.exponential(random.uniform(2, 4), random.integers(5, 40))
    return *(NextTokens(each, each, 1000) for each in (losses, losses + random.normal(0.02, 0.1, len(losses)))), None


def transcripts(random):
    """Few of them differ."""
    words = np.arange(random.integers(3, 20))
    first = np.where(random.random(len(words)) < 0.1, -1, words)
    second = np.where(random.random(len(words)) < 0.02, -1, first)
    return tuple(" ".join(map(str, each)) for each in (first, second, words))


def tags(random):
    truth = random.choice(3, random.integers(5, 30), p=[0.7, 0.2, 0.1])
    first = np.where(random.random(len(truth)) < 0.1, random.integers(0, 3, len(truth)), truth)
    return first, np.where(random.random(len(truth)) < 0.03, random.integers(0, 3, len(truth)), first), truth


SIMULATED = {masks: SEGMENTATION, texts: LANGUAGE, transcripts: user_task(WordErrors, ""), tags: user_task(TokenF1, "")}


def coverage(simulate, samples, trials):
    """The share of intervals from so many samples that hold the difference on all 3,000."""
    task, random = SIMULATED[simulate], np.random.default_rng(0)
    drawn = (simulate(random) for _ in range(3000))
    counts = np.array([[task.score(answer, label) for answer in answers] for *answers, label in drawn], float)
    truth = np.diff([task.total(each, len(counts)) for each in counts.sum(axis=0)])[0]

    class Counted:
        metric, lower_is_better, total = "", False, task.total

        def score(self, answer, label):
            return answer

    held = 0
    for trial in range(trials):
        baseline, rival = Scores(Counted()), Scores(Counted())
        for first, second in random.choice(counts, samples):
            baseline.add(first, None), rival.add(second, None)
        low, high = rival.change_from(baseline, trial).interval
        held += low <= truth <= high
    return held / trials


@pytest.mark.parametrize("simulate", SIMULATED)
def test_intervals_cover_about_95_per_cent(simulate, monkeypatch):
    monkeypatch.setattr("halfstep.measure.accuracy.scores._REPLICATES", 200)
    assert 0.91 <= coverage(simulate, samples=40, trials=200) <= 0.99
