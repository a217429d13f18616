"""Each command's result as a document: the verdict, then the figures behind it, then the findings."""

from dataclasses import replace
from functools import singledispatch

from halfstep.report.commands import bench, diff, eval, explain, inspect, optimize, receipts, repro, verify
from halfstep.report.document import Document
from halfstep.results import Result


def document_of(result: Result) -> Document:
    return replace(_document(result), findings=result.findings)


@singledispatch
def _document(result: Result) -> Document:
    raise TypeError(f"{type(result).__name__} has no report")


_document.register(bench.document)
_document.register(diff.document)
_document.register(eval.document)
_document.register(explain.document)
_document.register(inspect.document)
_document.register(inspect.build_document)
_document.register(optimize.document)
_document.register(receipts.export_document)
_document.register(receipts.run_document)
_document.register(receipts.tao_document)
_document.register(repro.document)
_document.register(verify.document)
