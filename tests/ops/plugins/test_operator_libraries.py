import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import halfstep
from halfstep.runtime.introspect import describe_layers
from tests.bodies import Body
from tests.models import Net, relative_error, run_onnxruntime
from tests.plugins import DOMAIN, convolutions, images, roll


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    path = tmp_path_factory.mktemp("library") / "libsquare.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("square.c")], check=True)
    return path


def squaring(standard=False):
    net = Net()
    x = net.Conv(net.input("x", ["batch", 3, 6, 6]), net.weight(8, 3, 3, 3), name="before")
    x = net.Mul(x, x) if standard else net.Square(x, domain=DOMAIN, name="square")
    return net.model(net.Conv(x, net.weight(8, 8, 3, 3), name="after", outputs=["y"]))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.1)])
def test_native_layers_go_on_around_its_node(library, precision, tolerance, tmp_path):
    path, options = tmp_path / "e.engine", {"plugins": [library], "threads": 1}
    halfstep.build(squaring(), path, precision=precision, calib=images(16), **options)
    engine = pickle.loads(pickle.dumps(halfstep.load(path, **options)))
    assert relative_error(engine.run(images(3))["y"], run_onnxruntime(squaring(True), images(3))["y"]) < tolerance
    layers = [(each.name, each.backend, each.precision) for each in describe_layers(engine) if not each.conversion]
    assert layers == [("before", "cpu", precision), ("square", "onnxruntime", "fp32"), ("after", "cpu", precision)]
    assert halfstep.verify(path, **options).passed
    assert halfstep.diff(squaring(), path, data=images(4), **options).samples == 4
    with pytest.raises(halfstep.ModelError, match=r"needs a plugin for com.example::Square"):
        halfstep.load(path)


def test_in_a_body_beside_a_python_plugin(library):
    net = Net()
    body = Body(net, loop=True)
    step = body.Roll(body.Square(body.input("state"), domain=DOMAIN), domain=DOMAIN)
    model, feed = net.model(net.Loop(2, None, net.input("x", [2, 8]), body=body.of(body.condition, step))), net.feed()
    (y,) = halfstep.load(model, plugins=[library, roll], device="reference").run(feed).values()
    np.testing.assert_allclose(y, np.roll(feed["x"], 2, 1) ** 4, rtol=1e-6)


def test_a_library_that_lacks_the_operator_is_refused_at_once(library):
    with pytest.raises(halfstep.ModelError, match="Nothing can run node 'roll'"):
        halfstep.load(convolutions(), plugins=[library])
