"""Each command's result as a document: the verdict, what was written, the next step, the findings and the figures."""

from dataclasses import replace
from functools import singledispatch

from halfstep.findings import PASTE, Finding
from halfstep.report.command_line import CommandLine
from halfstep.report.commands import bench, diff, eval, explain, inspect, optimize, receipts, repro, verify
from halfstep.report.document import Document, Step
from halfstep.report.next_steps import cure, next_step
from halfstep.report.selection import select
from halfstep.report.sentences import split_advice
from halfstep.results import Result

_SIDE_FILES = {"report": "the report", "save_plan": "each layer's precision and scales", "json": "this result as JSON"}


def document_of(result: Result, line: CommandLine | None = None, verbose: bool = False) -> Document:
    """Only the command `line` that gave the result holds the paths and options for a next step."""
    shown, held_back, has_passed = select(result, verbose)
    document = replace(_document(result), findings=shown, held_back=held_back, has_passed=has_passed)
    if line is None:
        return document
    step = next_step(result, line, select(result, verbose=False).shown)
    others = [f"Wrote {line.options[key]}: {content}." for key, content in _SIDE_FILES.items() if key in line.options]
    findings = [_with_whole_command(each, cure(each, result, line), step) for each in shown]
    return replace(document, written=[*document.written, *others], next_step=step, findings=findings)


def _with_whole_command(finding: Finding, cured_by: Step | None, step: Step | None) -> Finding:
    """In place of the flags that its advice ends in."""
    words, flags = split_advice(finding.advice)
    if not (flags and cured_by):
        return finding
    ending = ", as the command above does." if cured_by == step else f"{PASTE}{cured_by.commands[0]}"
    return replace(finding, advice=words.removesuffix(PASTE.rstrip()) + ending)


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
