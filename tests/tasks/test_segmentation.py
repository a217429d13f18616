import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import halfstep
from tests.models import Net
from tests.tasks.helpers import answers, codes, evaluate, giving, photos

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((12, 4, 16, 20)).astype(np.float32)
BEST = X.argmax(axis=1)
MASKS = np.where(RANDOM.random(BEST.shape) < 0.7, BEST, RANDOM.choice([0, 1, 2, 255], BEST.shape))
IS_OBJECT = np.where(RANDOM.random(BEST.shape) < 0.8, X[:, 0] > 0, X[:, 1] > 0)


def segmenter(ending=lambda net, x: net.Identity(x)):
    net = Net()
    return net.model(ending(net, net.input("x", ["batch", 4, 16, 20])))


def miou(model, masks, x=X):
    return evaluate(model, data={"x": x, "labels": masks}, task="segmentation").engines[0].metrics["miou"]


@pytest.mark.parametrize(
    "ending",
    [
        lambda net, x: net.Softmax(x, axis=1),
        lambda net, x: net.Transpose(x, perm=[0, 2, 3, 1]),
        lambda net, x: net.Cast(net.Mul(x, 1e7), to=6),
        lambda net, x: net.ArgMax(x, axis=1),
        lambda net, x: net.Cast(net.ArgMax(x, axis=1, keepdims=0), to=1),
    ],
)
def test_miou_is_scikit_learns_over_the_pixels_that_are_not_void(ending):
    expected = 100 * jaccard_score(MASKS[MASKS != 255], BEST[MASKS != 255], average="macro")
    assert miou(segmenter(ending), MASKS) == pytest.approx(expected)
    assert miou(segmenter(ending), np.where(MASKS == 255, -100, MASKS)[:, np.newaxis]) == pytest.approx(expected)


@pytest.mark.parametrize("white", [1, 255, True])
@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_one_plane_is_a_logit_or_a_probability_and_white_is_the_object(last, white):
    model = segmenter(lambda net, x: net.node(last, net.Slice(x, [0], [1], [1])))
    expected = 100 * jaccard_score(IS_OBJECT.ravel(), X[:, 0].ravel() > 0, average="macro")
    assert miou(model, IS_OBJECT * white) == pytest.approx(expected)


def test_one_plane_may_hold_only_zeros_and_ones_in_some_samples():
    flat = X.copy()
    flat[3, 0] = 1000
    indices = segmenter(lambda net, x: net.Cast(net.ArgMax(x, axis=1), to=1))
    probabilities = segmenter(lambda net, x: net.Sigmoid(net.Slice(x, [0], [1], [1])))
    for model, masks, said in ((indices, MASKS, flat.argmax(axis=1)), (probabilities, IS_OBJECT, flat[:, 0] > 0)):
        expected = 100 * jaccard_score(masks[masks != 255], said[masks != 255], average="macro")
        assert miou(model, masks, flat) == pytest.approx(expected)


def test_white_is_void_beside_ones_even_in_a_mask_that_has_none():
    masks = IS_OBJECT.astype(int)
    masks[0] *= 255
    expected = 100 * jaccard_score(masks[masks != 255], X[:, 0][masks != 255] > 0, average="macro")
    assert miou(segmenter(lambda net, x: net.Slice(x, [0], [1], [1])), masks) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (MASKS[:, :8], "sample 0. The mask is 8x20, but the image is 16x20"),
        (np.where(MASKS == 2, 4, MASKS), "has class 4, but the model's classes are 0 to 3"),
        (MASKS / 2, "not whole"),
        (np.full_like(MASKS, 255), "Every pixel"),
    ],
)
def test_masks_that_do_not_fit_are_refused(masks, message):
    with pytest.raises(halfstep.DataError, match=message):
        miou(segmenter(), masks)


def test_masks_of_other_images_prove_nothing():
    with pytest.raises(halfstep.DataError, match=r"cannot be told from guessing.*of other images"):
        evaluate(segmenter(), segmenter(), data={"x": X, "labels": MASKS[::-1]}, task="segmentation", max_drop=1)


def test_without_labels_only_a_changed_class_costs_and_nan_is_wrong():
    endings = [lambda net, x: net.Mul(x, 3.0), lambda net, x: net.Abs(x), lambda net, x: net.Sqrt(x)]
    result = evaluate(segmenter(), *map(segmenter, endings), data={"x": X}, task="segmentation", max_drop=1)
    assert [each.budget for each in result.comparisons] == ["met", "missed", "missed"]
    expected = [100, 100 * np.mean(np.abs(X).argmax(axis=1) == BEST), 100 * np.mean(X.min(axis=1) >= 0)]
    assert [each.agreement for each in result.comparisons] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "top", "left", "width"),
    [({}, 32, 32, 96), ({"letterbox": True}, 64, 32, 96), ({"crop": 64}, 32, 48, 48)],
)
def test_a_mask_is_laid_over_the_photo_however_that_was_fitted(options, top, left, width, tmp_path):
    coco = pytest.importorskip("pycocotools.mask")
    scores = np.zeros((3, 16, 16))
    scores[0], scores[2, 8:, 4:] = 0.5, 1
    scores[2, :8, 4:] = 1 if options.get("letterbox") else 0
    found = answers(giving(out=scores), photos(tmp_path / "photos"), tmp_path, task="segmentation", **options)
    (runs,) = (each["segmentation"] for each in found if each["category_id"] == 2)
    encoded = coco.frPyObjects(runs, *runs["size"])
    assert runs["size"] == [64, 128]
    assert coco.toBbox(encoded).tolist() == [left, 64 - top, width, top]


def test_masks_are_drawn_over_all_but_the_background(tmp_path):
    classes = np.zeros((64, 64), int)
    classes[:, 32:] = 5
    folder = photos(tmp_path / "photos")
    halfstep.run(giving(out=classes), folder, task="segmentation", draw=tmp_path / "drawn", device="reference")
    before, after = (np.array(Image.open(each / "0007.png")) for each in (folder, tmp_path / "drawn"))
    changed = (before != after).any(axis=2)
    assert not changed[:, :64].any()
    assert changed[:, 64:].all()


def test_with_no_task_the_outputs_are_said_to_look_like_masks_unless_they_look_like_an_image(tmp_path):
    folder = photos(tmp_path, size=(64, 64))
    models = (giving(out=np.ones((channels, 16, 16))) for channels in (21, 3))
    assert [codes(evaluate(model, model, data=folder)) for model in models] == [["no-task"], []]
