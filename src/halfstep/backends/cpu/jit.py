"""Compiles kernels, keeps their object code in the cache folder, and loads it.

Loaded code is never freed: a worker thread may be inside it at any time, even while the interpreter exits.
"""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

import halfstep
from halfstep.backends.cpu.code import Code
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
            name = "halfstep_" + hashlib.sha256(f"{_generator_version()}{key!r}".encode()).hexdigest()[:32]
            address = _addresses[key] = _linker().get_function_address(name) or _load(name, build)
    return address


def _load(name: str, build: Callable[[str], Code]) -> int:
    path = cache_folder() / "code" / f"{name}.o"
    machine_code = read_entry(path)  # A damaged object would crash the linker.
    if machine_code is None:
        code = build(name)
        machine_code = target_machine(code.isa).emit_object(optimized(code))
        write_entry(path, machine_code)
    linker = _linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    linker.finalize_object()
    return linker.get_function_address(name)


def optimized(code: Code) -> llvm.ModuleRef:
    """Kernels come vectorised and unrolled, so LLVM need only tidy up."""
    module = llvm.parse_assembly(code.finish())
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(target_machine(code.isa), llvm.create_pipeline_tuning_options(1)))
    return module


@cache
def target_machine(isa: Isa) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    # The large code model, as the linker may put an object's constants any distance from its code.
    return llvm.Target.from_triple(isa.triple).create_target_machine(isa.cpu, features, 2, "static", "large", jit=True)


@cache
def _linker() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=False)
    keep_forever(linker)
    return linker


def keep_forever(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@cache
def _generator_version() -> str:
    """Changes whenever the code that generates kernels does."""
    digest = hashlib.sha256(f"{halfstep.__version__} {llvmlite.__version__}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
