"""A native loop over calls of C functions, with which a GPU's driver launches a row of kernels with no Python."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial

from llvmlite import ir

from halfstep.backends.cpu.codegen.code import Code, Value, llvm_type
from halfstep.backends.cpu.codegen.jit import function_address
from halfstep.backends.cpu.isa import Isa, host_isas
from halfstep.layers.tensor import I32, I64

_MOST_ARGUMENTS = 12
"""Every function is given so many words, and ignores those past its own."""


class ForeignCall(IntEnum):
    """The words that describe one call."""

    WHEN = 0
    """The call is made unless this is zero."""
    FUNCTION = 1
    ARGUMENTS = 2


WORDS_READ = ForeignCall.ARGUMENTS + _MOST_ARGUMENTS


@cache
def call_loop() -> Callable[[int, int, int], int]:
    """run(words, the positions of calls among them, their count). It frees the GIL, as a call may wait.

    It gives 0, or the position of the call that failed in the high half and its status in the low half.
    """
    isa = host_isas()[0]
    address = function_address(("foreign calls", isa), partial(foreign_loop, isa))
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(address)


def foreign_loop(isa: Isa, name: str) -> Code:
    code = Code(isa, name, 3, has_result=True)
    words, positions = (code.pointer_at(address, I64) for address in code.parameters[:2])
    signature = ir.FunctionType(llvm_type(I32), [llvm_type(I64)] * _MOST_ARGUMENTS).as_pointer()
    for index in code.range(code.parameters[2]):
        call = words + positions[index]
        with code.when(call[ForeignCall.WHEN].compare("!=", 0)):
            function = code.builder.inttoptr(call[ForeignCall.FUNCTION].raw, signature)
            arguments = [call[at].raw for at in range(ForeignCall.ARGUMENTS, WORDS_READ)]
            status = Value(code, code.builder.call(function, arguments), I32).converted("zext", I64)
            code.return_if(status.compare("!=", 0), positions[index] << 32 | status)
    return code
