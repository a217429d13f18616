"""Loads a kernel's object file on x86-64 Linux, so that an engine whose kernels are cached runs without LLVM.

In the large code model every reference is a whole address, which leaves one kind of relocation to do.
"""

import ctypes
import mmap
import struct
from typing import NamedTuple

_MAGIC, _X86_64 = b"\x7fELF\x02\x01", 62
_SYMBOLS, _RELOCATIONS = 2, 4
_IS_WRITTEN, _IS_LOADED = 1, 2
_ABSOLUTE = 1


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def load(machine_code: bytes, name: str) -> int | None:
    """The function's address, or None if the object is not of the simple kind."""
    if not machine_code.startswith(_MAGIC) or struct.unpack_from("<H", machine_code, 18) != (_X86_64,):
        return None
    start, count = struct.unpack_from("<Q12xH", machine_code, 40)
    sections = [_Section(*each) for each in struct.iter_unpack("<IIQQQQIIQQ", machine_code[start : start + 64 * count])]
    contents = [machine_code[each.offset : each.offset + each.size] for each in sections]

    image, places = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _IS_WRITTEN:
            return None
        if section.flags & _IS_LOADED:
            image += bytes(-len(image) % max(section.alignment, 1))
            places[index] = len(image)
            image += contents[index]
    memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    memory[:] = image
    base, library = ctypes.addressof(ctypes.c_char.from_buffer(memory)), ctypes.CDLL(None)

    (table,) = (index for index, section in enumerate(sections) if section.kind == _SYMBOLS)
    symbols: list[tuple[str, int | None]] = []
    for text, home, value in struct.iter_unpack("<I2xHQ8x", contents[table]):
        label = contents[sections[table].link][text:].partition(b"\0")[0].decode()
        outside = getattr(library, label, None) if label and not home else None
        symbols.append((label, base + places[home] + value if home in places else outside and _address(outside)))
    for section, content in zip(sections, contents, strict=True):
        if section.kind == _RELOCATIONS and section.info in places:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                if kind != _ABSOLUTE or (target := symbols[symbol][1]) is None:
                    return None
                struct.pack_into("<Q", memory, places[section.info] + offset, target + addend)
    if library.mprotect(ctypes.c_void_p(base), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    keep_forever(memory)
    return dict(symbols)[name]


def _address(function: object) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]


def keep_forever(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
