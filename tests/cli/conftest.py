from functools import partial

import pytest

from tests.commands import call, write_workspace


@pytest.fixture
def halfstep(tmp_path, monkeypatch, capsys):
    """Calls the command line in a folder that holds model.onnx, other.onnx, data.npz and calib.npz."""
    write_workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("HALFSTEP_DEBUG", "1")
    return partial(call, capsys)
