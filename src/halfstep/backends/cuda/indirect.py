"""Has kernels read from memory the arguments that change from one token to the next, so that one graph serves all.

They are the sizes that follow a cache's length, and the addresses of the caller's arrays and of whatever has such a
size. The host uploads them before each call. A kernel loads its own first, while the kernel before it is still running.
"""

from collections.abc import Container
from itertools import compress

from halfstep.backends.cuda.launch import Argument, Launch, Matrix, Parameter, Pointer
from halfstep.backends.strided import Buffer
from halfstep.layers.kinds import StatePorts

_BLOCK = "arguments"
_TYPES = {"i8": "int8", "u8": "uint8", "i16": "int16", "i32": "int32", "i64": "int64", "fp8e4nv": "float8e4nv"}
_TYPES |= {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


def with_arguments_in_memory(launch: Launch, state: StatePorts, moving: Container[Buffer]) -> Launch:
    """A TMA descriptor stays among the parameters, so its node is updated when it changes."""

    def changes(argument: Argument) -> bool:
        if isinstance(argument, Pointer):
            return argument.buffer in moving or state.varies(argument.offset) or state.varies(argument.buffer.size)
        return not isinstance(argument, Matrix) and state.varies(argument)

    if not any(moved := [*map(changes, launch.arguments)]):
        return launch
    kernel, kept = launch.kernel, [not each for each in moved]
    head, body = kernel.source.split("):\n", 1)
    start, listed = head.split("(", 1)
    names = listed.split(", ")
    loads = [
        f"    {name} = {_loaded(parameter, word)}\n"
        for word, (name, parameter) in enumerate(compress(zip(names, kernel.parameters, strict=True), moved))
    ]
    kernel = kernel._replace(
        source=f"{start}({', '.join([*compress(names, kept), _BLOCK])}):\n{''.join(loads)}{body}",
        parameters=(*compress(kernel.parameters, kept), Parameter("*i64", 8)),
    )
    direct, in_memory = (tuple(compress(launch.arguments, each)) for each in (kept, moved))
    return launch._replace(kernel=kernel, arguments=direct, in_memory=in_memory)


def _loaded(parameter: Parameter, word: int) -> str:
    """The compiler is told of it all that it was told of the parameter."""
    loaded, name = f"tl.load({_BLOCK} + {word})", parameter.type.removeprefix("*")
    if name == "fp64":
        return f"{loaded}.to(tl.float64, bitcast=True)"
    kind = f"tl.{_TYPES[name]}" if name == parameter.type else f"tl.pointer_type(tl.{_TYPES[name]})"
    return f"tl.multiple_of({loaded}.to({kind}), {parameter.multiple_of})"
