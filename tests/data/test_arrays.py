import gzip
import pickle
import struct
import zipfile

import numpy as np
import pytest

from halfstep.data import arrays
from halfstep.data.dataset import run_dataset
from halfstep.errors import DataError, UsageError
from tests.data.helpers import labels_of, open_for, spec, values_of

X = np.random.default_rng(0).random((7, 3, 6, 5), np.float32)
IMAGE = [spec("x", "n", 3, 6, 5)]


def idx_bytes(array):
    return struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "saved", [X, X.astype(np.float64), X.astype(">f4"), np.asfortranarray(X), X.transpose(0, 2, 3, 1), X[:, None]]
)
def test_arrays_as_people_save_them(tmp_path, monkeypatch, on_disk, save, saved):
    if on_disk:
        monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    save(tmp_path / "d.npz", labels=np.arange(7), x=saved)
    data = open_for(tmp_path / "d.npz", IMAGE)
    np.testing.assert_array_equal(values_of(data), X, strict=True)
    np.testing.assert_array_equal(values_of(data.subset([5, 1, 2]).subset([2, 0])), X[[2, 5]])
    assert labels_of(data) == list(range(7))
    assert all(batch.feed["x"].flags.c_contiguous and batch.feed["x"].flags.writeable for batch in data.batches(3))


def test_one_sample_needs_no_batch_axis(tmp_path):
    np.save(tmp_path / "d.npy", X[0])
    data = open_for(tmp_path / "d.npy", IMAGE)
    np.testing.assert_array_equal(values_of(data), X[:1])
    assert not data.labelled


def test_inputs_are_bound_by_name():
    data = open_for(
        {"b": np.ones((2, 4), np.int32), "a": np.zeros((2, 4), np.int64)},
        [spec(name, "n", 4, dtype="i8") for name in "ab"],
    )
    assert (values_of(data, "a").max(), values_of(data, "b").min()) == (0, 1)
    assert values_of(data, "b").dtype == np.int64


def test_a_fixed_batch_is_filled_and_the_filling_removed():
    data = open_for({"x": X}, [spec("x", 4, 3, 6, 5)])
    results = list(run_dataset(lambda feed: {"y": 2 * feed["x"], "anchors": np.zeros(9)}, data, batch=2))
    assert [(batch.count, len(batch.feed["x"])) for batch, _ in results] == [(4, 4), (3, 4)]
    np.testing.assert_array_equal(np.concatenate([outputs["y"] for _, outputs in results]), 2 * X)
    assert results[1][1]["anchors"].shape == (3, 9)
    assert len(data.feeds()) == 2
    assert list(data.feeds())[1].count == data.feeds()[-1].count == 3


def test_a_free_batch_is_never_filled():
    data = open_for(X, IMAGE)
    assert [len(batch.feed["x"]) for batch in data.batches(4)] == [4, 3]
    assert data.shapes == {"x": (1, 3, 6, 5)}
    with pytest.raises(UsageError, match="batch of 0"):
        next(data.batches(0))


def test_digests_follow_content_not_batching():
    data = open_for({"x": X[[0, 1, 0]]}, IMAGE)
    digests = next(data.batches(3)).digests
    assert digests[0] == digests[2] != digests[1]
    assert digests == [batch.digests[0] for batch in data.batches(1)]


def test_settings_and_recurrent_state():
    inputs = [spec("audio", "a", "b"), spec("state", 2, "c", 4), spec("rate", dtype="i8")]
    audio, states = np.ones((3, 9), np.float32), np.arange(24, dtype=np.float32).reshape(3, 2, 1, 4)
    feed = next(open_for({"audio": audio, "state": states[0], "rate": 16000}, inputs).batches(3)).feed
    assert (feed["audio"].shape, feed["state"].shape, feed["rate"].shape) == ((3, 9), (2, 3, 4), ())
    batches = list(open_for({"audio": audio, "state": states, "rate": [8, 8, 16]}, inputs).batches(3))
    assert [(batch.count, batch.feed["rate"]) for batch in batches] == [(2, 8), (1, 16)]
    np.testing.assert_array_equal(batches[1].feed["state"], states[2])


@pytest.mark.parametrize("threshold", [[0.5], 0.5, [0.5] * 7, [[0.5]] * 7])
def test_a_threshold_is_given_once_or_for_each_sample(threshold):
    data = open_for({"x": X, "limit": threshold}, [spec("x", 1, 3, 6, 5), spec("limit", 1)])
    assert values_of(data, "limit").tolist() == [0.5] * 7


def test_a_model_without_a_batch_axis():
    results = run_dataset(lambda feed: {"y": feed["x"].sum(0)}, open_for({"x": X}, [spec("x", 3, 6, 5)]))
    np.testing.assert_array_equal(np.concatenate([outputs["y"] for _, outputs in results]), X.sum(1))


def test_folder_of_feeds_with_different_shapes(tmp_path):
    for number, shape in {1: (1, 3), 2: (2, 3), 10: (5,)}.items():
        np.savez(
            tmp_path / f"{number}.npz", x=np.full(shape, number, np.float32), labels=[number] * (1 + (number == 2))
        )
    (tmp_path / "._1.npz").write_bytes(b"Finder")
    data = open_for(tmp_path, [spec("x", "n", "length")])
    assert [batch.feed["x"].shape for batch in data.batches(8)] == [(3, 3), (1, 5)]
    assert labels_of(data) == [1, 2, 2, 10]
    assert [sample.name for sample in next(data.batches(8)).samples] == ["1.npz", "2.npz[0]", "2.npz[1]"]


def test_a_generator_that_reuses_its_buffer_can_be_read_twice():
    def feeds():
        buffer = np.empty_like(X[:1])
        for row in X:
            buffer[0] = row
            yield {"x": buffer}

    data = open_for(feeds(), IMAGE)
    for _ in range(2):
        np.testing.assert_array_equal(values_of(data), X)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("dims", [(1, 6, 5), (6, 5, 1), (6, 5), (30,)])
def test_idx(tmp_path, pack, dims):
    pixels = (X[:, 0] * 255).astype(np.uint8)
    (tmp_path / "images").write_bytes(pack(idx_bytes(pixels)))
    (tmp_path / "labels").write_bytes(pack(idx_bytes(np.arange(7))))
    data = open_for(tmp_path / "images", [spec("x", 1, *dims)], labels=tmp_path / "labels")
    np.testing.assert_array_equal(values_of(data), (pixels / np.float32(255)).reshape(7, *dims))
    assert labels_of(data) == list(range(7))
    with pytest.raises(DataError, match="labels, not images"):
        open_for(tmp_path / "labels", [spec("x", 1, *dims)])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"image": X}, "no array for input 'x'; it holds 'image'"),
        ({"x": X[..., :4]}, "shape nx3x6x5, but the data holds 7x3x6x4"),
        ({"x": X.astype(np.uint8)}, "type float32, but the data holds uint8"),
        ({"x": X.astype(str)}, "type float32"),
        ({"x": X[:0]}, "empty"),
        ({"x": X, "labels": np.arange(6)}, "6 labels in the data, but 7 samples"),
        ({"x": X.astype(np.float64) * 1e300}, "cannot hold"),
        ([], "empty"),
        (iter(()), "empty"),
        ([{"x": X, "labels": np.arange(7)}, {"x": X}], "Only one of"),
        ([3], "must map input names"),
        (3, "is not data"),
    ],
)
def test_data_that_does_not_fit(source, message):
    with pytest.raises(DataError, match=message):
        values_of(open_for(source, IMAGE))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (pickle.dumps(X), "not an .npz"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x1f\x8b broken", "damaged"),
        (idx_bytes(X[:, 0])[:-1], "cut"),
    ],
    ids=range(5),
)
def test_files_that_are_not_data(tmp_path, content, message):
    (tmp_path / "d.npz").write_bytes(content)
    with pytest.raises(DataError, match=message):
        open_for(tmp_path / "d.npz", IMAGE)


def test_missing_file_empty_folder_and_pickled_array(tmp_path):
    with pytest.raises(DataError, match="empty"):
        open_for(tmp_path, IMAGE)
    with pytest.raises(DataError, match="No such file"):
        open_for(tmp_path / "d.npz", IMAGE)
    np.savez(tmp_path / "d.npz", x=np.array([X, None], object))
    with pytest.raises(DataError, match="pickled"):
        open_for(tmp_path / "d.npz", IMAGE)


def test_an_archive_past_the_expansion_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 3, 6, 5)})
    with pytest.raises(DataError, match="past the limit"):
        open_for(tmp_path / "d.npz", IMAGE)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_read_rightly_or_refused(tmp_path, save):
    path, rng = tmp_path / "d.npz", np.random.default_rng(0)
    save(path, x=X[:1])
    whole = path.read_bytes()
    for position in range(len(whole)):
        flipped = whole[:position] + bytes([whole[position] ^ 1 << rng.integers(8)]) + whole[position + 1 :]
        path.write_bytes(flipped if position % 5 else whole[:position])
        try:
            values = values_of(open_for(path, IMAGE))
        except DataError:
            continue
        np.testing.assert_array_equal(values, X[:1])
