import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.arguments.data import open_data
from halfstep.errors import DataError
from halfstep.ir.embedding_tables import most_positions
from halfstep.runtime.file import read_engine_file
from halfstep.tasks.classification import PLAIN_IMAGES, Classifier
from tests.commands import call
from tests.data.helpers import labels_of, open_for, spec
from tests.models import Net
from tests.texts import BAD, CLS, FILM, GOOD, PAD, SEP, WORDS, A, sentiment_model, word_tokenizer


class Running(Classifier):
    reads_running_text = True


def tokens(name="input_ids", length="tokens", dtype="i8"):
    return spec(name, "batch", length, dtype=dtype)


def padding(direction="Right", pad_id=0, strategy="BatchLongest"):
    return {"strategy": strategy, "direction": direction, "pad_id": pad_id, "pad_type_id": 0, "pad_token": "[PAD]"}


def saved(tokenizer, folder, kind=Classifier, **settings):
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | settings))
    return kind("text", PLAIN_IMAGES.recipe, tokenizer=str(folder))


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def samples_of(dataset):
    return [dataset.read(index) for index in dataset.indices]


def text_of(sample):
    (text,) = sample.context.parts
    return text


def rows_of(dataset, name="input_ids"):
    return [sample.values[name].tolist() for sample in samples_of(dataset)]


@pytest.fixture
def task(tmp_path):
    return saved(word_tokenizer(), tmp_path)


def test_each_line_is_a_sample_of_its_own_length_whatever_the_tokenizer_asks(tmp_path):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    task = saved(word_tokenizer(), tmp_path, padding=padding(strategy={"Fixed": 9}), truncation=truncation)
    path = written(tmp_path / "lines.txt", "a good film\n\n bad \n")
    dataset = open_for(path, [tokens()], task=task)
    assert rows_of(dataset) == [[CLS, A, GOOD, FILM, SEP], [CLS, BAD, SEP]]
    assert [(each.name, text_of(each)) for each in samples_of(dataset)] == [
        ("lines.txt:1", "a good film"),
        ("lines.txt:3", "bad"),
    ]


TEXTS = ["a good , café", '" bad " film', "a bad film"]
CSV = 'text,label\n"a good , café",1\n""" bad "" film",0\na bad film,0\n'
TSV = 'sentence\tlabel\na good , café\t1\n" bad " film\t0\na bad film\t0\n'
TABLES = {
    "plain.csv": CSV,
    "glue.tsv": TSV,
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": CSV.replace(",l", "\tl").replace(",1", "\t1").replace(",0", "\t0").encode("utf-16"),
    "semicolons.csv": 'sep=;\nReviews;;\n\nLabel;Text;\n1,0;a good , café;\n;;\n0;""" bad "" film";\n0;a bad film;\n',
    "pandas.csv": ',review,sentiment\n0,"a good , café",pos\n1,""" bad "" film",neg\n2,a bad film,Neg\n',
    "bare.tsv": TSV.partition("\n")[2],
    "label_first.tsv": 'spam\ta good , café\nham\t" bad " film\nham\ta bad film\n',
    "other_names.tsv": TSV.replace("sentence\tlabel", "Satz\tKlasse"),
    "records.jsonl": "\n".join(json.dumps({"id": "x", "text": t, "label": int("good" in t)}) for t in TEXTS),
    "array.jsonl": json.dumps([{"text": t, "label": int("good" in t)} for t in TEXTS], indent=1),
    "records.json": json.dumps([{"text": t, "label_text": "x", "label": "good" in t} for t in TEXTS]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_texts_and_labels_however_it_was_saved(name, task, tmp_path):
    dataset = open_for(written(tmp_path / name, TABLES[name]), [tokens()], task=task, labels=None)
    assert [text_of(sample) for sample in samples_of(dataset)] == TEXTS
    assert labels_of(dataset) == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text,label\n"a\ngood",1\nbad,0\n', {"a.csv:2": "a\ngood", "a.csv:4": "bad"}),
        ("a.tsv", 'text\tlabel\n"a\t1\nbad"\t0\n', {"a.tsv:2": '"a', "a.tsv:3": 'bad"'}),
        ("a.csv", 'text\na, good\n"bad, film"\n', {"a.csv:2": "a, good", "a.csv:3": "bad, film"}),
        ("a.csv", "text\na, review\nbad\n", {"a.csv:2": "a, review", "a.csv:3": "bad"}),
        ("a.tsv", "a film, a film\na good, bad film\n", {"a.tsv:1": "a film, a film", "a.tsv:2": "a good, bad film"}),
        ("a.csv", "text,label\n#a film,1\n# A note\n", {"a.csv:2": "#a film"}),
        ("a.jsonl", '"a"\n\n"bad"\n', {"a.jsonl:1": "a", "a.jsonl:3": "bad"}),
    ],
)
def test_rows_keep_their_text_and_their_line(name, content, texts, task, tmp_path):
    dataset = open_for(written(tmp_path / name, content), [tokens()], task=task)
    assert {sample.name: text_of(sample) for sample in samples_of(dataset)} == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na, good,1\n", "line 2, has more columns"),
        ("a.csv", 'label,text\n1,"a good\n0,bad\n', "line 2, has a stray quote"),
        ("a.csv", "author,remark,label\nAl,a film,1\n", "which column"),
        ("a.jsonl", '{"text": "a"}\n{"text": 3}\n', "line 2, has no text under 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text"\n', "line 2, is not valid JSON"),
        ("a.csv", "text,label\n,1\n,0\n", "which column"),
        ("a.tsv", "label\n1\n0\n", "which column"),
        ("a.txt", "\n\n", "holds no text"),
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_faulty_text_gets_a_message(name, content, message, task, tmp_path):
    with pytest.raises(DataError, match=message):
        open_for(written(tmp_path / name, content), [tokens()], task=task)


def test_a_faulty_label_column_stops_only_what_scores_by_it(task, tmp_path):
    path = written(tmp_path / "a.csv", "text,label\na,1\nbad,\ngood,0\n")
    assert not open_for(path, [tokens()], task=task).labelled
    assert labels_of(open_for(path, [tokens()], task=task, labels=[1, 0, 1])) == [1, 0, 1]
    with pytest.raises(DataError, match=r"a\.csv, line 3: '' is not a class index"):
        open_for(path, [tokens()], task=task, labels=None)
    assert not open_for(written(path, "text,label\na,-1\nbad,-1\n"), [tokens()], task=task, labels=None).labelled


def test_a_pair_fills_every_usual_input_and_is_padded_or_cut_to_a_fixed_length(task, tmp_path):
    path = written(tmp_path / "a.tsv", "idx\tquestion\tsentence\n0\tgood\tfilm\n1\ta a a a a a\tbad\n")
    inputs = [tokens(name, 6, "i4") for name in ("input_ids:0", "segment_ids:0", "position_ids")]
    inputs += [tokens("attention_mask", "all", "f4"), spec("past_key_values.0.key", "batch", 2, "past", 4)]
    dataset = open_for(path, inputs, task=task)
    assert rows_of(dataset, "input_ids:0") == [[CLS, GOOD, SEP, FILM, SEP, PAD], [CLS, A, A, SEP, BAD, SEP]]
    assert rows_of(dataset, "segment_ids:0") == [[0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 1, 1]]
    assert rows_of(dataset, "attention_mask") == [[1, 1, 1, 1, 1, 0], [1] * 6]
    assert rows_of(dataset, "position_ids")[1] == list(range(6))
    assert next(dataset.batches(2)).feed["past_key_values.0.key"].shape == (2, 2, 0, 4)


def test_a_fixed_batch_gets_a_cache_of_its_size(task):
    inputs = [spec("input_ids", 3, 4, dtype="i8"), spec("past_key_values.0.key", 3, 2, "past", 4)]
    assert next(open_for(["a", "bad"], inputs, task=task).batches()).feed["past_key_values.0.key"].shape == (3, 2, 0, 4)


def test_padding_needs_no_pad_token_and_keeps_the_tokenizers_side(tmp_path):
    tokenizer = word_tokenizer([word.replace("[PAD]", "x") for word in WORDS], special=False)
    assert rows_of(open_for(["bad"], [tokens(length=3)], task=saved(tokenizer, tmp_path))) == [[BAD, 0, 0]]
    task = saved(tokenizer, tmp_path, padding=padding("Left", SEP))
    dataset = open_for(["bad film"], [tokens(length=3), tokens("position_ids")], task=task)
    assert (rows_of(dataset), rows_of(dataset, "position_ids")) == ([[SEP, BAD, FILM]], [[0, 0, 1]])


@pytest.mark.parametrize("form", [list, iter, np.array])
def test_strings_from_python_keep_within_the_shape_range(form, task):
    ranged = replace(tokens("words"), min_shape=(1, 4), max_shape=(8, 5))
    dataset = open_for(form(["bad", "a a a a a"]), [ranged], task=task)
    assert rows_of(dataset, "words") == [[CLS, BAD, SEP, PAD], [CLS, A, A, A, SEP]]


def positional(kind):
    net = Net()
    ids = net.input("input_ids", ["batch", "tokens"], np.int64)
    length = net.Shape(ids, start=1)
    counted = net.Range(0, net.Squeeze(length), 1)
    real = net.Cast(net.Not(net.Equal(ids, PAD)), to=7)
    positions = {
        "gpt2": counted,
        "bart": net.Add(counted, 2),
        "bert": net.Slice(np.arange(8)[None], [0], length, [1]),
        "roberta": net.Add(net.Mul(net.CumSum(real, 1), real), 1),
        "buckets": net.Min(counted, 7),
    }
    if kind == "state":
        state = net.Slice(net.weight(8, 1, 4), [0], net.Gather(net.Shape(ids), [0]), [0])
        return net.graph(net.Add(net.Gather(net.weight(len(WORDS), 4), ids), state))
    table = net.weight(8, 4)
    places = net.Slice(table, [0], length, [0]) if kind == "sinusoids" else net.Gather(table, positions[kind])
    return net.graph(net.Add(net.Gather(net.weight(len(WORDS), 4), ids), places))


@pytest.mark.parametrize(
    ("kind", "most"),
    {"gpt2": 8, "bart": 6, "bert": 8, "roberta": 6, "sinusoids": 8, "buckets": None, "state": None}.items(),
)
def test_text_is_cut_to_the_table_of_positions(kind, most, task):
    graph = positional(kind)
    assert most_positions(graph, None) == most
    assert len(rows_of(open_data(["a " * 20], graph, task=task))[0]) == (most or 22)


def test_running_text_is_cut_into_windows(tmp_path):
    task = saved(word_tokenizer(special=False), tmp_path, Running)
    path = written(tmp_path / "wiki.test.raw", "a good\r\n\r\nfilm a\r\nbad film a good")
    dataset = open_for(path, [tokens(length=3), tokens("attention_mask")], task=task)
    assert rows_of(dataset) == [[A, GOOD, FILM], [A, BAD, FILM], [A, GOOD, PAD]]
    assert [sample.name.partition(":")[2] for sample in samples_of(dataset)] == ["1", "1+3", "1+6"]
    assert len(open_for(path, [tokens(length=3)], task=task)) == 3
    assert [len(row) for row in rows_of(open_for(["a " * 600], [tokens()], task=task))] == [512, 88]


def test_each_file_of_a_folder_is_a_text_and_sub_folders_are_classes(task, tmp_path):
    (folder := tmp_path / "reviews").mkdir()
    written(folder / "pos/1.txt", "a good\nfilm\n")
    written(folder / "neg/2.txt", "bad")
    dataset = open_for(folder, [tokens()], task=task)
    assert rows_of(dataset) == [[CLS, BAD, SEP], [CLS, A, GOOD, FILM, SEP]]
    assert (labels_of(dataset), dataset.classes) == ([0, 1], ("neg", "pos"))


def test_a_model_that_takes_strings_needs_no_tokenizer(tmp_path):
    dataset = open_for(written(tmp_path / "a.csv", CSV), [spec("text", "batch", 1, dtype="O")])
    assert rows_of(dataset, "text") == [[text] for text in TEXTS]


def test_what_cannot_be_tokenised_gets_a_message(task, tmp_path, monkeypatch):
    with pytest.raises(DataError, match="cannot fill the model's input 'pixel_values'"):
        open_for(["a"], [tokens(), spec("pixel_values", 1, 3, 4, 4)], task=task)
    with pytest.raises(DataError, match="cannot fill the model's input 'src_key_padding_mask'"):
        open_for(["a"], [tokens(), tokens("src_key_padding_mask", dtype="?")], task=task)
    with pytest.raises(DataError, match="Text needs a tokenizer"):
        open_for(["a"], [tokens()])
    for name, message in {"none": "does not exist", written(tmp_path / "vocab.txt", "a"): "not a tokenizer's"}.items():
        with pytest.raises(DataError, match=message):
            open_for(["a"], [tokens()], task=replace(task, tokenizer=str(tmp_path / name)))
    with pytest.raises(DataError, match="gives token 11 for text:1, but the model knows only 11"):
        open_data(["more"], positional("gpt2"), task=saved(word_tokenizer([*WORDS, "more"]), tmp_path))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(DataError, match=r"needs the package tokenizers.*\[hub\]"):
        open_for(["a"], [tokens()], task=task)


def test_commands_take_text_and_the_engine_keeps_nothing_of_it(task, tmp_path, capsys):
    data, model, engine = written(tmp_path / "dev.tsv", TSV), tmp_path / "onnx/model.onnx", tmp_path / "a/e.onnx"
    written(model, sentiment_model().SerializeToString())
    engine.parent.mkdir()
    assert halfstep.run(model, data).outputs["scores"].tolist() == [[0, 1], [1, 0], [1, 0]]
    limits = "input_ids:1x4,attention_mask:1x4"
    more = ("--calib", data, "--tokenizer", tmp_path, "--max-shapes", limits)
    assert call(capsys, "build --device reference", model, "-o", engine, *more).status == 0
    assert read_engine_file(engine).metadata.task is None
    assert [each.metrics["top1"] for each in halfstep.eval(model, engine, data=data).engines] == [100, 100]
    assert "there is no tokenizer.json with" in call(capsys, "eval", engine, "--data", data).err


def test_a_users_own_preprocess_reads_text_files_itself(task, tmp_path):
    onnx.save(sentiment_model(), tmp_path / "model.onnx")
    code = f"def read(path): return {{'input_ids': [[{BAD}]], 'attention_mask': [[1]]}}"
    own = f"{written(tmp_path / 'own.py', code)}:read"
    result = halfstep.run(tmp_path / "model.onnx", written(tmp_path / "a.txt", "good\ngood\n"), task=own)
    assert result.outputs["scores"].tolist() == [[1, 0]]
