"""Runs the CPU backend's Arm code under QEMU, while the Python around it runs here.

The guest is a loop that calls whatever function a shared block of memory names. Kernels and the layer loop are compiled
as they would be on Arm, and linked into that block. For a native call, each array that its words point into is copied
in, and copied back if it changed. Pointers are recognised by their values, so no kernel's arguments are known here.
"""

import gc
import mmap
import shutil
import subprocess
import sys
from bisect import bisect_right
from ctypes import c_char
from operator import itemgetter
from pathlib import Path
from types import FunctionType, ModuleType

import llvmlite.binding as llvm
import numpy as np
from numpy.lib.array_utils import byte_bounds

from halfstep.backends import executor
from halfstep.backends.cpu.codegen import compiler, jit
from halfstep.backends.cpu.isa import AT_HWCAP, arm_isas, portable
from halfstep.backends.cpu.runtime import call, launch_table, layer_loop, program

TRIPLE = "aarch64-unknown-linux-gnu"
C_LIBRARY = ("memcpy", "memmove", "memset", "sinf", "cosf", "sched_yield")
_ROOT, _QEMU, _LINKER = Path("/usr/aarch64-linux-gnu"), "qemu-aarch64", "aarch64-linux-gnu-ld"
IS_INSTALLED = bool(shutil.which(_QEMU) and shutil.which(_LINKER)) and (_ROOT / "lib/libm.so.6").exists()

# The shared block: calls and small objects, then code, then the arrays of one native call.
_BASE, _CODE, _DATA, _SIZE = 1 << 37, 1 << 20, 64 << 20, 512 << 20
_PAGE = 4096
_MOST_BEFORE = 1 << 20
"""A window's origin may lie before its tensor, where the padding would be."""
_UNLINKED = 0x4B << 48
"""A kernel's address stands as this plus its number, so that all of a program's can be linked at once."""

# A call is the function, four arguments, and room for the result.
_GUEST = """
declare ptr @mmap(i64, i64, i32, i32, i32, i64)
declare i64 @read(i32, ptr, i64)
declare i64 @write(i32, ptr, i64)
declare ptr @dlsym(ptr, ptr)
declare void @_exit(i32)

define void @invoke(ptr %call) {
  %words = load [5 x i64], ptr %call
  %address = extractvalue [5 x i64] %words, 0
  %a = extractvalue [5 x i64] %words, 1
  %b = extractvalue [5 x i64] %words, 2
  %c = extractvalue [5 x i64] %words, 3
  %d = extractvalue [5 x i64] %words, 4
  %function = inttoptr i64 %address to ptr
  %result = call i64 %function(i64 %a, i64 %b, i64 %c, i64 %d)
  %room = getelementptr i64, ptr %call, i64 5
  store i64 %result, ptr %room
  ret void
}

define void @_start() {
  %signal = alloca i8
  %block = call ptr @mmap(i64 BASE, i64 SIZE, i32 7, i32 17, i32 FILE, i64 0)
  store [2 x ptr] [ptr @dlsym, ptr @invoke], ptr %block
  br label %answer
answer:
  call i64 @write(i32 1, ptr %signal, i64 1)
  %count = call i64 @read(i32 0, ptr %signal, i64 1)
  %more = icmp eq i64 %count, 1
  br i1 %more, label %work, label %done
work:
  call void @invoke(ptr %block)
  br label %answer
done:
  call void @_exit(i32 0)
  unreachable
}
"""


class Guest:
    """One emulated processor, named as QEMU names it. An instruction that it lacks kills it."""

    def __init__(self, processor, folder):
        self._folder, self._kernels, self._unlinked, self._addresses = folder, {}, [], {}
        self._free, self._code_end = 64, _CODE
        with (folder / "block").open("w+b") as block:
            block.truncate(_SIZE)
            self._memory = np.frombuffer(mmap.mmap(block.fileno(), _SIZE), np.uint8)
            self._words = self._memory.view(np.int64)
            self._process = self._start(processor, block.fileno())
        self._wait()
        dlsym, self._invoke = self._words[:2].tolist()
        names = (*C_LIBRARY, "getauxval", "pthread_create", "pthread_join")
        self._library = {name: self.call(dlsym, 0, self._place(name.encode() + b"\0")) for name in names}
        self.isas = arm_isas(TRIPLE, self.call(self._library["getauxval"], AT_HWCAP))
        loops = (build(self.isas[0], build.__name__) for build in (layer_loop.caller_loop, layer_loop.worker_loop))
        self._caller, self._worker = self._link(list(loops))

    def _start(self, processor, descriptor):
        source = _GUEST.replace("BASE", str(_BASE)).replace("SIZE", str(_SIZE)).replace("FILE", str(descriptor))
        compiler.target_machine(portable(TRIPLE))  # This registers the target.
        machine = llvm.Target.from_triple(TRIPLE).create_target_machine(reloc="pic", codemodel="small")
        (self._folder / "guest.o").write_bytes(machine.emit_object(llvm.parse_assembly(source)))
        libraries = [_ROOT / "lib" / name for name in ("libc.so.6", "libm.so.6", "ld-linux-aarch64.so.1")]
        self._run_linker("-pie", "-dynamic-linker", "/lib/ld-linux-aarch64.so.1", "guest.o", *libraries, "-o", "guest")
        command = [_QEMU, "-cpu", processor, "-L", _ROOT, "./guest"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        return subprocess.Popen(command, cwd=self._folder, pass_fds=[descriptor], **pipes)

    def close(self):
        with self._process:
            self._process.kill()

    @property
    def is_alive(self):
        return self._process.poll() is None

    def take_over(self, monkeypatch, threads=1):
        """Programs compiled from now on run here."""
        monkeypatch.setattr(launch_table, "kernel_address", self._kernel_address)
        monkeypatch.setattr(
            program, "native_loop", lambda: lambda address, team, cursor: self._run(address, threads, cursor)
        )
        monkeypatch.setattr(call, "borrow_team", lambda size: None)

    def call(self, function, *arguments):
        self._words[: 1 + len(arguments)] = function, *arguments
        self._process.stdin.write(b".")
        self._wait()
        return int(self._words[5])

    def _wait(self):
        assert self._process.stdout.read(1), f"The emulated processor stopped with status {self._process.wait()}"

    def _place(self, content):
        content = np.frombuffer(content, np.uint8)
        start, self._free = self._free, self._free + -(-len(content) // 128) * 128
        self._memory[start : start + len(content)] = content
        return _BASE + start

    def _kernel_address(self, kernel, names, isa):
        if (kernel, tuple(names), isa) not in self._kernels:
            number = self._kernels[kernel, tuple(names), isa] = _UNLINKED + len(self._kernels)
            self._unlinked.append((number, jit.kernel_code(kernel, names, isa, f"kernel_{number}")))
        return self._kernels[kernel, tuple(names), isa]

    def _link(self, codes):
        """The address of each function. A call to anything but the C library fails here."""
        files = [f"{index}.o" for index in range(len(codes))]
        for file, code in zip(files, codes, strict=True):
            (self._folder / file).write_bytes(compiler.target_machine(code.isa).emit_object(compiler.optimized(code)))
        table = " ".join(f"QUAD({next(iter(code.module.functions)).name})" for code in codes)
        library = " ".join(f"{name} = {self._library[name]};" for name in C_LIBRARY)
        sections = f".text {_BASE + self._code_end} : {{ {table} *(.text* .ltext* .rodata* .data*) }}"
        (self._folder / "script").write_text(f"{library} SECTIONS {{ {sections} /DISCARD/ : {{ *(*) }} }}")
        self._run_linker("-T", "script", "--no-warn-rwx-segments", *files, "-o", "code.elf")
        subprocess.run(
            [_LINKER.replace("-ld", "-objcopy"), "-Obinary", "code.elf", "code"], cwd=self._folder, check=True
        )
        content = np.fromfile(self._folder / "code", np.uint8)
        self._memory[:_DATA][self._code_end :][: len(content)] = content
        self._code_end += -(-len(content) // _PAGE) * _PAGE
        return content[: 8 * len(codes)].view(np.int64).tolist()

    def _run_linker(self, *arguments):
        subprocess.run([_LINKER, *arguments], cwd=self._folder, check=True)

    def _run(self, address, threads, cursor):
        if self._unlinked:
            (numbers, codes), self._unlinked = zip(*self._unlinked, strict=True), []
            self._addresses.update(zip(numbers, self._link(codes), strict=True))
        stretches, copies, end = _stretches_in_reach(), {}, _DATA

        def translated(word):
            nonlocal end
            start, stop = stretches[bisect_right(stretches, word, key=itemgetter(1))]
            if word < start - _MOST_BEFORE:
                return self._addresses.get(word, word)
            if start not in copies:
                first = end + start % _PAGE
                here = np.frombuffer((c_char * (stop - start)).from_address(start), np.uint8)
                copies[start] = here, self._memory[first : first + len(here)], _BASE + first
                copies[start][1][:], end = here, (first + len(here)) // _PAGE * _PAGE + 2 * _PAGE
            return copies[start][2] + word - start

        job = translated(address)
        words = next(iter(copies.values()))[1].view(np.int64)
        words[:] = [translated(word) for word in words.tolist()]
        cursor = self._run_job(job, threads, cursor)
        for here, there, _ in list(copies.values())[1:]:
            if not np.array_equal(here, there):
                here[:] = there
        return cursor

    def _run_job(self, job, threads, cursor):
        if threads == 1:
            return self.call(self._caller, job, 0, cursor)
        free = self._free
        team = self._place(bytes(8 * layer_loop.team_words(threads)))
        shared = self._words[(team - _BASE) // 8 :]
        shared[layer_loop.Team.SIZE], shared[layer_loop.Team.BUSY] = threads, 1
        handles = [self._place(bytes(8)) for _ in range(1, threads)]
        for thread, handle in enumerate(handles, start=1):
            work = self._place(np.array([self._worker, team, thread, 0, 0, 0]))
            assert self.call(self._library["pthread_create"], handle, 0, self._invoke, work) % 2**32 == 0
        cursor = self.call(self._caller, job, team, cursor)
        shared[layer_loop.Team.BUSY] = 0
        for handle in handles:
            self.call(self._library["pthread_join"], self._words[(handle - _BASE) // 8], 0)
        self._free = free
        return cursor


def _stretches_in_reach():
    """The bounds of all the arrays that the calling program can reach, in order, with those that overlap joined."""
    waiting, frame = [], sys._getframe()
    callers = [module.__name__ for module in (program, call, executor)]
    while frame := frame.f_back:
        waiting += frame.f_locals.values() if frame.f_globals["__name__"] in callers else ()
    seen, bounds = set(), []
    while waiting:
        thing = waiting.pop()
        if id(thing) not in seen and not isinstance(thing, type | ModuleType | FunctionType):
            seen.add(id(thing))
            if isinstance(thing, np.ndarray):
                bounds.append(byte_bounds(thing))
            else:
                waiting += gc.get_referents(thing)
    joined = [(0, 0)]
    for start, stop in sorted(bounds):
        if start < joined[-1][1]:
            start, stop = joined[-1][0], max(joined.pop()[1], stop)
        joined.append((start, stop))
    return [*joined[1:], (2**64, 2**64)]
