"""Halfstep compiles ONNX models into engines, and measures that they are faster and still right."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from halfstep.errors import DataError, DeviceError, HalfstepError, ModelError, OutputError, UsageError

if TYPE_CHECKING:
    from halfstep.api.bench import bench
    from halfstep.api.build import build
    from halfstep.api.diff import diff
    from halfstep.api.eval import eval
    from halfstep.api.explain import explain
    from halfstep.api.export import export
    from halfstep.api.inspect import inspect
    from halfstep.api.load import load
    from halfstep.api.optimize import optimize
    from halfstep.api.plugin import plugin
    from halfstep.api.repro import repro
    from halfstep.api.run import run
    from halfstep.api.tao import tao
    from halfstep.api.trtexec import trtexec
    from halfstep.api.verify import verify
    from halfstep.findings import Finding
    from halfstep.results import (
        BenchResult,
        DiffResult,
        EvalResult,
        ExplainResult,
        ExportResult,
        InspectResult,
        OptimizeResult,
        ReproResult,
        RunResult,
        TaoResult,
        TrtexecResult,
        VerifyResult,
    )
    from halfstep.runtime.engine import Engine
    from halfstep.runtime.state.context import Context

__version__ = "0.1.0"

__all__ = [
    "BenchResult",
    "Context",
    "DataError",
    "DeviceError",
    "DiffResult",
    "Engine",
    "EvalResult",
    "ExplainResult",
    "ExportResult",
    "Finding",
    "HalfstepError",
    "InspectResult",
    "ModelError",
    "OptimizeResult",
    "OutputError",
    "ReproResult",
    "RunResult",
    "TaoResult",
    "TrtexecResult",
    "UsageError",
    "VerifyResult",
    "bench",
    "build",
    "diff",
    "eval",
    "explain",
    "export",
    "inspect",
    "load",
    "optimize",
    "plugin",
    "repro",
    "run",
    "tao",
    "trtexec",
    "verify",
]

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.
    # Python binds a folder to its name here when it is first imported. These two names belong to the functions.
    for _folder in ("build", "export"):
        _import_module(f"halfstep.{_folder}")
        del globals()[_folder]

    def __getattr__(name):
        """Import on first use, so that `import halfstep` loads nothing heavy."""
        if name not in __all__:
            raise AttributeError(f"module 'halfstep' has no attribute {name!r}")
        if name.endswith("Result"):
            module = "results"
        else:
            homes = {"Context": "runtime.state.context", "Engine": "runtime.engine", "Finding": "findings"}
            module = homes.get(name, f"api.{name}")
        globals()[name] = getattr(_import_module(f"halfstep.{module}"), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
