import numpy as np
import onnx
import pytest
from PIL import Image

import halfstep
from tests.commands import call, classifier, samples
from tests.tasks.helpers import answers, giving, photos

BOX = {"out": np.array([[10, 20, 30, 40, 0.9, 0], [40, 20, 60, 40, 0.1, 0]])}


def draw(source, folder, model=None, task="yolo"):
    return halfstep.run(model or giving(**BOX), source, draw=folder, task=task, device="reference")


def test_a_classifier_needs_no_task_to_give_its_classes(tmp_path):
    data = samples(5)
    written = answers(classifier(), data, tmp_path, batch=2)
    assert [(each["sample"], each["class"]) for each in written] == [(str(n), c) for n, c in enumerate(data["labels"])]


@pytest.mark.parametrize("name", ["out.npy", "out.txt", "out.json.gz"])
def test_another_suffix_is_an_error(name, tmp_path):
    with pytest.raises(halfstep.OutputError, match=r"\.npz for the outputs, or in \.json"):
        halfstep.run(classifier(), samples(1), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_nan_is_reported_and_the_file_is_still_json(tmp_path):
    data = {"x": np.full((1, 3, 8, 8), np.nan, np.float32)}
    result = halfstep.run(classifier(), data, tmp_path / "a.json", device="reference")
    assert (result.findings[0].code, "NaN" in (tmp_path / "a.json").read_text()) == ("non-finite", False)


def test_an_answer_that_json_cannot_hold_is_named(tmp_path):
    class Odd:
        def decode(self, outputs, context):
            return {1, 2}

    with pytest.raises(halfstep.DataError, match="answer for 0 cannot be written"):
        answers(classifier(), samples(1), tmp_path, task=Odd)


def test_the_command_writes_boxes_and_draws_the_confident_ones(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(giving(properties={"names": repr(["a\nb <i>\0"])}, **BOX), "model.onnx")
    photos(tmp_path / "photos/day", suffix=".bmp")
    outcome = call(capsys, "run model.onnx --task yolo --input photos -o boxes.JSON --draw drawn --device reference")
    assert "wrote 2 answers to boxes.JSON. The drawings are in drawn." in outcome.words
    before, after = (np.array(Image.open(name)) for name in ("photos/day/0007.bmp", "drawn/day/0007.bmp.png"))
    changed = (before != after).any(axis=2)
    assert changed[20:49, [20, 60]].all()
    assert not changed[20:48, 21:60].any()
    assert not changed[20:, 61:].any()


def test_a_drawing_replaces_neither_a_photo_nor_another_file(tmp_path):
    folder = photos(tmp_path / "photos")
    original = (folder / "0007.png").read_bytes()
    with pytest.raises(halfstep.OutputError, match="as an input"):
        draw(folder, folder)
    draw(folder, tmp_path / "drawn")
    draw(folder, tmp_path / "drawn")
    with pytest.raises(halfstep.OutputError, match="holds something else"):
        draw(folder, photos(tmp_path / "holiday"))
    assert (folder / "0007.png").read_bytes() == (tmp_path / "holiday/0007.png").read_bytes() == original


def test_a_users_own_boxes_are_written_and_drawn(tmp_path):
    class Own:
        def preprocess(self, path):
            return np.zeros((3, 64, 64), np.float32), 2

        def decode(self, outputs, ratio):
            return {"boxes": outputs["out"][:1, :4] * ratio, "scores": [0.5], "categories": [4]}

    written = answers(giving(**BOX), photos(tmp_path / "photos"), tmp_path, task=Own, draw=tmp_path / "drawn")
    assert written == [{"image_id": 7, "category_id": 4, "bbox": [20, 40, 40, 40], "score": 0.5}]
    assert Image.open(tmp_path / "drawn/0007.png").size == (128, 64)


def test_drawing_needs_boxes_or_masks_and_images(tmp_path):
    with pytest.raises(halfstep.UsageError, match="boxes or masks"):
        draw(photos(tmp_path / "photos"), tmp_path / "drawn", giving(out=np.zeros(5)), "imagenet")
    with pytest.raises(halfstep.UsageError, match="prepared arrays"):
        draw({"images": np.zeros((1, 3, 64, 64), np.float32)}, tmp_path / "drawn")
    assert not (tmp_path / "drawn").exists()
