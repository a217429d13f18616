"""Outputs that were saved on another device, in `eval`."""

import json
from functools import cache

import numpy as np
import pytest

import halfstep
from tests.commands import call
from tests.devices import LENET, chain_engine, digits, lenet, noise

COUNT = 640


@cache
def honest(precision):
    return halfstep.run(lenet(precision), digits(COUNT), batch=32).outputs["probabilities"]


def judged(rows, count=COUNT, **options):
    saved = {"probabilities": rows} if isinstance(rows, np.ndarray) else rows
    return halfstep.eval(lenet("fp32"), saved, data=digits(count), **options)


def codes(result):
    return [finding.code for finding in result.findings]


def test_swapped_rows_are_unrelated_and_traced(capsys, tmp_path):
    rows, swapped = honest("fp16").copy(), np.random.default_rng(0).choice(COUNT, COUNT * 6 // 100, replace=False)
    rows[swapped] = rows[np.roll(swapped, 1)]
    np.savez(tmp_path / "saved.npz", probabilities=rows)
    np.savez(tmp_path / "data.npz", **digits(COUNT))
    result = call(
        capsys, "eval --json - --batch 32", LENET, tmp_path / "saved.npz", "--data", tmp_path / "data.npz"
    ).json
    assert result["findings"][0]["code"] == "unrelated-outputs" and result["comparisons"][0]["verdict"] == "worse"
    (check,) = result["saved"]
    changed = np.flatnonzero(rows.argmax(axis=1) != honest("fp16").argmax(axis=1))
    assert set(changed) <= set(check["unrelated"]) <= set(swapped)
    assert check["misplaced"] == len(check["unrelated"]) and check["near_ties"] == 0


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_honest_rounding_is_not_unrelated(precision):
    assert "unrelated-outputs" not in codes(judged(honest(precision), batch=32))
    assert "unrelated-outputs" not in codes(judged(np.rint(honest(precision) * 127) / 127, batch=32))


def test_heavy_noise_flips_near_ties_and_is_still_rounding():
    powers = honest("fp32") * np.exp(np.random.default_rng(0).normal(0, 0.7, (COUNT, 10)))
    rows = powers / powers.sum(axis=1, keepdims=True)
    assert codes(judged(rows, batch=32)) == ["rounding"]
    rows[::16] = np.roll(rows[::16], 1, axis=0)
    assert codes(judged(rows, batch=32))[0] == "unrelated-outputs"


@pytest.mark.parametrize("batch", [32, None])
def test_stale_slots_are_placed_in_their_batch_even_if_its_size_is_not_given(batch):
    rows = honest("int8").reshape(-1, 32, 10).copy()
    rows[1:, 30:] = rows[:-1, 30:].copy()
    result = judged(rows.reshape(-1, 10), batch=batch)
    assert (result.saved[0].batch, result.saved[0].batch_positions) == (32, (30, 31))
    assert "the sample 32 earlier" in result.findings[0].message


def test_the_long_tail_of_a_badly_rounded_model_is_not_unrelated():
    rng = np.random.default_rng(0)
    powers = honest("fp32") * np.exp(rng.normal(0, 1, (COUNT, 10)) * rng.exponential(0.6, (COUNT, 1)))
    assert "unrelated-outputs" not in codes(judged(powers / powers.sum(axis=1, keepdims=True), batch=32))


def test_whole_batches_and_whole_files_that_are_wrong():
    rows = honest("fp16").copy()
    rows[64:96] = 0
    assert "whole batches of 32: numbers 2." in judged(rows, batch=32).findings[0].message
    assert len(judged(np.roll(honest("fp16"), 1, axis=0), batch=32).saved[0].unrelated) > 0.85 * COUNT


def test_trtexecs_files_score_as_the_arrays_do(tmp_path):
    rows, expected = honest("fp16")[:23], judged(honest("fp16")[:23], 23).engines[1].metrics
    padded = np.concatenate([rows, rows[:1]]).reshape(12, 2, 10)
    for kind in ("json", "raw"):
        (tmp_path / kind).mkdir()
    for number, call_rows in enumerate(padded):
        record = {"name": "probabilities", "dimensions": "2x10x1x1", "values": call_rows.ravel().tolist()}
        (tmp_path / "json" / f"{number}.json").write_text(json.dumps([record]))
    rows.astype(np.float16).tofile(tmp_path / "raw" / "probabilities.output.23.10.fp16.raw")
    rows.tofile(tmp_path / "raw" / "image.input.23.1.28.28.fp32.raw")
    np.save(tmp_path / "plain.npy", rows)
    results = [judged(tmp_path / name, 23) for name in ("json", "raw", "plain.npy")]
    assert [result.engines[1].metrics for result in results] == [expected] * 3
    assert results[0].saved[0].batch == 2


@pytest.mark.parametrize("kind", ["json", "raw"])
def test_trtexecs_dimensions_show_another_layout(tmp_path, kind):
    engine, data = chain_engine("fp32"), noise(1)
    ((name, right),) = engine.run(data).items()

    def saved(values):
        sizes = list(map(str, values.shape))
        values.tofile(raw := tmp_path / ".".join([name, "output", *sizes, "fp32.raw"]))
        record = {"name": name, "dimensions": "x".join(sizes), "values": values.ravel().tolist()}
        (tmp_path / "o.json").write_text(json.dumps([record]))
        return raw if kind == "raw" else tmp_path / "o.json"

    for values in (right, right[0]):
        assert halfstep.diff(engine, saved(values), data=data).fit.best
    with pytest.raises(halfstep.DataError, match=r"1x12x12x8.*its own layout"):
        halfstep.eval(engine, saved(right.transpose(0, 2, 3, 1)), data=data)


def test_nan_as_c_prints_it(tmp_path):
    (tmp_path / "o.json").write_text('[{"name": "probabilities", "values": [-nan, nan, inf, -inf, 0, 0, 0, 0, 0, 0]}]')
    assert codes(judged(tmp_path / "o.json", 1)) == ["non-finite"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"probabilities": np.zeros((3, 10))}, "for 3 samples, and the data has 4"),
        ({"probabilities": np.zeros((10, 4))}, "in its own layout"),
        ({"probabilities": np.zeros((4, 10), np.int8)}, "INT8 scale"),
        ({"a": np.zeros((4, 10)), "b": np.zeros((4, 10))}, "no output 'probabilities'"),
    ],
)
def test_outputs_that_do_not_fit(saved, message):
    with pytest.raises(halfstep.DataError, match=message):
        judged(saved, 4)


def test_bad_files(tmp_path):
    (tmp_path / "times.json").write_text('[{"startEnqMs": 1}]')
    (tmp_path / "cut.raw").write_bytes(bytes(39))
    for name, message in (("times.json", "--exportOutput"), ("cut.raw", "cut short"), ("absent.npz", "absent.npz")):
        with pytest.raises(halfstep.DataError, match=message):
            judged(tmp_path / name, 1)
    with pytest.raises(halfstep.UsageError, match="need the model"):
        halfstep.eval(tmp_path / "cut.raw", data=digits(1))
