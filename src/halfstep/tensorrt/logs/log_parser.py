"""The logs of trtexec and sampleINT8, whole or in part. One log may hold several runs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from halfstep.tensorrt.logs.runs import NARROWEST_FIRST, NUMBER, PRECISION, Run, Window, as_per_cent, layer_precision
from halfstep.tensorrt.timings import Summary

_LONGEST_LINE = 20_000
_DECORATION = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\*\*|`")
_ENDLESS_NUMBER = re.compile(r"\d{60,}")
"""No figure is this long, and patterns would take hours over some."""
_STAMP = re.compile(r"\[\d\d/\d\d/\d{4}-[\d:]+\]")
_LEVEL = r"\[(?:TRT|TensorRT|[VIWEF])\]:? ?"
_QUOTING = re.compile(r"(?:\s*(?:>|[*\u2022-] ))*\s*")
_PREFIX = re.compile(rf"(?:[^&]{{0,90}}?(?:{_STAMP.pattern} ?|(?={_LEVEL})))?(?:{_LEVEL}|(?:WARNING|INFO|ERROR): )*")
_REST_OF_STATISTICS = re.compile(r"(?:min|max|mean|median|percentile|ms|[\d.e%()=,\s-])+")

_STATISTIC = re.compile(rf"(min|max|mean|median|percentile\(([\d.]+)%\))\s*[=:]?\s*({NUMBER})\s*ms")
_TENSOR_TYPE = re.compile(r"\[(\w+)\([-\d,]*\)\]|\((\w+)\[[-\d,:]*\]\)")
_STAGES = {
    "Latency": "latency",
    "Host Latency": "latency",
    "Enqueue Time": "enqueue",
    "H2D Latency": "h2d",
    "GPU Compute Time": "compute",
    "GPU Compute": "compute",
    "D2H Latency": "d2h",
}
_LONGEST_HEADING = 200

_Rule = Callable[["_Reader", re.Match[str]], None]
_RULES: list[tuple[re.Pattern[str], _Rule]] = []


class Line(NamedTuple):
    prefix: str
    """The logger's, if there is one."""
    text: str

    @property
    def is_error(self) -> bool:
        return bool(re.search(r"\[[EF]\]|ERROR: \[TRT\]|RT\] ERROR:", self.prefix))


def pasted_lines(text: str) -> list[Line]:
    """A log's lines, without the colours, quoting, prefixes and moved line breaks of terminals and forums."""
    lines: list[Line] = []
    for raw in _ENDLESS_NUMBER.sub("?", _DECORATION.sub("", text)).replace("\xa0", " ").split("\n"):
        starts = [0, *(stamp.start() for stamp in list(_STAMP.finditer(raw))[1:])]
        for start, end in zip(starts, [*starts[1:], len(raw)], strict=True):
            line = _split(raw[start:end][:_LONGEST_LINE])
            if lines and ": min =" in lines[-1].text and not line.prefix and _REST_OF_STATISTICS.fullmatch(line.text):
                lines[-1] = lines[-1]._replace(text=f"{lines[-1].text} {line.text}"[:_LONGEST_LINE])
            elif line.text:
                lines.append(line)
    return lines


def _split(raw: str) -> Line:
    raw = _QUOTING.sub("", raw, count=1)
    text = _PREFIX.sub("", raw, count=1)
    return Line(raw[: len(raw) - len(text)], text.strip())


def read_log(path: str, lines: Sequence[Line]) -> list[Run]:
    reader = _Reader(path)
    for line in lines:
        reader.read(line)
    for run in reader.runs:
        if run.window and run.metrics and not run.samples:
            run.samples = run.window.batches * min(run.window.batch_size, run.most_batch or run.window.batch_size)
    return [run for run in reader.runs if not run.is_empty]


def _on(pattern: str) -> Callable[[_Rule], _Rule]:
    """The first rule to match takes a line."""

    def register(rule: _Rule) -> _Rule:
        _RULES.append((re.compile(pattern), rule))
        return rule

    return register


class _Reader:
    def __init__(self, path: str) -> None:
        self.runs = [Run([path])]
        self._section = ""
        self._previous = ""
        self._label = ""
        self._profile_row: re.Pattern[str] | None = None

    @property
    def run(self) -> Run:
        return self.runs[-1]

    def read(self, line: Line) -> None:
        if line.is_error:
            self.run.errors.append(line.text)
        for pattern, rule in _RULES:
            if match := pattern.search(line.text):
                rule(self, match)
                break
        else:
            self._read_in_context(line)
        self._previous = line.text

    def _read_in_context(self, line: Line) -> None:
        if self._section in ("dla", "gpu"):
            self._place(line.text)
        elif self._profile_row and (row := self._profile_row.fullmatch(line.text)):
            if row["name"] == "Total":
                self._profile_row = None
            else:
                self.run.layer(row["name"]).time_ms = float(row["average"])
        elif not line.prefix and self.run.status != "cut":
            self._read_heading(line.text)

    def _read_heading(self, text: str) -> None:
        """What people write above the summaries that they paste together. A sentence about two precisions is none."""
        if "trtexec" in text and "--" in text:
            self._label = (_permitted_by(text) or [self._label])[0].upper()
        elif (named := {each.lower() for each in PRECISION.findall(text)}) and len(text) < _LONGEST_HEADING:
            self._label = min(named, key=NARROWEST_FIRST.index).upper() if len(named) == 1 or "+" in text else ""

    def _next_run_if(self, repeats: object) -> None:
        if repeats:
            self.runs.append(Run(self.run.files[:1]))
            self._section, self._profile_row = "", None
        if self._label and not self.run.label:
            self.run.label, self._label = self._label, ""

    def _summarise(self, **changes: Any) -> None:
        self.run.summary = replace(self.run.summary or Summary({}), **changes)

    @_on(r"&&&& (RUNNING|PASSED|FAILED) (\S+)(?: \[(\w+) v([\d.]+)\])?[^#]*(?:# (.*))?")
    def _banner(self, match: re.Match[str]) -> None:
        self._next_run_if(match[1] == "RUNNING" and not self.run.is_empty)
        run, command = self.run, match[5] or ""
        run.status, run.command = "cut" if match[1] == "RUNNING" else match[1].lower(), command
        run.is_trtexec_log = "trtexec" in match[2]
        run.version = run.version or (match[3] and f"{match[3]} {_version(match[4])}")
        run.wants_dla |= bool(re.search(r"--useDLACore=\d", command))
        run.several_streams |= bool(re.search(r"--(infS|s)treams=([2-9]|1\d)", command))
        run.permitted = run.permitted or _permitted_by(command)

    @_on("^Multiple inference streams are used")
    def _streams(self, match: re.Match[str]) -> None:
        self.run.several_streams = True

    @_on(r"^(Precision|Engine precision): (FP32|TF32|FP16|BF16|INT8)(\S*)")
    def _precision(self, match: re.Match[str]) -> None:
        self._next_run_if(self.run.has_speed)
        self.run.is_trtexec_log = True
        if match[1] != "Precision" or match[3] or "--loadEngine" not in self.run.command:  # Loading always says FP32.
            self.run.permitted = tuple((match[2] + match[3]).lower().split("+"))

    @_on(r"^Selected Device: (.+)")
    def _device(self, match: re.Match[str]) -> None:
        self.run.device = match[1]

    @_on(r"^(?:Created i|I)nput binding for (.+) with dimensions (\S*)")
    def _binding(self, match: re.Match[str]) -> None:
        self.run.shapes[match[1]] = match[2]

    @_on(r"^Timing trace has (\d+) queries")
    def _count(self, match: re.Match[str]) -> None:
        self._next_run_if(self.run.summary)
        self._summarise(queries=int(match[1]))

    @_on(rf"^Average over 1 runs is ({NUMBER}) ms")
    def _single_time(self, match: re.Match[str]) -> None:
        self._next_run_if(self._label and self.run.has_speed)
        self.run.times.append(float(match[1]))

    @_on(rf"^Average (?:on \d+ runs - GPU latency:|over \d+ runs is) ({NUMBER}) ms")
    def _average(self, match: re.Match[str]) -> None:
        self._next_run_if((self._label and self.run.has_speed) or (self.run.summary and self.run.summary.stages))
        self.run.averages.append(float(match[1]))

    @_on(r"^=== Performance summary ===")
    def _summary(self, match: re.Match[str]) -> None:
        self._next_run_if(self.run.summary and self.run.summary.stages)
        self.run.is_trtexec_log = True

    @_on(rf"^[Tt]hroughput: ({NUMBER}) qps")
    def _throughput(self, match: re.Match[str]) -> None:
        self._next_run_if(self.run.summary and self.run.summary.throughput is not None)
        self._summarise(throughput=float(match[1]))

    @_on(rf"^(?:Total Host Walltime|walltime): ({NUMBER}) s")
    def _walltime(self, match: re.Match[str]) -> None:
        self._summarise(walltime_s=float(match[1]))

    @_on(rf"^({'|'.join(_STAGES)})(?::|$)(.*)")
    def _stage(self, match: re.Match[str]) -> None:
        if match[2] and not re.search(rf"{NUMBER}\s*ms", match[2]):  # A verbose log also explains each.
            return
        self._next_run_if(self.run.summary and _STAGES[match[1]] in self.run.summary.stages)
        self._section = _STAGES[match[1]]
        self._add_statistics(match[2])

    @_on(rf"^(?:(?:min|max|mean|median): {NUMBER} ?ms|percentile: ({NUMBER}) ms at ([\d.]+)%)")
    def _statistic_of_version_7(self, match: re.Match[str]) -> None:
        self._section = self._section if self._section in _STAGES.values() else "latency"
        self._add_statistics(f"percentile({match[2]}%) = {match[1]} ms" if match[1] else match[0])

    def _add_statistics(self, text: str) -> None:
        found = {f"p{each[2]}" if each[2] else each[1]: float(each[3]) for each in _STATISTIC.finditer(text)}
        if not found and (lone := re.fullmatch(rf"\s*({NUMBER}) ms", text)):
            found = {"median": float(lone[1])}
        if found:
            stages = self.run.summary.stages if self.run.summary else {}
            self._summarise(stages=stages | {self._section: {**found, **stages.get(self._section, {})}})

    @_on(rf"coefficient of variance = ({NUMBER})%")
    def _variation(self, match: re.Match[str]) -> None:
        self._summarise(variation=float(match[1]))

    @_on(r"^Layer\((\w+)\): (.*?), Tactic: [^,]*, (.*)")
    def _layer(self, match: re.Match[str]) -> None:
        layer = self.run.layer(match[2])
        layer.kind = match[1]
        layer.precision = layer_precision(*(each[1] or each[2] for each in _TENSOR_TYPE.finditer(match[3])))

    @_on(r"^Name: (.*?), LayerType: (\w+), (.*)")
    def _dumped_layer(self, match: re.Match[str]) -> None:
        layer = self.run.layer(match[1])
        layer.kind = match[2]
        weights = re.findall(r'Weights: \{"Type": "(\w+)"', match[3])
        layer.precision = layer_precision(*weights, *re.findall(r"Format/Datatype: ([^}]*)", match[3]))

    @_on(r"^(Layer\s+)?Time ?\(ms\)\s+Avg\.")
    def _profile_header(self, match: re.Match[str]) -> None:
        """The name came first until 8.5, and has come last since. There is a median since 8.4."""
        times = rf"{NUMBER}\s+(?P<average>{NUMBER})" + rf"\s+{NUMBER}" * (1 + ("Median" in match.string))
        self._profile_row = re.compile(rf"(?P<name>.*\S)\s+{times}" if match[1] else rf"{times}\s+(?P<name>.+)")

    @_on(r"Missing scale and zero-point for tensor (.+?), expect fall back|^These stay float: (.+)")
    def _missing_scale(self, match: re.Match[str]) -> None:
        self.run.missing_scales += [match[1]] if match[1] else match[2].split(", ")

    @_on(r"ranges are invented|Calibrator is not being used\. Users must provide dynamic range")
    def _invented(self, match: re.Match[str]) -> None:
        self.run.invented_ranges = True

    @_on(r"^\[(Dla|Gpu)Layer\] (?:([A-Z][A-Z_0-9]+): )?(.+)")
    def _placed(self, match: re.Match[str]) -> None:
        layer = self.run.layer(match[3])
        layer.device, layer.kind = match[1].lower(), layer.kind or match[2]

    @_on(r"^-+ Layers running on (DLA|GPU):(.*)")
    def _placed_in_one_line(self, match: re.Match[str]) -> None:
        self._section = match[1].lower()
        self._place(match[2])

    def _place(self, names: str) -> None:
        for name in re.findall(r"\{[^}]*\}|[^,\s][^,]*", names):
            self.run.layer(name.strip()).device = self._section
        self._section = "" if names.strip() else self._section

    @_on(r"DLA is enabled but layer (.+) is not (?:running|supported) on DLA|Layer '(.+)' \(\w+\): Unsupported on DLA")
    def _refused(self, match: re.Match[str]) -> None:
        name = match[1] or match[2]
        reason = self._previous.removeprefix(f"{name}: ") if self._previous.startswith(f"{name}: ") else ""
        self.run.dla_refusals[name], self.run.wants_dla = reason, True

    @_on(r"(FP32|FP16|INT8) run: ?(\d+) batches of size (\d+) starting at (\d+)")
    def _sample_run(self, match: re.Match[str]) -> None:
        self._next_run_if(self.run.window)
        self.run.label, self.run.permitted = match[1], (match[1].lower(),)
        self.run.window = Window(*map(int, match.groups()[1:]))

    @_on(r"greater than the max DLA batch size(?: of (\d+))?|^DLA requested")
    def _on_dla(self, match: re.Match[str]) -> None:
        self._next_run_if(self.run.metrics)
        self.run.wants_dla = True
        self.run.most_batch = int(match[1]) if match[1] else self.run.most_batch

    @_on(rf"(?i)Top-?1\W{{1,3}}?({NUMBER})(%?)(?:.{{1,8}}Top-?5\W{{1,3}}?({NUMBER}))?")
    def _scores(self, match: re.Match[str]) -> None:
        self._next_run_if(self.run.metrics)
        texts = {"top1": match[1], "top5": match[3]}
        scores = {name: as_per_cent(float(text), bool(match[2])) for name, text in texts.items() if text}
        self.run.metrics = {name: score for name, score in scores.items() if score <= 100}

    @_on(rf"Processing (\d+) images(?: averaged ({NUMBER}) ms/image)?")
    def _images(self, match: re.Match[str]) -> None:
        self.run.samples, self.run.ms_per_image = int(match[1]), float(match[2] or 0) or None


def _permitted_by(command: str) -> tuple[str, ...]:
    flags = set(re.findall(r"--(\w+)", command))
    return tuple(name for name in NARROWEST_FIRST if name in flags or ("best" in flags and name in ("int8", "fp16")))


def _version(number: str) -> str:
    if not number.isdecimal():
        return number
    major, rest = divmod(int(number), 10_000 if int(number) >= 100_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
