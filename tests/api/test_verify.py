import json

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.backends.cpu.isa import host_isas
from halfstep.runtime.file import EngineFile, read_engine_file, write_engine_file
from halfstep.runtime.fingerprint import distance, sketch
from halfstep.runtime.introspect import file_of
from tests.commands import call
from tests.devices import LENET, chain, chain_engine, digits, lenet, noise, plant_fault
from tests.diagnose.faults import all_fp16
from tests.models import Net


def moved(tmp_path, precision, **target):
    """The result of verifying LeNet on a target, and its scores there and where it was built."""
    built = target.pop("built", None) or lenet(precision)
    built.save(tmp_path / "e.onnx")
    loaded = halfstep.load(tmp_path / "e.onnx", threads=1, **target)
    return halfstep.verify(loaded), halfstep.eval(built, loaded, data=digits(200)).comparisons[0]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("isa", ["avx2", "generic"])
def test_an_engine_tuned_for_the_best_instruction_set_verifies_and_scores_the_same_on_others(
    tmp_path, monkeypatch, precision, isa
):
    lenet(precision)
    monkeypatch.setenv("HALFSTEP_ISA", isa)
    result, comparison = moved(tmp_path, precision)
    assert result.passed and (isa in result.target or isa not in [each.name for each in host_isas()])
    assert [check.error < 0.001 for check in result.outputs] == [True, True]
    assert (comparison.difference, comparison.agreement) == (0, 100)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("home", "away"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_an_engine_moves_between_the_cpu_and_a_gpu(tmp_path, precision, home, away):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no NVIDIA card")
    built = halfstep.build(LENET, precision=precision, calib=digits(64, 1900), device=home)
    result, comparison = moved(tmp_path, precision, built=built, device=away)
    assert result.passed, result.findings
    assert result.target.startswith(away) and result.outputs[1].against.startswith(home)
    assert (comparison.difference, comparison.agreement) == (0, 100)


def test_retuning_keeps_the_plan_and_the_first_evidence(tmp_path, monkeypatch):
    original = file_of(chain_engine("int8")).metadata
    monkeypatch.setenv("HALFSTEP_ISA", "generic")
    retuned = halfstep.build(chain_engine("int8"), threads=2)
    assert file_of(retuned).metadata.plan == original.plan
    result = halfstep.verify(retuned)
    assert result.passed and not result.findings
    assert [check.against for check in result.outputs[1:]] == [*original.tactics, result.target]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_planted_fault_is_named_with_its_tactic(capsys, tmp_path, monkeypatch, precision):
    chain_engine(precision).save(tmp_path / "e.onnx")
    tactic = next(each.tactic for each in halfstep.inspect(chain_engine(precision)).layers if each.name == "conv2")
    plant_fault(monkeypatch, "conv2", tactic)
    outcome = call(capsys, "verify --threads 1 --json -", tmp_path / "e.onnx")
    assert outcome.status == 1
    assert [(each["name"], each["tactic"]) for each in outcome.json["layers"] if each["departure"]] == [
        ("conv2", tactic)
    ]
    assert [each["code"] for each in outcome.json["findings"]] == ["layer-departs", "outputs-depart"]
    assert (
        f"layer conv2 departs first, with tactic {tactic}"
        in call(capsys, "verify --threads 1", tmp_path / "e.onnx").words
    )


def test_evidence_catches_what_the_reference_shares(tmp_path):
    """As when a new release reads a model differently."""
    other = EngineFile(read_engine_file(chain(bias=False)).graph, file_of(chain_engine("fp32")).metadata)
    write_engine_file(other, tmp_path / "e.onnx")
    result = halfstep.verify(tmp_path / "e.onnx", threads=1)
    assert (result.passed, result.first_departure, result.findings[0].code) == (False, None, "outputs-depart")


def test_evidence_is_small_and_does_not_depend_on_the_users_samples():
    first, second = (file_of(halfstep.build(chain(), calib=noise(2, seed=seed), threads=1)) for seed in (0, 1))
    assert first.metadata.evidence == second.metadata.evidence
    assert len(json.dumps(first.metadata.evidence)) < 1000


def test_a_plain_model_is_held_against_the_reference_alone(capsys, tmp_path):
    onnx.save(chain(), tmp_path / "m.onnx")
    outcome = call(capsys, "verify --threads 1", tmp_path / "m.onnx")
    assert outcome.status == 0 and "no-evidence" in outcome.out


def test_other_arithmetic_and_chance_are_no_failure():
    assert halfstep.verify(chain_engine("int8"), device="dla-sim", dla_arithmetic="int16-accumulator").passed
    net = Net()
    x = net.input("x", [1, 8])
    assert halfstep.verify(halfstep.build(net.model(net.Add(x, net.RandomNormalLike(x))))).passed


def test_a_model_that_amplifies_any_rounding_is_allowed_to():
    net = Net()
    y = net.Sin(net.Mul(net.MatMul(net.input("x", [1, 16]), net.weight(16, 16)), 1000.0))
    result = halfstep.verify(halfstep.build(all_fp16(net.model(y)), device="reference"))
    assert result.passed and result.outputs[0].allowance > 30


def integers(net, *shape, name="i"):
    return net.input(name, list(shape), np.int64)


CHOOSY = {
    "reshape": lambda net, x: net.Reshape(x, integers(net, 2)),
    "reshape to more axes": lambda net, x: net.Reshape(x, integers(net, 5)),
    "one size of a reshape": lambda net, x: net.Reshape(x, net.Concat([4], integers(net, 1), axis=0)),
    "split": lambda net, x: net.Split(x, integers(net, 2), axis=2, outputs=2)[1],
    "slice": lambda net, x: net.MatMul(
        net.Slice(x, integers(net, 1), integers(net, 1, name="end"), [2]), net.weight(7, 2)
    ),
    "resize": lambda net, x: net.MatMul(net.Resize(x, None, net.input("scales", [3])), net.weight(7, 2)),
    "index of an activation": lambda net, x: net.Gather(x, integers(net, 3)),
    "index by pairs": lambda net, x: net.GatherND(x, integers(net, 3, 2)),
    "shifted token": lambda net, x: net.Add(x, net.Gather(net.weight(3, 7), net.Add(integers(net, 4), 2))),
    "code": lambda net, x: net.Gather(x, net.Where(net.Equal(integers(net), 16000), 0, 99)),
    "free size": lambda net, x: net.Reshape(net.input("y", ["batch", "length"]), [-1, 128]),
    "one free size of two": lambda net, x: net.Add(
        net.Reshape(net.input("y", ["batch", "length"]), [-1, 512]), net.Squeeze(net.input("z", [1, "n"]), [1])
    ),
}


@pytest.mark.parametrize("kind", CHOOSY)
def test_valid_inputs_are_found_for_a_choosy_model(tmp_path, kind):
    net = Net()
    model = net.model(net.Tanh(CHOOSY[kind](net, net.Neg(net.input("x", [1, 4, 7])))))
    result = halfstep.verify(halfstep.build(model, device="reference"))
    assert result.passed and [check.against for check in result.outputs] == ["layers", "reference"]
    assert not halfstep.repro(model, model, tmp_path, device="reference").found


def test_a_model_that_refuses_all_guesses_is_sent_to_its_own_data(tmp_path):
    net = Net()
    model = net.model(net.Gather(net.weight(3, 7), net.Sub(integers(net, 4), 1000)))
    with pytest.raises(halfstep.DataError, match=r"refuses every made-up input.*--check --data"):
        halfstep.verify(halfstep.build(model))
    with pytest.raises(halfstep.DataError, match="Give --data"):
        halfstep.repro(model, model, tmp_path)


def test_branches_that_no_rounding_can_flip_are_held_to_the_evidence(shared):
    result = halfstep.verify(halfstep.build(shared / "data" / "models" / "silero_vad.onnx", threads=1))
    assert result.passed and result.outputs[1].allowance == 0.1


def test_a_free_length_is_longer_than_one_token_unless_it_is_given():
    net = Net()
    model = net.model(net.Softmax(net.input("x", ["batch", "length"])))
    assert halfstep.verify(model, device="reference").shapes == {"x": (1, 16)}
    assert halfstep.verify(model, device="reference", shapes="x:1x1").shapes == {"x": (1, 1)}


def test_made_up_inputs_span_the_int8_range(monkeypatch):
    """Values below 1 would all be 0 steps here, and any fault in the products would be unseen."""
    engine = halfstep.build(chain(1, bias=False), precision="int8", calib={"x": noise(2)["x"] * 1000}, threads=1)
    plant_fault(monkeypatch, "conv0")
    assert halfstep.verify(engine).first_departure.name == "conv0"


def test_a_sketch_keeps_distances_and_sees_one_value():
    x = np.random.default_rng(0).uniform(0, 1, 100_000)
    y = x.copy()
    y[777] += 0.05 * np.linalg.norm(x)
    assert distance({"y": sketch(x, 61)}, {"y": sketch(y, 61)})[0] == pytest.approx(5, rel=0.3)
