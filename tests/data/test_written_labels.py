import json

import numpy as np
import pytest

from halfstep.errors import DataError
from halfstep.tasks.classification import PLAIN_IMAGES, Classifier
from tests.data.helpers import labels_of, open_for, spec, write_files

INPUTS = [spec("x", "batch", 2)]
X = np.zeros((2, 2), np.float32)
CLIPS = {"clips/1-2-0.wav": "sound", "clips/1-2-1.wav": "sound"}
A, B = SAID = ['[noise] Well,  he said: "No"', "42"]


class OwnScore(Classifier):
    takes_labels_as_written = True


class OwnReader(OwnScore):
    is_user_code = True

    def preprocess(self, path, inputs, name):
        return X[:1], None


SCORE, READER = (kind("own", PLAIN_IMAGES.recipe) for kind in (OwnScore, OwnReader))
QUOTED = '"' + A.replace('"', '""') + '"'


def as_given(dataset):
    return [dataset.read(index).label for index in dataset.indices]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("text", f"1-2-1 {B}\n1-2-0 {A}\n1-2-9 Another clip\n"),
        ("windows.txt", f"1-2-0.wav\t{A} \r\n\r\nclips\\1-2-1.WAV\t{B}\r\n".encode("utf-16")),
        ("in_order.txt", f"{A}\n{B}\n"),
        ("bars.csv", f"1-2-0|{A}\n1-2-1|{B}\n"),
        ("sheet.csv", f"Clips,,\n\nfile_name,seconds,transcription\n1-2-1.wav,2,{B}\n1-2-0.wav,3,{QUOTED}\n"),
        ("voice.tsv", f"client_id\tpath\tsentence\nx\t1-2-0.wav\t{A}\nx\t1-2-1.wav\t{B}\n"),
        ("list.json", json.dumps(SAID)),
        ("map.json", json.dumps({"1-2-1": B, "1-2-0": A})),
        ("pairs.json", json.dumps([["1-2-1.wav", B], ["1-2-0.wav", A]])),
        (
            "nemo.jsonl",
            "\n".join(json.dumps({"audio_filepath": f"/clips/1-2-{n}.wav", "text": SAID[n]}) for n in (1, 0)),
        ),
        ("strings.npy", np.array(SAID)),
        ("bytes.npy", np.array(SAID, "S")),
    ],
)
def test_transcripts_arrive_as_written(name, content, tmp_path):
    write_files(tmp_path, CLIPS | {name: content})
    assert as_given(open_for(tmp_path / "clips", INPUTS, labels=tmp_path / name, task=READER)) == SAID


@pytest.mark.parametrize("files", [{"1-2.trans.txt": f"1-2-0 {A}\n1-2-1 {B}"}, {"1-2-0.txt": f"{A}\n", "1-2-1.txt": B}])
def test_transcripts_may_lie_among_the_clips(files, tmp_path):
    clips = write_files(tmp_path, CLIPS) / "clips"
    assert as_given(open_for(write_files(clips, files), INPUTS, labels=clips, task=READER)) == SAID


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "# From savetxt\n3.000000e+00\n-2.5\n", [3, -2.5]),
        ("a.txt", "1-2-0 007\n1-2-1 12\n", ["007", "12"]),
        ("a.txt", "1-2-0\n1-2-1 Yes\n", ["", "Yes"]),
        ("a.csv", "file;age;\n1-2-0.wav;3;\n1-2-1.wav;2,5;\n", [3, 2.5]),
        ("a.csv", ",label\n0,12345678901234567890\n1,1\n", [12345678901234567890, 1]),
        (
            "a.json",
            '[{"start": 1, "end": 2}, {"start": 3, "end": 4}]',
            [{"start": 1, "end": 2}, {"start": 3, "end": 4}],
        ),
        ("a.json", '["7", [1, 2]]', ["7", [1, 2]]),
        ("a.npy", np.array([3, 2.5], np.float32), [3, 2.5]),
    ],
)
def test_each_label_has_its_own_type(name, content, expected, tmp_path):
    write_files(tmp_path, CLIPS | {name: content})
    dataset = open_for(tmp_path / "clips", INPUTS, labels=tmp_path / name, task=READER)
    assert repr(as_given(dataset)) == repr(labels_of(dataset)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "1-2-0 Yes\n", r"none for 1-2-1\.wav"),
        ("a.csv", 'file,age\n1-2-0,7\n1-2-1,"1,250.25"\n', "line 3: '1,250.25' is not a plain number"),
        ("a.csv", "file,age\n1-2-0,#DIV/0!\n1-2-1,7\n", "line 2: '#DIV/0!' is not a plain number"),
        ("a.csv", "file,transcript\n1-2-0,\n1-2-1,\n", "line 2, has no label"),
        ("a.txt", "x.wav Yes\ny.wav No\n", "labels for 0 of the 2"),
        ("a.txt", "1-2-0 Yes\n1-2-1 No\n1-2-0 No\n", "twice, on lines 1 and 3"),
        ("a.csv", "file,label\n1-2-0,1\n1-2-1,\n", "line 3, has no label"),
        ("a.csv", "file,age,height\n1-2-0,1,2\n1-2-1,3,4\n", "which column"),
        ("a.txt", "Yes\nNo\nNever\n", "3 labels .* but 2 samples"),
    ],
)
def test_faulty_labels_get_a_message(name, content, message, tmp_path):
    write_files(tmp_path, CLIPS | {name: content})
    with pytest.raises(DataError, match=message):
        open_for(tmp_path / "clips", INPUTS, labels=tmp_path / name, task=READER)


def test_objects_and_arrays_are_left_alone():
    objects, one_hot = [{"answers": ["a"]}, 2.0], np.eye(2)
    assert all(map(lambda a, b: a is b, as_given(open_for(X, INPUTS, labels=objects, task=SCORE)), objects))
    np.testing.assert_array_equal(as_given(open_for({"x": X, "labels": one_hot}, INPUTS, task=SCORE)), one_hot)
    feeds = [{"x": X[:1], "labels": np.arange(3)}, {"x": X[:1], "labels": "Yes"}]
    first, second = as_given(open_for(feeds, INPUTS, task=SCORE))
    assert (first.tolist(), second) == ([0, 1, 2], "Yes")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("a.csv", "text,label\na,2.5\nb,-1\n", [2.5, -1]), ("a.jsonl", '{"text": "a", "label": "7"}', ["7"])],
)
def test_a_texts_label_column_arrives_as_written(name, content, expected, tmp_path):
    path = write_files(tmp_path, {name: content}) / name
    assert as_given(open_for(path, [spec("text", "batch", dtype="O")], labels=None, task=SCORE)) == expected


def test_a_classifiers_labels_may_be_names(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, labels=[["dog"], ["cat"]])
    feeds = [{"x": X[:1], "labels": [name]} for name in ("dog", "cat")]
    for dataset in (
        open_for(X, INPUTS, labels=["dog", "cat"]),
        open_for(X, INPUTS, labels=np.array(["dog", "cat"], object)),
        open_for(tmp_path / "a.npz", INPUTS),
        open_for(iter(feeds), INPUTS),
    ):
        assert (labels_of(dataset), dataset.classes) == ([1, 0], ("cat", "dog"))
