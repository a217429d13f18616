"""Installs Halfstep as a new user would, from a wheel and from a git URL, and runs it with no C compiler on the path.

Both take the last commit, so a file that was never added is missed here as it would be for a user.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
MOST_HELP_SECONDS = 0.3
HELP_CALLS = 11


def output_of(*command: str | Path, **options) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def build_wheel(url: str, folder: Path) -> Path:
    output_of(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, url)
    (wheel,) = folder.glob("*.whl")
    sources = output_of("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT / "src").splitlines()
    with zipfile.ZipFile(wheel) as archive:
        if missing := set(sources) - set(archive.namelist()):
            sys.exit(f"The wheel lacks {', '.join(sorted(missing))}.")
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.2f} MB, with all {len(sources)} files of src/")
    return wheel


def install(requirement: str, environment: Path) -> None:
    output_of(sys.executable, "-m", "venv", environment)
    output_of(environment / "bin/python", "-I", "-m", "pip", "install", "--quiet", requirement)


def try_out(environment: Path, home: Path) -> float:
    """Runs the README's command in an empty home, and returns the time that `--help` takes."""
    home.mkdir()
    shutil.copy(ROOT / "examples/mnist/lenet.onnx", home / "model.onnx")
    shutil.copy(ROOT / "examples/mnist/digits.npz", home / "val.npz")

    def halfstep(arguments: str) -> str:
        bare = {"PATH": str(environment / "bin"), "HOME": str(home)}
        return output_of("halfstep", *arguments.split(), cwd=home, env=bare)

    print(halfstep("--version"), end="")
    print(halfstep("optimize model.onnx --data val.npz --max-drop 1 -o model.engine.onnx --report report.html -q"))
    print(halfstep("verify model.engine.onnx -q"))
    if "<svg" not in (home / "report.html").read_text():
        sys.exit("The report has no chart.")
    walls, cpu_before = [], children_cpu_seconds()
    for _ in range(HELP_CALLS):
        start = time.perf_counter()
        halfstep("--help")
        walls.append(time.perf_counter() - start)
    print(f"--help: {median(walls):.3f} s, and {(children_cpu_seconds() - cpu_before) / HELP_CALLS:.3f} s of CPU time")
    return median(walls)


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    url = f"git+{ROOT.as_uri()}@{output_of('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    slowest = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, requirement in {"wheel": str(build_wheel(url, folder)), "git": url}.items():
            print(f"\nFrom {name}:", flush=True)
            install(requirement, folder / name)
            slowest = max(slowest, try_out(folder / name, folder / f"{name}-home"))
    if slowest > MOST_HELP_SECONDS:
        sys.exit(f"--help takes over {MOST_HELP_SECONDS} s.")


if __name__ == "__main__":
    main()
