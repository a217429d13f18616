"""How an option is declared, and how a public function takes the declared options as its keywords."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cache, wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, ParamSpec, TypeVar, cast, get_args, get_origin

from halfstep import progress
from halfstep.arguments.checks import claim_output
from halfstep.errors import UsageError
from halfstep.jobs import shared_with
from halfstep.overwrites import one_command

_Options = TypeVar("_Options")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Operand:
    """A positional argument on the command line."""

    metavar: str
    help: str


@dataclass(frozen=True)
class Option:
    metavar: str | None
    help: str
    default: object = None
    _: KW_ONLY
    check: Callable[[str, Any], object] | None = None
    """Takes the flag and the value, before any long work, and raises if the value is bad."""
    flags: str = ""
    """Every spelling, if the keyword with dashes is not the only one."""
    flag_default: object = None
    """The command line's default, where Python's is None."""
    repeats: bool = False


def switch(help: str) -> Option:
    return Option(None, help, False)


def output_file(metavar: str, help: str, flags: str = "") -> Option:
    return Option(metavar, help, check=lambda flag, path: claim_output(path, flag), flags=flags)


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def declaration_of(parameter: Parameter) -> Option | Operand | None:
    return get_args(parameter.annotation)[1] if get_origin(parameter.annotation) is Annotated else None


@cache
def keywords_of(options: type) -> dict[str, Parameter]:
    """A parameter for each key of a TypedDict of options."""
    keywords = {}
    for name, annotation in options.__annotations__.items():
        keyword = Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation)
        keywords[name] = keyword.replace(default=getattr(declaration_of(keyword), "default", None))
    return keywords


def _options_of(function: Callable[..., object]) -> type:
    """The TypedDict in a function's `**options: Unpack[...]`."""
    return get_args(function.__annotations__["options"])[0]


def full_signature(function: Callable[..., object]) -> Signature:
    """With `**options` written out as keywords."""
    written = signature(function)
    *named, _ = written.parameters.values()
    return written.replace(parameters=[*named, *keywords_of(_options_of(function)).values()])


def completed(options: type[_Options], given: Mapping[str, object]) -> _Options:
    """The given options, checked, and the default of each of the others."""
    keywords = keywords_of(cast(type, options))
    if unknown := sorted(given.keys() - keywords.keys()):
        raise UsageError(f"There is no option {unknown[0]!r}. Check its spelling.")
    values = {name: given.get(name, keyword.default) for name, keyword in keywords.items()}
    for name, keyword in keywords.items():
        if isinstance(option := declaration_of(keyword), Option) and option.check:
            option.check(flag_of(name), values[name])
    return cast(_Options, values)


def command(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The function's `**options` arrive checked and complete, and its signature lists them with their defaults.

    None of its outputs may replace a file that it reads, the models that it reads get its `plugins`, and its jobs go
    to the cluster that `ray` names.
    """
    written = signature(function).parameters.values()
    named = {each.name for each in written if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        given = {name: value for name, value in keywords.items() if name not in named}
        with one_command():
            keywords.update(completed(_options_of(function), given))
            with using_plugins(keywords.get("plugins")), on_ray(cast(str | None, keywords.get("ray"))):
                return function(*arguments, **keywords)

    full = full_signature(function)
    shown = [
        each.replace(annotation=get_args(each.annotation)[0]) if declaration_of(each) else each
        for each in full.parameters.values()
    ]
    call.__signature__ = full.replace(parameters=shown)  # type: ignore[attr-defined]
    return call


@contextmanager
def using_plugins(given: object) -> Iterator[None]:
    """The imports are here as `--help` reads this module."""
    from halfstep.arguments.plugins import load_plugins
    from halfstep.ir.plugins import reading_with

    with reading_with(None if given is None else load_plugins(given)):
        yield


@contextmanager
def on_ray(address: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if address is not None:
            from halfstep.cluster.connection import connected

            with progress.step("Connecting to Ray"):
                stack.enter_context(connected(address))
                from halfstep.cluster.dispatch import Cluster

                stack.enter_context(shared_with(Cluster().run))
        yield
