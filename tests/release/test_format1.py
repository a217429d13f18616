"""Files that the first release wrote. Each must open whole, and give its outputs, on any processor."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.backends.base import SCHEDULE
from tests.models import relative_error, run_onnxruntime
from tests.release import older_plans
from tests.release.fixtures import FOLDER, PROCESSOR, pretend_target, streamed
from tests.release.surface import ROOT, json_records

ENGINES = sorted(path.stem for path in FOLDER.glob("*.npz"))
FLOAT_MODEL = FOLDER / "float-model.onnx"
ERRORS = {"fp16": 2e-3, "bf16": 2e-2, "fp8": 2e-2, "int8-per-row": 1e-2}
ERRORS |= {"int8-per-row-fp16": 1e-2, "int8-per-row-bf16": 2e-2, "int4": 1e-2}
"""Where a sum in another order can tip a rounding. The others allow only FP32's own error."""
each_engine = pytest.mark.parametrize("name", ENGINES)


def path_of(name):
    return FOLDER / f"{name}.onnx"


def example_of(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return {"x": arrays["x"]}, arrays["y"]


def metadata_of(path):
    return json.loads({entry.key: entry.value for entry in onnx.load(path).metadata_props}["halfstep.metadata"])


def assert_gives_its_outputs(engine, name):
    feed, expected = example_of(name)
    assert relative_error(engine.run(feed)["y"], expected) < ERRORS.get(name, 1e-5)


def holds(new, old):
    """Whether `new` is `old` with, at most, keys added."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return new == old


def test_no_fixture_is_lost():
    assert len(ENGINES) >= 16


@each_engine
@pytest.mark.parametrize("where", ["here", "where it was built", "reference"])
def test_an_engine_gives_its_outputs(name, where, monkeypatch):
    if where == "where it was built":
        pretend_target(monkeypatch)
    device = "dla-sim" if name == "dla" else "reference" if where == "reference" else "cpu"
    assert_gives_its_outputs(halfstep.load(path_of(name), device=device, threads=1), name)


@each_engine
def test_those_outputs_are_what_the_graph_means(name):
    feed, expected = example_of(name)
    assert relative_error(run_onnxruntime(path_of(name), feed)["y"], expected) < 2e-2


@each_engine
def test_an_engine_agrees_with_its_fingerprint(name):
    result = halfstep.verify(path_of(name), device="dla-sim" if name == "dla" else "cpu", threads=1)
    assert result.passed
    assert any(PROCESSOR in check.against or "dla" in check.against for check in result.outputs)


@each_engine
def test_saving_an_engine_again_loses_nothing(name, tmp_path):
    halfstep.load(path_of(name), device="reference").save(tmp_path / "again.onnx")
    assert holds(metadata_of(tmp_path / "again.onnx"), metadata_of(path_of(name)))
    assert_gives_its_outputs(halfstep.load(tmp_path / "again.onnx", device="dla-sim" if name == "dla" else "cpu"), name)


def test_tuning_an_engine_here_keeps_its_plan_its_evidence_and_other_tactics(tmp_path):
    halfstep.build(path_of("optimized"), tmp_path / "here.onnx", threads=1)
    old, new = metadata_of(path_of("optimized")), metadata_of(tmp_path / "here.onnx")
    assert holds(new, old) and len(new["tactics"]) == 2
    assert halfstep.inspect(tmp_path / "here.onnx", threads=1).evidence["chosen"] == "int8"


def test_stored_tactics_are_used_if_they_are_still_offered(monkeypatch):
    pretend_target(monkeypatch)
    for name in ("fp32", "unknown-tactics"):
        (stored,) = metadata_of(path_of(name))["tactics"].values()
        result = halfstep.inspect(path_of(name), threads=1)
        assert SCHEDULE in stored and "untuned-target" not in [finding.code for finding in result.findings]
        assert "retired" not in [layer.tactic for layer in result.layers]


def test_stored_settings_take_effect():
    assert halfstep.load(path_of("fp32"), device="reference").inputs[0].max_shape == (4, 3, 8, 8)
    raw = halfstep.inspect(path_of("raw-input"), device="reference")
    assert raw.raw_input and raw.task["preprocessing"]["channel_order"] == "bgr"
    mixed = halfstep.inspect(path_of("int8-mixed"), device="reference")
    assert ["'head'" in layer.reason for layer in mixed.layers if "head" in layer.nodes] == [True]
    imported = halfstep.inspect(path_of("imported-ranges"), device="reference")
    assert "imported-ranges" in [finding.code for finding in imported.findings]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_an_engine_with_state_streams(device, tmp_path):
    halfstep.load(path_of("state"), device="reference").save(tmp_path / "again.onnx")
    assert holds(metadata_of(tmp_path / "again.onnx"), metadata_of(path_of("state")))
    engine = halfstep.load(path_of("state"), device=device, threads=1)
    assert relative_error(streamed(engine), np.load(FOLDER / "state.npy")) < 2e-3


def test_an_int4_engine_can_have_a_layer_widened():
    amended = halfstep.build(path_of("int4"), layer_precision="up0=fp32", device="reference")
    feed, expected = example_of("int4")
    assert 0 < relative_error(amended.run(feed)["y"], expected) < 0.02  # Its input is no longer rounded.


def test_a_stored_task_prepares_images():
    feed, _ = example_of("raw-input")
    larger = {"x": np.full((1, 20, 30, 3), 77, np.uint8)}
    scores = halfstep.run(path_of("raw-input"), larger, device="reference").outputs["y"]
    engine = halfstep.load(path_of("raw-input"), device="reference")
    np.testing.assert_array_equal(scores, engine.run({"x": np.full_like(feed["x"][:1], 77)})["y"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("int8", {"plan": FOLDER / "plan.json"}),
        ("fp8", {"plan": path_of("fp8")}),
        ("imported-ranges", {"precision": "int8", "calib_cache": FOLDER / "calibration.cache"}),
    ],
)
def test_a_plan_or_a_calibration_cache_builds_the_same_engine(name, options):
    assert_gives_its_outputs(halfstep.build(FLOAT_MODEL, device="reference", **options), name)


@pytest.mark.parametrize("name", older_plans.MIDDLES)
def test_a_plan_from_before_its_operators_were_native_builds_the_same_engine(name):
    model, plan, expected = (older_plans.FOLDER / f"{name}.{suffix}" for suffix in ("onnx", "json", "npy"))
    engine = halfstep.build(model, plan=plan, device="reference")
    assert relative_error(engine.run(older_plans.samples()[0])["y"], np.load(expected)) < 1e-4


def test_a_timing_cache_is_read_and_keeps_its_entries(tmp_path, monkeypatch):
    pretend_target(monkeypatch)
    cache = shutil.copy(FOLDER / "timing.json", tmp_path / "timing.json")
    assert_gives_its_outputs(halfstep.build(FLOAT_MODEL, shapes="x:2x3x8x8", timing_cache=cache, threads=1), "fp32")
    assert holds(json.loads(cache.read_text()), json.loads((FOLDER / "timing.json").read_text()))


def test_the_format_page_has_every_key_that_is_written(tmp_path):
    page = (ROOT / "docs/engine-format.md").read_text()
    keys = set()
    for name in ENGINES:
        halfstep.load(path_of(name), device="reference").save(tmp_path / "again.onnx")
        model, metadata = onnx.load(tmp_path / "again.onnx"), metadata_of(tmp_path / "again.onnx")
        keys |= {entry.key for owner in (model, *model.graph.node) for entry in owner.metadata_props}
        plan, task, evidence = metadata["plan"], metadata["task"] or {}, metadata["evidence"]
        tables = [metadata, plan, task, task.get("preprocessing"), metadata["dla"], evidence]
        tables += [evidence.get("imported_ranges"), *evidence["fingerprints"].values()]
        tables += [entry for key in ("nodes", "tensors", "channels") for entry in plan.get(key, {}).values()]
        keys |= {key for table in tables for key in table or ()}
    assert keys - set(re.findall(r"`([\w.]+)`", page)) <= set(json_records()["optimize"])


def test_an_engine_tells_nothing_of_the_folders_that_it_was_built_in(tmp_path):
    feed, _ = example_of("fp32")
    folder = tmp_path / "confidential"
    folder.mkdir()
    model, cache = (shutil.copy(FOLDER / name, folder) for name in ("float-model.onnx", "calibration.cache"))
    np.savez(folder / "data.npz", **feed)
    halfstep.build(model, folder / "a.onnx", precision="int8", calib_cache=cache, device="reference")
    halfstep.optimize(model, folder / "data.npz", output=folder / "b.onnx", device="reference", time_limit=1)
    assert b"confidential" not in (folder / "a.onnx").read_bytes() + (folder / "b.onnx").read_bytes()
