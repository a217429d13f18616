import inspect
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

import halfstep as package
from halfstep.build import pipeline
from halfstep.cli.app import _app

HEAVY = {"numpy", "onnx", "onnx_ir", "onnxruntime", "llvmlite", "scipy", "rich", "PIL", "torch"}


def interrupted_import():
    error = ImportError("initialization failed")
    error.__cause__ = KeyboardInterrupt()
    return error


def modules_after(code):
    script = f"import atexit, sys\natexit.register(lambda: print(*sys.modules, file=sys.stderr))\n{code}"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


@pytest.mark.parametrize("arguments", [[], ["--help"], ["optimize", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    assert not HEAVY & modules_after(f"from halfstep.cli import main; main({arguments})")


def test_running_an_engine_loads_no_compiler_front_end(halfstep):
    halfstep("build model.onnx -o engine.onnx")
    loaded = modules_after("from halfstep.cli import main; main('run engine.onnx --input data.npz -o o.npz'.split())")
    assert "halfstep.runtime.engine" in loaded
    assert not loaded & {"onnx_ir", "onnxruntime", "scipy", "torch"}


def test_version(halfstep):
    assert halfstep("--version").out == f"halfstep {version('halfstep')}\n"


@pytest.mark.parametrize("command", _app.registered_commands, ids=lambda each: each.callback.__name__)
def test_each_option_is_a_keyword_of_the_function_with_the_same_default(command):
    keywords = inspect.signature(getattr(package, command.callback.__name__)).parameters
    pair = ["engines"] if {"a", "b"} <= keywords.keys() else []
    for name, option in inspect.signature(command.callback).parameters.items():
        assert name in {*keywords, *pair, "json", "quiet", "verbose"}
        if name in keywords and name != "device" and option.default is not option.empty:
            assert option.default == keywords[name].default, name


@pytest.mark.parametrize(("rival", "status"), [("model.onnx", 0), ("other.onnx", 1)])
def test_a_closed_pipe_keeps_the_status_and_says_nothing(halfstep, rival, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = f"-m halfstep eval model.onnx {rival} --data data.npz --max-drop 5 --quiet --device reference"
    finished = subprocess.run([sys.executable, *command.split()], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (status, b"")


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "Interrupted."),
        (interrupted_import(), 130, "Interrupted."),
        (MemoryError(), 2, "memory"),
        (KeyError("k"), 2, "HALFSTEP_DEBUG"),
    ],
)
def test_no_traceback(halfstep, monkeypatch, error, status, message):
    def fail(*_):
        raise error

    monkeypatch.delenv("HALFSTEP_DEBUG")
    monkeypatch.setattr(pipeline, "read_engine_file", fail)
    outcome = halfstep("build model.onnx -o engine.onnx")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (status, "", 1)
    assert message in outcome.err


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_while_libraries_load_prints_one_line(module):
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, given: event == "import" and given[0] == {module!r} and signal.raise_signal(2))
from halfstep.cli import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "inspect", "model.onnx"], capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"Interrupted.\n")


def test_a_task_that_prints_does_not_spoil_the_json(halfstep, tmp_path):
    (tmp_path / "task.py").write_text("print('hello')\ndef read(path): return None")
    outcome = halfstep("eval model.onnx --data data.npz --task task.py:read --json -")
    assert (outcome.json["samples"], outcome.err) == (120, "hello\n")
