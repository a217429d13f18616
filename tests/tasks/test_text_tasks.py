import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import paired_cosine_distances
from sklearn.neighbors import NearestNeighbors

import halfstep
from halfstep.report.terminal import terminal_text
from tests.models import Net
from tests.tasks.helpers import answers, codes, evaluate, padded_tokens, token_model
from tests.texts import CLS, GOOD, SEP, word_tokenizer

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((50, 50))
NOISY = TABLE + 0.4 * RANDOM.standard_normal(TABLE.shape)
NOISY[0] = np.nan
TEXT_TASKS = ("embedding", "language")


def pooled(table, data):
    return np.array([table[ids[ids > 0]].mean(axis=0) for ids in data["input_ids"]])


@pytest.mark.parametrize("left", [False, True])
def test_cosine_and_neighbours_are_scikit_learns_on_the_means_of_real_tokens(left):
    data = padded_tokens(40, left=left)
    models = (token_model(table, output="last_hidden_state") for table in (TABLE, NOISY))
    result = evaluate(*models, data=data, task="embedding", max_drop=10)
    vectors = pooled(TABLE, data), pooled(NOISY, data)
    nearest = [NearestNeighbors(n_neighbors=1, metric="cosine").fit(each).kneighbors()[1] for each in vectors]
    (comparison,) = result.comparisons
    cosine = 100 * (1 - paired_cosine_distances(*vectors).mean())
    assert [each.metrics for each in result.engines] == [{"cosine": 100}, {"cosine": pytest.approx(cosine)}]
    assert comparison.agreement == pytest.approx(100 * np.mean(nearest[0] == nearest[1]))
    assert (comparison.budget, comparison.non_finite, codes(result)) == ("met", 0, [])
    assert f"{comparison.agreement:.2f}%" in terminal_text(result)


@pytest.mark.parametrize(("vector", "is_read"), [("sentence_embedding", True), ("pooler_output", False)])
def test_a_models_own_vector_is_the_embedding_unless_it_is_berts_pooler(vector, is_read, tmp_path):
    net, data = Net(), padded_tokens(3)
    ids, _ = (net.input(name, ["batch", 12], np.int64) for name in data)
    states = net.Gather(TABLE.astype(np.float32), ids, outputs=["last_hidden_state"])
    model = net.model(states, net.Gather(states, 0, axis=1, outputs=[vector]))
    written = [each["embedding"] for each in answers(model, data, tmp_path, task="embedding")]
    np.testing.assert_allclose(written, TABLE[data["input_ids"][:, 0]] if is_read else pooled(TABLE, data), atol=1e-6)


def test_given_vectors_are_the_labels_of_an_embedding_and_classes_are_not():
    data, model = padded_tokens(), token_model(TABLE)
    result = evaluate(model, data=data | {"labels": -pooled(TABLE, data)}, task="embedding")
    assert result.engines[0].metrics == {"cosine": pytest.approx(-100)}
    result = evaluate(model, model, data=data | {"labels": np.arange(24)}, task="embedding")
    assert (result.comparisons[0].stand_in_labels, codes(result)) == (True, ["labels-unused"])


@pytest.mark.parametrize("masks", [["mask"], ["serving_default_attention_mask:0"], []])
def test_the_padding_of_a_text_counts_nowhere_whatever_the_mask_is_called(masks, tmp_path):
    net = Net()
    ids, *_ = [net.input(name, [1, 8], np.int64) for name in ("input_ids", *masks)]
    model = net.model(net.Gather(TABLE.astype(np.float32), ids))
    (tmp_path / "tokenizer.json").write_text(json.dumps(word_tokenizer()))
    (vector,), (text,) = (answers(model, ["good"], tmp_path, task=task, tokenizer=tmp_path) for task in TEXT_TASKS)
    np.testing.assert_allclose(vector["embedding"], TABLE[[CLS, GOOD, SEP]].mean(axis=0), atol=1e-6)
    loss = log_loss([GOOD, SEP], softmax(TABLE[[CLS, GOOD]], 1), labels=range(50))
    assert text["perplexity"] == pytest.approx(np.exp(loss))


def test_the_mask_of_a_sound_hides_none_of_its_frames(tmp_path):
    net = Net()
    sound, _ = net.input("sound", [1, 50]), net.input("attention_mask", [1, 50], np.int64)
    data = {"sound": TABLE[:1], "attention_mask": (np.arange(50) < 48)[np.newaxis].astype(np.int64)}
    (written,) = answers(net.model(net.Reshape(sound, [1, 5, 10])), data, tmp_path, task="embedding")
    np.testing.assert_allclose(written["embedding"], TABLE[0].reshape(5, 10).mean(axis=0), atol=1e-6)


def likely_text(left=False):
    """Tokens that follow one another as TABLE expects."""
    data, random = padded_tokens(30, left=left), np.random.default_rng(1)
    for ids in data["input_ids"]:
        for place in np.flatnonzero(ids)[1:]:
            ids[place] = random.choice(np.arange(1, 50), p=softmax(2 * TABLE[ids[place - 1], 1:]))
    return data


@pytest.mark.parametrize("left", [False, True])
def test_perplexity_is_e_to_scikit_learns_log_loss_over_the_real_tokens(left):
    data = likely_text(left)
    result = evaluate(token_model(TABLE), token_model(NOISY / 2), data=data, task="language", max_drop=0.1)
    texts = [ids[ids > 0] for ids in data["input_ids"]]
    seen, following = (np.concatenate([ids[part] for ids in texts]) for part in (slice(-1), slice(1, None)))
    expected = [np.exp(log_loss(following, softmax(table[seen], 1), labels=range(50))) for table in (TABLE, NOISY / 2)]
    (comparison,), real = result.comparisons, np.concatenate(texts)
    assert [each.metrics["perplexity"] for each in result.engines] == pytest.approx(expected)
    assert comparison.difference == pytest.approx(expected[0] - expected[1])
    assert (comparison.verdict, comparison.budget, comparison.lower_is_better) == ("worse", "missed", True)
    assert comparison.agreement == pytest.approx(100 * np.mean(TABLE[real].argmax(1) == NOISY[real].argmax(1)))
    assert f"perplexity changes by +{expected[1] - expected[0]:.2f}" in " ".join(terminal_text(result).split())


def test_a_language_model_that_gives_nan_fails_alone():
    broken = np.where(np.arange(50)[:, None] == 9, np.nan, TABLE)
    result = evaluate(*map(token_model, (TABLE, broken, TABLE)), data=likely_text(), task="language", max_drop=1)
    assert [each.budget for each in result.comparisons] == ["missed", "met"]
    assert "not scored" in terminal_text(result)
    assert "+inf" not in terminal_text(result)


def test_a_language_model_that_guesses_or_has_another_vocabulary_is_refused():
    with pytest.raises(halfstep.DataError, match=r"an even guess has 50.*tokenizer"):
        evaluate(token_model(TABLE), token_model(TABLE), data=padded_tokens(), task="language", max_drop=1)
    with pytest.raises(halfstep.DataError, match="scores only 20 tokens"):
        evaluate(token_model(TABLE[:, :20]), data=padded_tokens(), task="language")


@pytest.mark.parametrize(("output", "task"), [("logits", "language"), ("last_hidden_state", "embedding")])
def test_with_no_task_the_likely_one_is_named(output, task):
    model = token_model(TABLE, output=output)
    (finding,) = evaluate(model, model, data=padded_tokens()).findings
    assert (finding.code, finding.advice.split()[-1]) == ("no-task", task)
    with pytest.raises(halfstep.UsageError, match=f"--task {task} scores"):
        evaluate(model, data=padded_tokens())
