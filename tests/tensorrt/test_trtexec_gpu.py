import onnx
import pytest

import halfstep
from halfstep.tensorrt.default_device import default_device
from tests.commands import classifier

pytestmark = pytest.mark.skipif(default_device() == "cpu", reason="There is no GPU")


@pytest.mark.parametrize("transfers", [True, False])
def test_copies_and_compute_are_timed_apart(tmp_path, transfers):
    pytest.importorskip("torch")
    onnx.save(classifier(), tmp_path / "model.onnx")
    flags = ["--fp16", "--shapes=x:4x3x8x8", "--duration=0", "--infStreams=2", *["--noDataTransfers"] * (not transfers)]
    result = halfstep.trtexec(f"--onnx={tmp_path / 'model.onnx'}", *flags)
    assert (result.device, result.summary.queries) == ("cuda", 20)
    measured = {stage for stage, figures in result.summary.stages.items() if figures["max"]}
    assert measured == {"latency", "enqueue", "compute", *["h2d", "d2h"] * transfers}
