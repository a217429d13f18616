"""LLVM, which is imported only when a kernel is not in the cache. It takes 50 MB and a tenth of a second."""

from functools import cache

import llvmlite.binding as llvm

from halfstep.backends.cpu.codegen.code import Code
from halfstep.backends.cpu.codegen.elf_loader import keep_forever
from halfstep.backends.cpu.isa import Isa


def object_code(code: Code) -> bytes:
    return target_machine(code.isa).emit_object(optimized(code))


def library_code(code: Code) -> bytes:
    return target_machine(code.isa, is_for_library=True).emit_object(optimized(code))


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
def target_machine(isa: Isa, is_for_library: bool = False) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = llvm.Target.from_triple(isa.triple)
    if is_for_library:
        return target.create_target_machine(isa.cpu, features, 2, "pic", "small")
    # The large code model, as the linker may put an object's constants any distance from its code.
    return target.create_target_machine(isa.cpu, features, 2, "static", "large", jit=True)


@cache
def _linker() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=False)
    keep_forever(linker)
    return linker


def link(machine_code: bytes, name: str) -> int:
    """The function's address, on any system that LLVM knows."""
    linker = _linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    linker.finalize_object()
    return linker.get_function_address(name)
