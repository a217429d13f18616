"""`outputs` cuts an ONNX model."""

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.errors import ModelError, UsageError
from tests.models import Net

X = np.float32([[-1, 2, -3]])


def with_unknown_tail():
    net = Net()
    features = net.Relu(net.input("x", ["batch", 3]), name="stem", outputs=["features"])
    scores = net.Neg(features, outputs=["scores"])
    return net.model(net.Decode(scores, net.input("limit", [1]), domain="com.example"))


def test_what_is_cut_away_is_not_refused_and_its_inputs_go(tmp_path):
    onnx.save(model := with_unknown_tail(), path := tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="Decode"):
        halfstep.load(model)
    for read, source in ((halfstep.load, model), (halfstep.build, path)):
        engine = read(source, outputs="scores,features", device="reference")
        assert [spec.name for spec in engine.inputs] == ["x"]
        assert {name: y.tolist() for name, y in engine.run({"x": X}).items()} == {
            "scores": [[0, -2, 0]],
            "features": [[0, 2, 0]],
        }


@pytest.mark.parametrize(("name", "message"), [("featurs", "lacks. It has 'features'"), ("stem", "a node.*'features'")])
def test_a_wrong_name_gets_the_near_ones(name, message):
    with pytest.raises(UsageError, match=message):
        halfstep.load(with_unknown_tail(), outputs=name)


def test_an_engine_is_not_cut_but_may_stand_beside_its_model(tmp_path):
    engine = halfstep.build(with_unknown_tail(), outputs="scores", device="reference")
    engine.save(path := tmp_path / "engine.onnx")
    halfstep.diff(with_unknown_tail(), path, outputs="scores", data={"x": X}, device="reference")
    for source in (engine, path):
        with pytest.raises(UsageError, match="cannot cut an engine"):
            halfstep.inspect(source, outputs="features")
