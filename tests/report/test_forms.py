import json

import numpy as np
import pytest

from halfstep import progress
from halfstep.findings import Finding
from halfstep.ranking import ranked
from halfstep.report.json import json_text
from halfstep.report.sentences import figure, points
from halfstep.report.widgets import finding_block, render, table

HOSTILE = "[bold red]\x1b]0;title\x07\u202e:smile:\n"


def test_json_is_strict():
    content = {"a": (np.float32("nan"), float("-inf"), np.int64(3)), "b": Finding("c", HOSTILE, "")}
    parsed = json.loads(json_text(content), parse_constant=pytest.fail)
    assert (parsed["a"], parsed["b"]["message"]) == ([None, None, 3], HOSTILE)


def test_markup_and_escapes_stay_text():
    blocks = [table(HOSTILE, ["Name"], [[HOSTILE]]), finding_block(Finding("code", HOSTILE, HOSTILE, (HOSTILE,)))]
    assert render(blocks).count(r"[bold red]\x1b]0;title\x07\u202e:smile:\n") == 5


def test_long_names_fold_and_figures_stay_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = render([table("", ["Layer", ">95% interval", "Unused"], [["z" * 200, "-0.12 to +0.34"]])])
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
