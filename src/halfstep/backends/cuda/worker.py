"""The compiler's process. It reads a job as JSON, and writes a line of JSON for each kernel as it is compiled.

Triton is slow to import and holds the interpreter's lock, so it is imported once here and the process is then forked.
"""

import base64
import json
import linecache
import multiprocessing
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import reduce

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import JITFunction, cache

from halfstep.backends.cuda import intrinsics

_FP8_DOT = re.compile(r"(wgmma\.mma_async\S*)\.f32\.e4m3\.e4m3([^;]*), 1, 1;")
_NEVER_FLUSHED = 1 << 30
_Edit = Callable[[str], str]


def _compile_edited(code: ASTSource, target: GPUTarget, options: dict, edits: list[_Edit]) -> CompiledKernel:
    """Triton has no way to ask for some instructions, so they are put into its PTX. This leans on its insides."""
    make_ptx = CUDABackend.make_ptx
    CUDABackend.make_ptx = lambda *arguments: reduce(lambda ptx, edit: edit(ptx), edits, make_ptx(*arguments))
    try:
        return triton.compile(code, target, options)
    finally:
        CUDABackend.make_ptx = make_ptx


def _with_int8_dots(ptx: str) -> str:
    """See `intrinsics.overlapped_int8_dot`. The integer instruction lacks the last two operands, which are signs."""
    ptx = _FP8_DOT.sub(r"\1.s32.s8.s8\2;", ptx)
    if ".s32.s8.s8" not in ptx or re.search(r"mma\S*\.f32", ptx):
        raise ValueError("its products are not the instructions that were expected")
    return ptx


def _through_l1(ptx: str) -> str:
    return ptx.replace("cp.async.cg.", "cp.async.ca.")


def define(source: str) -> JITFunction:
    """Triton reads a function's text back through `inspect`, which looks in the line cache."""
    filename = f"<kernel {hash(source)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    names: dict[str, object] = {"__name__": "kernel", "tl": tl, "hs": intrinsics}
    exec(compile(source, filename, "exec"), names)
    return triton.jit(names[source[len("def ") : source.index("(")]])


def compile_kernel(
    capability: int,
    source: str,
    parameters: list[tuple[str, int]],
    warps: int,
    stages: int,
    registers: int | None,
    through_l1: bool,
) -> CompiledKernel:
    function = define(source + "    pass\n" * through_l1)  # Or Triton's cache would give the unedited twin.
    signature = {name: type for name, (type, _) in zip(function.arg_names, parameters, strict=True)}
    hints = {(at,): [["tt.divisibility", multiple]] for at, (_, multiple) in enumerate(parameters) if multiple > 1}
    options: dict[str, object] = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    options |= {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
    target, edits = GPUTarget("cuda", capability, 32), list[_Edit]([_through_l1] * through_l1)
    if "hs.overlapped_int8_dot" in source:
        if CUDABackend(target).parse_options(options).max_num_imprecise_acc_default < _NEVER_FLUSHED:
            raise ValueError("it would add the integer sums as floats")
        edits.append(_with_int8_dots)
    return _compile_edited(ASTSource(function, signature, {}, hints), target, options, edits)


def _binary(capability: int, kernel: list) -> dict[str, object]:
    try:
        compiled = compile_kernel(capability, *kernel)
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"}
    metadata = compiled.metadata
    if metadata.global_scratch_size:
        return {"error": "it asks for scratch memory"}
    entry = compiled.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    return {
        "name": metadata.name,
        "cubin": base64.b64encode(compiled.asm["cubin"]).decode(),
        "threads": 32 * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "parameters": len(re.findall(r"\.param\b", entry)),
        "boxes": [(each["block_size"], each["swizzle"]) for each in metadata.tensordesc_meta or ()],
    }


def main() -> None:
    job = json.load(sys.stdin)
    cache.triton_key = lambda: ""  # It takes seconds to hash the compiler, for a cache that is thrown away.
    with ProcessPoolExecutor(job["processes"], multiprocessing.get_context("fork")) as pool:
        futures = {pool.submit(_binary, job["capability"], kernel): at for at, kernel in enumerate(job["kernels"])}
        try:
            for future in as_completed(futures):
                print(f"\nbinary {json.dumps([futures[future], future.result()])}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)  # Nobody is listening if the caller was killed.


if __name__ == "__main__":
    main()
