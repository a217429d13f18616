import base64
import hashlib
import json
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.diagnose.figures import Repair
from halfstep.report.candidates import how_it_was_made, optimize_verdict
from halfstep.report.sentences import figure
from tests.commands import classifier, pretend_speeds, samples
from tests.diagnose.faults import all_fp16, cancelled_offsets, chain, noise

HOSTILE = "=<script>document.title=1</script><img src=x onerror=\"document.title='2'\">\x1b[31m"
FILE = "=<img src=x onerror='document.title=3'>\"\x1b[2J.onnx"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
LOOK = """
const table = [...document.querySelectorAll("table")].find((each) => each.textContent.includes("Inherited"));
const heading = [...table.tHead.rows[0].cells].find((cell) => cell.textContent === "Own");
const cells = () => [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
const column = () => cells().filter((cell) => cell.textContent).map((cell) => Number(cell.dataset.order));
const orders = [column(), (heading.click(), column()), (heading.click(), column())];
const charts = [...document.querySelectorAll("svg")].map((svg) => svg.getBoundingClientRect().height);
const overflow = document.documentElement.scrollWidth - innerWidth;
document.body.dataset.seen = JSON.stringify({ orders, charts, overflow, title: document.title });
"""


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.attributes, self.texts = path.read_text(), [], [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append((self.lasttag, data.strip()))

    def under(self, tag):
        return [text for where, text in self.texts if where == tag and text]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Each command's result and report, for a model with hostile names."""
    folder = tmp_path_factory.mktemp("reports")
    model, data, path = cancelled_offsets(3, depth=6, prefix=HOSTILE), noise(32, seed=1), folder / FILE
    onnx.save(model, path)
    narrow = {"calib": noise(32), "scheme": "tensorrt"}
    engine = halfstep.build(model, precision="int8", threads=1, **narrow)
    with pytest.MonkeyPatch.context() as patch:
        pretend_speeds(patch, fp32=2, int8=1)
        searched = halfstep.optimize(path, data, report=folder / "optimize.html", threads=1, **narrow)
    results = {
        "optimize": searched,
        "diff": halfstep.diff(path, engine, data=data, batch=16, report=folder / "diff.html"),
        "eval": halfstep.eval(engine, path, data=data, max_drop=1, report=folder / "eval.html"),
        "bench": halfstep.bench(engine, path, rounds=6, min_speedup=1, report=folder / "bench.html"),
    }
    return {name: (result, folder / f"{name}.html") for name, result in results.items()}


@pytest.mark.parametrize("command", ["optimize", "diff", "eval", "bench"])
def test_a_report_is_self_contained_and_names_stay_text(reports, command):
    page = Parsed(reports[command][1])
    assert page.tags.count("script") == 1 and not {"img", "link", "iframe", "a"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name in ("src", "href") or name.startswith("on")]
    assert "\x1b" not in page.source and "url(" not in page.source
    assert any("<img src=x onerror=" in text for _, text in page.texts)
    assert not any(re.search(r"\b(nan|inf)\b", value or "") for _, value in page.attributes)


def test_the_verdict_comes_first_and_then_the_evidence(reports):
    result, path = reports["optimize"]
    page = Parsed(path)
    assert page.under("h1") == [optimize_verdict(result)]
    titles = [
        "Accuracy against",
        "Findings",
        "The engines that were not chosen",
        "Error by depth",
        "The worst",
        "Time by layer",
        "Layers of",
        "The samples",
    ]
    assert [found[: len(title)] for found, title in zip(page.under("h2"), titles, strict=True)] == titles
    assert page.attributes.count(("class", "spark")) == 1


def test_repairs_are_told_by_kind_and_in_no_metrics_name(reports):
    result = reports["optimize"][0]
    narrow = replace(result.candidates[1], repairs=(Repair("clipping", ("a",), 9, 7), Repair("clipping", ("b",), 7, 5)))
    assert "To lower its error, 2 tensors got a range that clips outliers." in how_it_was_made(narrow, result)


def test_a_rejected_candidate_has_its_figure_and_its_cause(reports):
    result, path = reports["optimize"]
    (line,) = (each for each in Parsed(path).under("li") if each.startswith("int8 misses the accuracy budget of 1%"))
    assert f"off by {figure(result.candidates[1].eval.divergence)}%" in line and "error comes most from" in line


@pytest.mark.parametrize("command", ["optimize", "eval"])
def test_each_mark_of_a_chart_is_at_the_figures_in_its_rows(reports, command):
    page = Parsed(reports[command][1])
    marks = re.findall(r"<circle[^>]*><title>[^<]*: ([^<:]*)</title>", page.source)[command == "optimize" :]
    cells = {each.removesuffix("%") for each in page.under("span")}
    assert marks and all(set(mark.split(", ")) <= cells for mark in marks)


def test_reports_without_layers_rivals_or_finite_numbers(tmp_path):
    path, large = tmp_path / "report.html", {"x": noise(4)["x"] * np.float32(1e5)}
    jobs = [
        lambda: halfstep.diff(chain(), chain(depth=5, prefix="other"), data=noise(4), report=path),
        lambda: halfstep.diff(chain(), chain(), data=noise(4), report=path),
        lambda: halfstep.diff(chain(), all_fp16(chain()), data=large, report=path),
        lambda: halfstep.eval(chain(), all_fp16(chain()), data=large, report=path),
        lambda: halfstep.eval(classifier(), data=samples(8), report=path),
        lambda: halfstep.eval(classifier(), classifier(seed=1), data=samples(8), report=path),
        lambda: halfstep.bench(classifier(), rounds=6, report=path),
        lambda: halfstep.optimize(classifier(), samples(8), time_limit=1e-9, report=path),
    ]
    verdicts = set()
    for job in jobs:
        job()
        page = Parsed(path)
        verdicts.update(page.under("h1"))
        assert not any(re.search(r"\b(nan|inf)\b", value or "") for _, value in page.attributes)
    assert len(verdicts) == len(jobs)


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
@pytest.mark.parametrize(("command", "width"), [("optimize", 1200), ("diff", 500)])
def test_in_a_browser_tables_sort_charts_show_and_no_name_runs(reports, tmp_path, command, width):
    digest = base64.b64encode(hashlib.sha256(LOOK.encode()).digest()).decode()
    source = reports[command][1].read_text().replace("script-src ", f"script-src 'sha256-{digest}' ")
    (tmp_path / "page.html").write_text(source.replace("</body>", f"<script>{LOOK}</script></body>"))
    flags = (
        "--headless --no-sandbox --disable-gpu --disable-background-networking --disable-component-update --dump-dom"
    )
    command_line = [CHROMIUM, *flags.split(), f"--window-size={width},900", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command_line, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(unescape(re.search(r'data-seen="([^"]*)"', dom.stdout)[1]))
    first, descending, ascending = seen["orders"]
    assert first != descending == sorted(first, reverse=True) == ascending[::-1]
    assert min(seen["charts"]) > 20
    assert (seen["title"], seen["overflow"] <= 0) == (f"Halfstep {command}", True)
