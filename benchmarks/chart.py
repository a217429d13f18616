"""Draw the speed-ups in results of `benchmarks.cpu --json` as an SVG chart, and print them as a Markdown table."""

import argparse
import json
import math
import statistics
from html import escape
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import SMALL
from benchmarks.race import OURS, UNCAPPED
from halfstep.files import atomic_write
from halfstep.findings import counted
from halfstep.report.sentences import figure

TITLES = {
    "resnet50": "ResNet-50",
    "vit_b": "ViT-B",
    "distilbert": "DistilBERT",
    "detr": "DETR",
    "deformable_detr": "Deformable DETR",
    "yolox_nano": "YOLOX-nano",
    "ultraface_rfb_320": "UltraFace",
    "ppocr_mobile_v2_cls": "PP-OCR classifier",
    "selfie_segmentation": "Selfie segmentation",
    "mobilenetv2_qdq": "MobileNetV2, Q/DQ",
    "squeezenet_fp16": "SqueezeNet, FP16",
    "blazeface_nms": "BlazeFace with NMS",
    "silero_vad": "Silero VAD",
}
PEERS = {"ort": "ONNX Runtime", "openvino": "OpenVINO"}

_WIDTH, _LEFT, _RIGHT, _TOP = 760, 210, 690, 84
_BAR, _GAP, _HEADING = 13, 7, 30
_TICKS = (0.125, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 16)
_SHADES = ("#1b5e9e", "#6fa8d6", "#2a8a74", "#8a6bb8")
_LOSS, _INK, _FAINT = "#c2402f", "#1f2328", "#656d76"


class Line(NamedTuple):
    """What one line of the table is about. It has a row of results for each thread count."""

    machine: str
    precision: str
    model: str
    batch: int

    @property
    def title(self):
        return TITLES.get(self.model, self.model) + f", batch {self.batch}" * (self.batch > 1)


def read_results(arguments):
    """By line and thread count. A later file's row takes the place of an earlier one's."""
    results = {}
    for argument in arguments:
        label, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        content = json.loads(Path(path).read_text())
        machine = label or content["cpu"] + (f", {content['isa']}" if content["isa"] else "")
        for row in content["rows"]:
            if row["wrong"]:
                raise ValueError(f"{row['model']} gave a wrong output in {path}, so its speed means nothing")
            if "speedup" in row:
                line = Line(machine, row["precision"].upper(), row["model"], row["batch"])
                results.setdefault(line, {})[row["threads"]] = row
    if not results:
        raise ValueError("no row was timed against a peer")
    groups, models = list(dict.fromkeys(line[:2] for line in results)), list(TITLES)

    def place(line):
        return groups.index(line[:2]), line.batch, (*models, line.model).index(line.model)

    return {line: results[line] for line in sorted(results, key=place)}


def thread_counts(results):
    return sorted({threads for rows in results.values() for threads in rows})


def table_lines(results):
    counts = thread_counts(results)
    timed = [cell for threads in counts for cell in (f"Ours, {counted(threads, 'thread')}", "Speed-up")]
    lines = [["Model", "Precision", "Machine", *timed, "Faster peer"], ["---"] * (len(timed) + 4)]
    for line, rows in results.items():
        cells = [cell for threads in counts for cell in _cells(rows.get(threads))]
        peers = " and ".join(dict.fromkeys(_peer_title(row["peer"]) for row in rows.values()))
        lines.append([line.title, line.precision, line.machine, *cells, peers])
        if line.model == SMALL[-1] and (means := _small_means(results, line, counts)):
            lines.append(["The four above, geometric mean", line.precision, line.machine, *means, ""])
    return ["| " + " | ".join(cells) + " |" for cells in lines]


def _cells(row):
    if row is None:
        return ["", ""]
    speedup = "{:.2f} ({:.2f}\N{EN DASH}{:.2f})".format(row["speedup"], *row["interval"])
    return [f"{figure(row['sides'][OURS]['median_ms'])} ms", speedup]


def _peer_title(side):
    peer, _, way = side.partition("-")
    return PEERS[peer] + " in FP32" * (way == "fp32")


def _small_means(results, line, counts):
    four = [results.get(line._replace(model=name), {}) for name in SMALL]
    means = [
        f"{statistics.geometric_mean(rows[threads]['speedup'] for rows in four):.2f}"
        if all(threads in rows for rows in four)
        else ""
        for threads in counts
    ]
    return [cell for mean in means for cell in ("", mean)] if any(means) else []


def svg_text(results):
    """Bars start at 1x on a logarithmic axis, so that a loss is as long as the same gain."""
    counts = thread_counts(results)
    shades = {threads: _SHADES[index % len(_SHADES)] for index, threads in enumerate(counts)}
    bounds = [bound for rows in results.values() for row in rows.values() for bound in row["interval"]]
    low, high = min(*bounds, 1) / 1.08, max(*bounds, 1.25) * 1.02

    def x(speedup):
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(speedup / low) / math.log(high / low), 1)

    parts, y, group = [], _TOP, None
    for line, rows in results.items():
        if line[:2] != group:
            group, y = line[:2], y + _HEADING
            is_alone = any(UNCAPPED in row.get("notes", ()) for row in rows.values())
            heading = f"{line.precision} on {line.machine}" + ", against OpenVINO alone" * is_alone
            parts.append(_text(16, y - 8, heading, extra='font-weight="600"'))
        parts.append(_text(28, y + _BAR * len(rows) / 2 + 3, line.title))
        for threads in sorted(rows):
            parts += _bar(rows[threads], x, y, shades[threads])
            y += _BAR
        y += _GAP

    ticks = [tick for tick in _TICKS if low <= tick <= high]
    grid = [_line(x(tick), _TOP + 8, x(tick), y, _INK if tick == 1 else "#d8dee4") for tick in ticks]
    grid += [
        _text(x(tick), row, f"{tick:g}x", _FAINT, 'text-anchor="middle"') for tick in ticks for row in (_TOP, y + 16)
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 30}"'
            f' viewBox="0 0 {_WIDTH} {y + 30}" font-family="system-ui, sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *_heading(shades),
            *grid,
            *parts,
            "</svg>\n",
        ]
    )


def _heading(shades):
    title = "Speed-up over the faster of ONNX Runtime and OpenVINO, with 95% intervals"
    yield _text(16, 26, title, extra='font-size="15" font-weight="600"')
    keys = {counted(threads, "thread"): shade for threads, shade in shades.items()} | {"Slower than the peer": _LOSS}
    for index, (label, shade) in enumerate(keys.items()):
        yield f'<rect x="{16 + 100 * index}" y="41" width="11" height="11" fill="{shade}"/>'
        yield _text(32 + 100 * index, 51, label, _FAINT)


def _bar(row, x, y, shade):
    speedup, (low, high), middle = row["speedup"], row["interval"], y + (_BAR - 2) / 2
    start, end = sorted((x(1), x(speedup)))
    colour = _LOSS if speedup < 1 else shade
    yield f'<rect x="{start}" y="{y}" width="{end - start:.1f}" height="{_BAR - 2}" fill="{colour}"/>'
    yield _line(x(low), middle, x(high), middle, _INK)
    yield from (_line(x(bound), middle - 3, x(bound), middle + 3, _INK) for bound in (low, high))
    yield _text(max(x(high), x(1)) + 6, middle + 4, f"{speedup:.2f}", _LOSS if speedup < 1 else _INK, 'font-size="11"')


def _line(x1, y1, x2, y2, colour):
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def _text(x, y, content, colour=_INK, extra=""):
    return f'<text x="{x:g}" y="{y:g}" fill="{colour}" {extra}>{escape(content)}</text>'


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", metavar="[MACHINE=]FILE", help="by default, named after the processor")
    parser.add_argument("-o", "--output", type=Path, metavar="CHART.svg")
    options = parser.parse_args()
    try:
        results = read_results(options.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.output:
        with atomic_write(options.output) as file:
            file.write(svg_text(results).encode())
    print(*table_lines(results), sep="\n")


if __name__ == "__main__":
    main()
