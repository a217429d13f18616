from functools import partial

import pytest

from tests.commands import call, write_workspace


@pytest.fixture
def halfstep(tmp_path, monkeypatch, capsys):
    """Calls the command line on a machine with no GPU, in a folder that holds model.onnx, data.npz and calib.npz."""
    write_workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFSTEP_DEBUG", "1")
    monkeypatch.setattr("halfstep.tensorrt.default_device._has_gpu", lambda: False)
    return partial(call, capsys)


@pytest.fixture
def real(shared):
    """Files that TensorRT and TAO wrote."""
    return shared / "data" / "tensorrt"
