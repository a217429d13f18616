"""Compiles kernels, keeps their object code in the cache folder, and loads it.

Loaded code is never freed: a worker thread may be inside it at any time, even while the interpreter exits.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

import llvmlite

import halfstep
from halfstep.backends.cpu.codegen import elf_loader
from halfstep.backends.cpu.codegen.code import Code
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.launch import Kernel, KernelCode
from halfstep.cache import cache_folder, read_entry, write_entry

_addresses: dict[Hashable, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of a compilation.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel_address(kernel: Kernel, argument_names: Sequence[str], isa: Isa) -> int:
    return function_address(
        (kernel, tuple(argument_names), isa), lambda name: kernel_code(kernel, argument_names, isa, name)
    )


def kernel_code(kernel: Kernel, argument_names: Sequence[str], isa: Isa, name: str = "kernel") -> Code:
    code = KernelCode(isa, name, argument_names)
    kernel.emit(code)
    return code


def function_address(key: Hashable, build: Callable[[str], Code]) -> int:
    """`build` makes the function under a given name. The repr of `key` must tell it from every other."""
    address = _addresses.get(key)
    if address is None:
        with _lock:
            name = _name_for(key)
            address = _addresses[key] = _addresses.get(name) or _load(name, build)
            _addresses[name] = address
    return address


def library_function(key: Hashable, build: Callable[[str], Code]) -> tuple[str, bytes]:
    """As `function_address`, but it gives a name, and an object file for a shared library."""
    name = _name_for(("library", key))
    return name, _cached(name, lambda: _compiler().library_code(build(name)))


def _name_for(key: Hashable) -> str:
    return "halfstep_" + hashlib.sha256(f"{_generator_version()}{key!r}".encode()).hexdigest()[:32]


def _load(name: str, build: Callable[[str], Code]) -> int:
    machine_code = _cached(name, lambda: _compiler().object_code(build(name)))
    return elf_loader.load(machine_code, name) or _compiler().link(machine_code, name)


def _cached(name: str, compile_: Callable[[], bytes]) -> bytes:
    path = cache_folder() / "code" / f"{name}.o"
    machine_code = read_entry(path)  # A damaged object would crash the linker.
    if machine_code is None:
        write_entry(path, machine_code := compile_())
    return machine_code


def _compiler() -> ModuleType:
    from halfstep.backends.cpu.codegen import compiler

    return compiler


@cache
def _generator_version() -> str:
    """Changes whenever the code that generates kernels does."""
    digest = hashlib.sha256(f"{halfstep.__version__} {llvmlite.__version__}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
