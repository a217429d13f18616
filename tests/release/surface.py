"""Everything that is public, read from the code. `python -m tests.release.surface` adds what is new to surface.txt."""

import ast
import dataclasses
import inspect
import re
import textwrap
import typing
from pathlib import Path

import typer

import halfstep
from halfstep import results
from halfstep.api.export import FORMATS
from halfstep.arguments.options import Preprocessing, TargetOptions
from halfstep.backends.cpu.isa import arm_family, portable, x86_family
from halfstep.backends.dla.options import ARITHMETICS, CHIPS
from halfstep.cli import app
from halfstep.data import preprocessing
from halfstep.ir.graph import TensorSpec
from halfstep.measure.accuracy.classification import Classification
from halfstep.measure.accuracy.detection import Detection
from halfstep.measure.speed import benchmark
from halfstep.measure.statistics import Budget, Verdict
from halfstep.quantize.calibration.calibrators import CALIBRATORS
from halfstep.quantize.formats.table import PRECISIONS
from halfstep.quantize.plan import SCHEMES
from halfstep.runtime.target import DEVICES
from halfstep.tasks.presets import PRESETS
from halfstep.tasks.task import Scored
from halfstep.tensorrt.tao.engine import NETWORKS
from halfstep.tensorrt.trtexec import flags as trtexec

ROOT = Path(__file__).parents[2]
PROMISES = Path(__file__).with_suffix(".txt")
HEADER = """\
# What every later release must keep. `python -m tests.release.surface` adds to this list, and never removes.
# `2:output=None` is the second positional argument, with its default. `!` marks what must be given.
"""
DEFAULT_LISTED_BY_FLAG = {*TargetOptions.__annotations__, *Preprocessing.__annotations__} - {"device", "threads"}


def surface():
    """Words by heading."""
    trtexec_flags = [*trtexec._SWITCHES.split(), *trtexec._VALUED.split(), *trtexec._NOTES]
    return {
        **python_names(),
        **{f"command {name}": flags_of(command) for name, command in commands().items()},
        "command trtexec": [f"--{name}" for name in trtexec_flags],
        **{f"values of {name}": [word for word in each if word] for name, each in values().items()},
        "environment": sorted(set(re.findall(r'environ\.get\("(HALFSTEP_\w+)"', sources()))),
        "finding codes": finding_codes(),
        **{f"json {path}": keys for path, keys in json_records().items()},
    }


def values():
    """What an option takes, what a JSON key holds, and the keys of a JSON mapping."""
    scored = Classification()
    scored.add(list(range(10)), 0)
    return {
        "device": DEVICES,
        "precision": PRECISIONS,
        "scheme": SCHEMES,
        "calibrator": CALIBRATORS,
        "dla": CHIPS,
        "dla-arithmetic": ARITHMETICS,
        "task": PRESETS,
        "channel-order": preprocessing._CHOICES["channel_order"],
        "layout": preprocessing._CHOICES["layout"],
        "format": FORMATS,
        "NETWORK": NETWORKS,
        "HALFSTEP_ISA": [isa.name for isa in (portable(""), *arm_family(""), *x86_family(""))],
        "verdict": typing.get_args(Verdict),
        "budget": typing.get_args(Budget),
        "metrics": [
            *scored.values(),
            Detection.name,
            *(each.metric for each in PRESETS.values() if isinstance(each, Scored)),
        ],
        "percentiles_ms": benchmark._PERCENTILES,
    }


def python_names():
    found = {"python halfstep": ["__version__", *halfstep.__all__]}
    for name in halfstep.__all__:
        value = getattr(halfstep, name)
        if inspect.isfunction(value):
            found[f"python {name}()"] = arguments_of(value)
        elif issubclass(value, Exception):
            found[f"python {name} is a"] = [value.__base__.__name__]
        elif dataclasses.is_dataclass(value) and (fields := [each.name for each in fields_of(value, in_json=False)]):
            found[f"python {name}, besides its JSON keys"] = fields
    for kind in (halfstep.Engine, halfstep.Context):
        members = {name: value for name, value in vars(kind).items() if not name.startswith("_")}
        found[f"python {kind.__name__}"] = list(members)
        methods = {name: each for name, each in members.items() if callable(each) and arguments_of(each)}
        found |= {f"python {kind.__name__}.{name}()": arguments_of(each) for name, each in methods.items()}
    records = {"Engine.inputs[], Engine.outputs[]": TensorSpec, "Finding": halfstep.Finding}
    shown = {f"python {name}": [f.name for f in dataclasses.fields(kind) if f.repr] for name, kind in records.items()}
    return found | shown


def arguments_of(function):
    words = []
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters, 1):
        default = "!" if each.default is each.empty else f"={each.default!r}"
        if each.name in DEFAULT_LISTED_BY_FLAG and each.kind == each.KEYWORD_ONLY:
            words.append(each.name)
        elif each.kind == each.VAR_POSITIONAL:
            words.append(f"*{each.name}")
        else:
            words.append(f"{'' if each.kind == each.KEYWORD_ONLY else f'{position}:'}{each.name}{default}")
    return words


def commands():
    group = typer.main.get_command(app._app)
    return {"halfstep": group, **group.commands}


def flags_of(command):
    words = []
    for each in command.params:
        default = "!" if each.required else "" if each.default is None or each.default is False else f"={each.default}"
        flags = [flag for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")]
        words += [flag + default for flag in flags] or each.metavar.replace(" ...", "...").split()
    return words


def sources():
    return "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))


def finding_codes():
    return sorted(set(re.findall(r'\b(?:Finding|Cause|_?log\.warn)\(\s*"([a-z-]+)"', sources())))


def json_records():
    """The keys of each JSON object, by its path, such as `bench.engines[]`."""
    names, records = names_for_types(results), {}

    def visit(path, kind):
        types = typing.get_type_hints(kind, localns=names if kind.__module__ == results.__name__ else None)
        keys = [field.name for field in fields_of(kind, in_json=True)]
        records[path] = keys
        for key in keys:
            for inner in filter(dataclasses.is_dataclass, [types[key], *typing.get_args(types[key])]):
                visit(f"{path}.{key}{'[]' if typing.get_origin(types[key]) is tuple else ''}", inner)

    for name in halfstep.__all__:
        if name.endswith("Result"):
            visit(name.removesuffix("Result").lower(), getattr(halfstep, name))
    visit("build", results.BuildResult)
    return records


def fields_of(record, in_json):
    return [field for field in dataclasses.fields(record) if field.metadata.get("json", True) == in_json]


def names_for_types(module):
    """A module's names, with those that it imports only for type checkers."""
    names = dict(vars(module))
    (block,) = [node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.If)]
    exec(ast.unparse(block.body), names)
    return names


def read_promises():
    sections = (section.partition("\n") for section in PROMISES.read_text().split("\n\n")[1:])
    return {heading: words.split() for heading, _, words in sections}


def lacking(wanted, held):
    return [f"{heading}: {word}" for heading in wanted for word in wanted[heading] if word not in held.get(heading, [])]


def main():
    promised, present = read_promises() if PROMISES.exists() else {}, surface()
    wrapper = textwrap.TextWrapper(120, "    ", "    ", break_on_hyphens=False)
    sections = [
        f"{heading}\n{wrapper.fill(' '.join(dict.fromkeys(promised.get(heading, []) + present.get(heading, []))))}\n"
        for heading in present | promised
    ]
    PROMISES.write_text("\n".join([HEADER, *sections]))


if __name__ == "__main__":
    main()
