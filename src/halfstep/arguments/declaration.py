"""How an option is declared, and how declarations become a function's keywords."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin

from halfstep.arguments.checks import claim_output
from halfstep.errors import UsageError

_Options = TypeVar("_Options")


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


def options_of(function: Callable[..., object]) -> type:
    """The TypedDict in a function's `**options: Unpack[...]`."""
    return get_args(function.__annotations__["options"])[0]


def full_signature(function: Callable[..., object]) -> Signature:
    """With `**options` written out as keywords."""
    written = signature(function)
    *named, _ = written.parameters.values()
    return written.replace(parameters=[*named, *keywords_of(options_of(function)).values()])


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
