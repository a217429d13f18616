import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def entry_point():
    """From the project's file, as the installed metadata may be older."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = "torch_dynamo_backends"
    return EntryPoint("halfstep", project["entry-points"][group]["halfstep"], group)


@pytest.fixture
def engines(monkeypatch):
    """Those that the backend has built. They are for the quick `reference` device, unless a test gives `threads`."""
    from halfstep.dynamo import runner

    built, build = [], runner.build

    def recording(model, **options):
        is_quick = options["device"] == "cpu" and options["threads"] != 1
        built.append(build(model, **options | ({"device": "reference"} if is_quick else {})))
        return built[-1]

    monkeypatch.setattr(runner, "build", recording)
    return built


@pytest.fixture
def compiled(entry_point, engines):
    """`torch.compile` with our backend, whose warnings are errors. Gradients are off, and PyTorch has two threads."""
    import torch

    def compile_with(function, dynamic=None, **options):
        return torch.compile(function, backend=entry_point.load(), dynamic=dynamic, options=options)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Halfstep")
        yield compile_with
    torch.compiler.reset()
    torch.set_num_threads(threads)
