import json
import re

import numpy as np
import pytest

from halfstep import progress
from halfstep.findings import Finding, ranked
from halfstep.report import html, terminal
from halfstep.report.document import Chart, Code, Document, Paragraph, Section, Table, Text
from halfstep.report.json import json_text
from halfstep.report.sentences import figure, points, shapes_text

HOSTILE = "[bold red]\x1b]0;title\x07\u202e:smile:\n"


def test_json_is_strict():
    content = {"a": (np.float32("nan"), float("-inf"), np.int64(3)), "b": Finding("c", HOSTILE, "")}
    parsed = json.loads(json_text(content), parse_constant=pytest.fail)
    assert (parsed["a"], parsed["b"]["message"]) == ([None, None, 3], HOSTILE)


def test_markup_and_escapes_stay_text():
    blocks = [Table(HOSTILE, ["Name"], [[HOSTILE]], footnotes=[HOSTILE]), Paragraph([HOSTILE]), Code(HOSTILE)]
    document = Document([HOSTILE], blocks, findings=[Finding("code", HOSTILE, HOSTILE, (HOSTILE,))])
    for drawn in (terminal.render(document), html.render(document, "diff")):
        assert drawn.count(r"[bold red]\x1b]0;title\x07\u202e:smile:\n") == 9


def test_each_medium_leaves_out_what_is_for_the_other():
    table = Table("Both", ["Layer", ">Wide"], [["conv", Text("12345", only="html")]])
    blocks = [Section("Panel", [table, Paragraph(["Kept", Text("Typed", only="terminal")])])]
    blocks += [Table("Long", ["Layer"], [["relu"]], only="html"), Table("Brief", ["Layer"], [["add"]], only="terminal")]
    page = html.render(Document(["Verdict"], blocks), "diff")
    text = terminal.render(Document(["Verdict"], [*blocks, Chart(pytest.fail)]))
    words = ["Both", "Kept", "Panel", "Wide", "12345", "Long", "Typed", "Brief"]
    assert [word for word in words if word in text] == ["Both", "Kept", "Typed", "Brief"]
    assert [word for word in words if f">{word}<" in page] == ["Both", "Kept", "Panel", "Wide", "12345", "Long"]


def test_a_page_sorts_figures_by_their_value():
    cells = ["-0.12 to +0.34", "0", "+2e-07", "<0.01%", "1.50x", "12,346 ms", "ruined"]
    page = html.render(Document([], [Table("", [">Value"], [[cell] for cell in cells])]), "diff")
    assert list(map(float, re.findall(r'data-order="(.*?)"', page))) == [-0.12, 0, 2e-07, 0.01, 1.5, 12346, 1e30]


def test_long_names_fold_and_figures_stay_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    table = Table("", ["Layer", ">95% interval", "Unused"], [["z" * 200, "-0.12 to +0.34"]])
    shown = terminal.render(Document([], [table]))
    assert max(map(len, shown.splitlines())) <= 80
    assert (shown.count("z"), "-0.12 to +0.34" in shown, "Unused" in shown) == (200, True, False)


def test_numbers():
    assert [figure(each) for each in (0, 0.01234, 12.34, 12345.6, 2e-7)] == ["0", "0.0123", "12.3", "12,346", "2e-07"]
    assert [points(each) for each in (0, -0.0, 0.5, -0.0004)] == ["0.00", "0.00", "+0.50", "-0.0004"]


def test_wrong_answers_come_before_slow_ones():
    findings = [Finding(code, "", "") for code in ("unstable-timing", "new", "float-fallback", "non-finite")]
    assert [each.code for each in ranked(findings)] == ["non-finite", "float-fallback", "new", "unstable-timing"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_goes_to_standard_error_only_when_shown(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("halfstep.progress._LOG_EVERY_S", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress.track("ab", "Hidden")) == ["a", "b"]
    with progress.shown():
        assert list(progress.track("ab", "[red]Counting")) == ["a", "b"]
    out, err = capsys.readouterr()
    assert (out, "[red]Counting" in err, "Hidden" in err) == ("", True, False)


def test_a_caches_many_inputs_are_named_once():
    shapes = {"ids": (1, 8), "mask": (1, 8)} | {f"past.{layer}": (1, 3, 0, 64) for layer in range(60)}
    assert shapes_text(shapes) == "ids 1x8, mask 1x8, past.0 and 59 more 1x3x0x64"
