"""VNNI and AMX's INT8 tiles in plain vector code, so that their kernels are tested on processors that lack them."""

from dataclasses import replace

from halfstep.backends.cpu.codegen.code import Span, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels import amx, microkernel
from halfstep.layers.tensor import I8, I32, I64, U8


def emulating(isa, features, monkeypatch):
    """An instruction set in which kernels see the features, and LLVM does not."""

    class Emulated(Isa):
        def has(self, feature):
            return feature in features or super().has(feature)

    monkeypatch.setitem(microkernel._MULTIPLY_ADD, "u8s8", _dot)
    monkeypatch.setattr(amx, "on_tiles", _on_tiles)
    monkeypatch.setattr(amx.AmxMicrokernel, "begin", lambda _, code: setattr(code, "tiles", code.stack(I32, 8 * 256)))
    monkeypatch.setattr(amx.AmxMicrokernel, "end", lambda _, code: None)
    return Emulated(**vars(replace(isa, name="-".join([isa.name, *features]))))


def _dot(c, a, b):
    terms = convert(a, I32) * convert(b, I32)
    return sum((terms.lanes(range(byte, a.width, 4)) for byte in range(4)), c)


def _on_tiles(code, name, registers, at=None, stride=0):
    first, *others = (code.tiles + 256 * register for register in registers)
    for row in code.range(16):
        mine, memory = first + row * 16, at and (at + row * code.value(stride, I64)).of(I32)
        if name == "tilezero":
            mine.store(code.value(0, I32), Span(16))
        elif name == "tilestored64":
            memory.store(mine.load(Span(16)))
        elif name.startswith("tileload"):
            mine.store(memory.load(Span(16)))
        else:
            assert name == "tdpbusd"
            total = Variable(mine.load(Span(16)))
            for k in code.range(16):
                a, b = others[0][row * 16 + k].spread(16), (others[1] + k * 16).load(Span(16))
                total.set(_dot(total.get(), a.bits_as(U8), b.bits_as(I8)))
            mine.store(total.get())
