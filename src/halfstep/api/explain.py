import os
from typing import Unpack

from halfstep.arguments.declaration import command
from halfstep.arguments.options import ExplainOptions
from halfstep.errors import UsageError
from halfstep.findings import ranked
from halfstep.overwrites import FilePath
from halfstep.results import ExplainResult
from halfstep.tensorrt.logs.figures import figures_of
from halfstep.tensorrt.logs.findings import explain_runs
from halfstep.tensorrt.logs.reader import read_runs


@command
def explain(*files: FilePath, **options: Unpack[ExplainOptions]) -> ExplainResult:
    """Say what TensorRT's logs and exports show, and judge each run against the first. It needs no GPU."""
    if not files:
        raise UsageError("No file was given. Give a log, an export of trtexec, or a list of times.")
    runs = read_runs([os.fspath(file) for file in files])
    comparisons, findings = explain_runs(runs)
    result = ExplainResult(runs=tuple(map(figures_of, runs)), comparisons=tuple(comparisons), findings=ranked(findings))
    if options["report"] is not None:
        from halfstep.report.html import write_report

        write_report(result, options["report"])
    return result
