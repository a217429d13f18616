"""Compiles the library's C files and links them with the kernels, by the system's compiler or by Zig's."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from halfstep.errors import UsageError, how_to_install

_OLDEST_GLIBC = "2.27"  # That of JetPack 4 and Ubuntu 18.04.


def find_compiler(machine: str) -> list[str]:
    """A command that compiles for Linux on that machine. CC counts only for this one."""
    is_own = sys.platform == "linux" and platform.machine() == machine
    if is_own and (named := shlex.split(os.environ.get("CC", ""))):
        if not shutil.which(named[0]):
            raise UsageError(f"CC is {named[0]!r}, which is not a program. Unset it, or name a C compiler.")
        return named
    if path := shutil.which("cc" if is_own else f"{machine}-linux-gnu-gcc"):
        return [path]
    if find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.{_OLDEST_GLIBC}"]
    raise UsageError(f"A C library needs a C compiler for {machine}, such as Zig's. {how_to_install('c')}")


def link(compiler: Sequence[str], folder: Path, files: Sequence[str], exported: Sequence[str], library: Path) -> None:
    """`files` are in `folder`. Only the `exported` functions can be seen, so libraries never meet each other's."""
    (folder / "exported").write_text(f"{{ global: {'; '.join(exported)}; local: *; }};\n")
    options = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g0", "-fPIC", "-shared", "-pthread"]
    options += ["-Wl,--version-script=exported", f"-Wl,-soname,{library.name}", "-Wl,-z,defs"]
    options += [f"-I{folder}"]  # Zig caches objects by the command, and would reuse one made with another's headers.
    command = [*compiler, *options, *files, "-o", library.name, "-lm", "-ldl"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip()[-2000:] or f"It ended with status {done.returncode}."
        raise UsageError(f"The C compiler ({shlex.join(compiler)}) could not build the library. {cause}")
    shutil.move(folder / library.name, library)
