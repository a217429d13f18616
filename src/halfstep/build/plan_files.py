"""Plans as files, which a user may save, edit and build from."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from halfstep.arguments.hub import local_model
from halfstep.arguments.options import BuildOptions
from halfstep.errors import UsageError
from halfstep.files import write_text
from halfstep.overwrites import FilePath
from halfstep.quantize.formats.blocked import stored_roundings
from halfstep.quantize.plan import Plan
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.quantize.planning.planner import make_plan
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile, read_engine_file
from halfstep.runtime.findings import refuse_invented_ranges
from halfstep.runtime.introspect import file_of
from halfstep.tasks.raw_input import without_raw_input
from halfstep.text import read_json


def given_plan(options: BuildOptions) -> Plan | None:
    if options["plan"] is None:
        return None
    plan = read_plan(options["plan"])
    if flag := clash_with(plan, options):
        raise UsageError(f"--plan already sets every precision and scale. Leave out {flag}, or edit the plan.")
    return plan


def clash_with(plan: Plan, options: BuildOptions) -> str | None:
    """An option that asks for another plan. Those that the plan was made with may be repeated."""
    clashes = {
        "--precision": options["precision"] not in ("fp32", plan.precision),
        "--calibrator": options["calibrator"] not in (None, plan.calibrator),
        "--scheme": options["scheme"] not in (None, plan.scheme),
    }
    return next((flag for flag, given in clashes.items() if given), None)


def read_plan(source: FilePath | Mapping[str, object] | Engine) -> Plan:
    """From a JSON file or its content, or from an engine."""
    if isinstance(source, Engine):
        return plan_of(file_of(source))
    if not isinstance(source, str | os.PathLike):
        return plan_from_json(source)
    if re.search(r"\.(onnx|engine)$", os.fspath(source), re.IGNORECASE):
        return plan_of(read_engine_file(local_model(source)))
    return plan_from_json(read_json(source, UsageError))


def write_plan(engine: Engine, path: FilePath | None) -> None:
    """With a line for each node and tensor, so that it is easy to edit and to compare."""
    if path is None:
        return
    sections = []
    for key, value in plan_of(file_of(engine)).to_json().items():
        if value and isinstance(value, dict):
            entries = ",\n".join(f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
            sections.append(f'  "{key}": {{\n{entries}\n  }}')
        else:
            sections.append(f'  "{key}": {json.dumps(value)}')
    write_text(path, "{\n" + ",\n".join(sections) + "\n}\n")


def plan_of(file: EngineFile) -> Plan:
    refuse_invented_ranges("The engine", file.metadata)
    if not file.metadata.plan:
        return make_plan(without_raw_input(file).graph, "fp32")
    plan = plan_from_json(file.metadata.plan)
    return replace(plan, rounded=stored_roundings(file.graph, plan)) if plan.compensated else plan
