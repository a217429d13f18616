import runpy

import pytest

from tests.devices import EXAMPLES

ANSWERS = {
    "1": ["unrelated-outputs", "positions 30, 31 in batches of 32"],
    "2": ["Time by precision", "float-fallback", "mlp_"],
    "3": ["95% interval", "First call"],
    "4": ["under each arithmetic", "INT8 steps", "neither is the worse"],
    "5": ["passes on cpu", "Shrunk from 11 nodes to 1", "are random"],
}


@pytest.mark.parametrize("script", sorted((EXAMPLES / "questions").glob("[0-9]*.py")), ids=lambda path: path.stem)
def test_an_example_answers_its_question(script, capsys, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr("sys.argv", [script.name, "--small"])
    monkeypatch.setattr("halfstep.runtime.target.allowed_cores", lambda: 1)
    monkeypatch.setenv("HALFSTEP_ISA", "")
    runpy.run_path(str(script))
    printed = " ".join(capsys.readouterr().out.split())
    assert [answer for answer in ANSWERS[script.name[0]] if answer not in printed] == []


def test_the_plugin_example_rolls_its_input(capsys):
    runpy.run_path(str(EXAMPLES / "plugins" / "roll.py"), run_name="__main__")
    assert capsys.readouterr().out == "[[ 5. -1.  3.  7.]]\n"
