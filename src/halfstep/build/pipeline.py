"""The one way from a model to an engine: read, calibrate, plan, check, tune and finish."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from halfstep import progress
from halfstep.arguments.checks import parse_layer_precision, parse_state, shape_options
from halfstep.arguments.data import find_task
from halfstep.arguments.declaration import completed
from halfstep.arguments.engines import ModelLike, Source, for_importers, make_target
from halfstep.arguments.options import PipelineOptions
from halfstep.build.amend import amended_engine
from halfstep.build.check.checked_build import CheckedBuild
from halfstep.data.dataset import Dataset
from halfstep.deadline import until
from halfstep.errors import DataError, UsageError, check_choice
from halfstep.findings import Finding
from halfstep.ir.default_inputs import overridable, with_defaults_fed
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.ir.state import with_state
from halfstep.ops.shapes import check_tunable, default_shapes
from halfstep.passes.load import load_model
from halfstep.quantize.apply import apply_plan, check_fit, tied_to_weights
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.calibration.calibrators import CALIBRATORS
from halfstep.quantize.calibration.statistics import Samples, Statistics
from halfstep.quantize.formats.base import Format
from halfstep.quantize.formats.blocked import Blocked
from halfstep.quantize.formats.table import FORMATS, INT4_FORMAT
from halfstep.quantize.plan import SCHEMES, Plan
from halfstep.quantize.planning.planner import Planner, match_overrides
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime import fingerprint
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile, Metadata, read_engine_file
from halfstep.runtime.findings import check_evidence
from halfstep.runtime.fingerprint import attach_fingerprint
from halfstep.runtime.introspect import attach_evidence, file_of, target_of
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.runtime.target import Target
from halfstep.runtime.tuning import tune_engine
from halfstep.tasks.raw_input import finish_engine, raw_task, shapes_for, without_raw_input
from halfstep.tasks.task import Task

_FEEDS_FOR_FP16 = 8


@dataclass(frozen=True)
class Builder:
    """All that stays fixed while engines of one model are made."""

    file: EngineFile
    """The model, with its shape ranges and task. An engine keeps whatever the options do not change."""
    target: Target
    options: PipelineOptions
    shapes: Mapping[str, Shape]
    """To tune for. Without any, the file's own serve."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """Precisions by pattern of node names."""
    task: Task | None = None
    unfed: Graph | None = None
    """The graph before `fed_by`."""

    @classmethod
    def of(cls, file: EngineFile, target: Target, shapes: Mapping[str, Shape], seed: int = 0) -> Self:
        """For a model that has been read, with every other option at its default."""
        return cls(target.serving_plugins(file), target, completed(PipelineOptions, {"seed": seed}), shapes)

    @classmethod
    def read(cls, model: ModelLike, options: PipelineOptions) -> Self:
        """Also refuses names that the model lacks, before any long work."""
        shapes, least, most = shape_options(options)
        if options["calibrator"]:
            check_choice("--calibrator", options["calibrator"], CALIBRATORS)
        scheme = options["scheme"] and check_choice("--scheme", options["scheme"], SCHEMES)
        overrides, target = parse_layer_precision(options["layer_precision"]), make_target(options)
        options = options | {"scheme": target.backend.scheme(scheme)}
        (source,) = for_importers([model], options)
        with progress.step("Reading the model"):
            if options["example_inputs"] is not None:
                file = EngineFile(load_model(source, options["example_inputs"], (shapes, least, most)))
            else:
                file = file_of(model) if isinstance(model, Engine) else read_engine_file(source)
        target = target.with_device_options(options, target_of(model) if isinstance(model, Engine) else file.metadata)
        if raw_input := options["raw_input"] or bool(file.metadata.raw_input):
            file = without_raw_input(file)
            shapes, least, most = (shapes_for(file.graph, each) for each in (shapes, least, most))
        graph = with_state(with_ranges(file.graph, least, most), parse_state(options["state"]))
        if options["example_inputs"] is not None:
            file = replace(file, metadata=Metadata(shapes=_like_examples(graph, model, options["example_inputs"])))
        default_shapes(graph, shapes)
        check_tunable("--shapes", graph, shapes)
        if overrides:
            match_overrides(Structure(graph), overrides)
        found = find_task(options, {"The model": file})
        found = raw_task(graph, found, target) if raw_input else found
        metadata = replace(file.metadata, task=found.to_json() if found else None)
        return cls(target.serving_plugins(EngineFile(graph, metadata)), target, options, shapes, overrides, found)

    @property
    def graph(self) -> Graph:
        return self.file.graph

    @property
    def calibrator(self) -> str | None:
        """None lets a repair use any."""
        return self.options["calibrator"]

    def fed_by(self, dataset: Dataset) -> Self:
        """An input whose default the data overrides is an ordinary one until `finish`."""
        graph = with_defaults_fed(self.graph, dataset.array_names)
        return replace(self, file=replace(self.file, graph=graph), unfed=self.graph)

    def tuned_for(self, shapes: Mapping[str, Shape]) -> Self:
        """The data's shapes serve where the user gave none."""
        return replace(self, shapes=self.shapes or shapes)

    def amended(self, plan: Plan) -> Self:
        """For a narrow engine of that plan, with the precisions that the user set by layer."""
        with progress.step("Changing layers"):
            return replace(self, file=amended_engine(self.file, plan, self.overrides))

    def build_in(self, precision: str, dataset: Dataset | None, check: bool) -> Engine:
        """Calibrate, plan, check and tune. Without samples there is only planning and tuning."""
        format = FORMATS[precision]
        statistics = None if dataset is None else self._calibrate_for(format, dataset)
        with progress.step(f"Planning {precision}"):
            planner = self.planner(statistics)
            plan = planner.plan(precision)
        if dataset is None or not check:
            return _noting_plain_rounding(self.build(plan), plan)
        widths = format.widths(self.target.backend.widths(precision))
        return self.build_checked(planner, plan, dataset, widths, self.build)

    def build_by(self, plan: Plan, dataset: Dataset | None) -> Engine:
        """Compensated weights are in no plan's file, so they are found again if the plan is not an engine's."""
        if plan.compensated:
            check_fit(structure := Structure(self.graph), tied_to_weights(plan, self.graph))
            if dataset is not None:
                samples = Samples(dataset.feeds(), self.target.thread_count)
                plan = replace(plan, rounded=INT4_FORMAT.rounded(structure, plan.nodes, plan.scheme, samples))
            elif INT4_FORMAT.lacks_rounding(plan, structure):
                raise UsageError(
                    "The plan's 4-bit weights were rounded with calibration data, and it does not hold them all. "
                    'Add --calib, or delete its "compensated" entry to round them to the nearest levels.'
                )
        return _noting_plain_rounding(self.build(plan), plan)

    def _calibrate_for(self, format: Format, dataset: Dataset) -> Statistics:
        """Weights in blocks need no ranges, so a few samples tell all that their other layers need."""
        if not isinstance(format, Blocked) or self._overrides_need_ranges():
            return self.calibrate(dataset)
        threads, feeds = self.target.thread_count, dataset.feeds()
        if not any(np.any(value) for feed in feeds for value in feed.values()):
            raise DataError("The calibration data is all zeros, so it shows nothing of the layers. Give real samples.")
        count = min(len(feeds), _FEEDS_FOR_FP16)
        some = (feeds[place * len(feeds) // count] for place in progress.track(range(count), "Calibrating"))
        return replace(calibrate(self.graph, some, threads, ranges=False), source=Samples(feeds, threads))

    def _overrides_need_ranges(self) -> bool:
        """Beside INT4, an INT8 matrix is in blocks too."""
        structure = Structure(self.graph)
        return any(
            FORMATS[wanted := self.overrides[pattern]].needs_calibration
            and (wanted != "int8" or layer.anchor not in structure.matrices)
            for layer, pattern in match_overrides(structure, self.overrides).items()
        )

    def calibrate(self, dataset: Dataset, deadline: float = math.inf) -> Statistics:
        def feeds() -> Iterator[Feed]:
            for feed in progress.track(dataset.feeds(), "Calibrating"):
                yield feed
                if time.monotonic() > deadline:
                    return

        statistics = calibrate(self.graph, feeds(), threads=self.target.thread_count)
        inputs = [statistics.tensors.get(spec.name) for spec in self.graph.inputs]
        if statistics.samples >= len(dataset) and all(seen and seen.magnitude == 0 for seen in inputs):
            raise DataError("The calibration data is all zeros, so it gives no ranges. Give real samples.")
        return replace(statistics, source=Samples(dataset.feeds(), self.target.thread_count))

    def planner(self, statistics: Statistics | None) -> Planner:
        backend, scheme = self.target.backend, self.options["scheme"]
        return Planner(
            self.graph,
            statistics,
            self.calibrator,
            scheme,
            self.overrides,
            backend.fast_half(),
            backend.constrain,
            backend.cost_model(),
            self.shapes or self.file.metadata.shapes,
            may_refine=not backend.is_simulated,
            moves_products=backend.abilities.moves_products,
        )

    def build_checked(
        self, planner: Planner, plan: Plan, dataset: Dataset, widths: Sequence[str], build: Callable[[Plan], Engine]
    ) -> Engine:
        """Compare the engine with FP32, and repair it or widen it to one of `widths` if it is ruined."""
        seed, any_calibrator = self.options["seed"], self.calibrator is None
        return CheckedBuild(planner, dataset.feeds(), build, self.target, seed, any_calibrator, widths).run(plan)

    def build(self, plan: Plan | None, deadline: float = math.inf) -> Engine:
        """Tune until the deadline, and record the engine's fingerprint."""
        with until(deadline):
            engine = self.tune(plan)
        attach_fingerprint(engine)
        return engine

    def tune(self, plan: Plan | None, name: str = "") -> Engine:
        """Write the plan into the graph, or with no plan take the model as it is, and time its tactics."""
        graph, metadata = self.graph, self.file.metadata
        shapes = dict(self.shapes or metadata.shapes)
        with progress.step(f"Building {name or (plan or metadata).precision}"):
            if plan is not None:
                graph, plan = apply_plan(graph, plan), tied_to_weights(plan, graph)
                metadata = Metadata(
                    precision=plan.precision, plan=plan.to_json(), reasons=plan.reasons, task=metadata.task
                )
            return tune_engine(EngineFile(graph, replace(metadata, shapes=shapes)), self.target, self.options["seed"])

    def finish(self, engine: Engine) -> Engine:
        """Give the engine the inputs that the user asked for: defaults, and raw pixels. It keeps its tactics."""
        restored = _with_defaults_restored(engine, self.unfed or self.graph, self.target)
        return finish_engine(restored, self.task, self.target)


def _noting_plain_rounding(engine: Engine, plan: Plan) -> Engine:
    if not plan.compensated and any(each.precision == INT4_FORMAT.name for each in plan.nodes.values()):
        finding = Finding(
            "uncalibrated-weights",
            "The 4-bit weights were rounded without samples, which leaves several times the error, and nothing "
            "was checked.",
            "Build with --calib.",
        )
        attach_evidence(engine, check_evidence([finding]))
    return engine


def _like_examples(graph: Graph, module: object, example_inputs: object) -> dict[str, Shape]:
    """The shapes to tune a module for if nothing else says: the least batch, and its examples' other sizes."""
    from halfstep.frontend.pytorch import example_shapes

    least, examples = default_shapes(graph), example_shapes(module, example_inputs)
    try:
        return default_shapes(graph, {name: (*shape[:1], *examples[name][1:]) for name, shape in least.items()})
    except DataError:  # The examples may be outside the engine's range.
        return {}


def open_tuned(source: Source, shapes: Mapping[str, Shape], seed: int) -> Engine:
    """A plain model is tuned first, or any engine would look fast beside it."""
    if source.ready or source.file.metadata != Metadata():
        return source.open()
    return Builder.of(source.file, source.target, shapes, seed).tune(None, source.name)


def _with_defaults_restored(engine: Engine, original: Graph, target: Target) -> Engine:
    file = file_of(engine)
    graph, metadata = file.graph, file.metadata
    fed = {spec.name for spec in graph.inputs} & {spec.name for spec in overridable(original)}
    if not fed:
        return engine
    graph = replace(
        graph,
        inputs=tuple(spec for spec in graph.inputs if spec.name not in fed),
        constants={**graph.constants, **{name: original.constants[name] for name in sorted(fed)}},
        defaults=original.defaults,
    )
    metadata = replace(
        metadata,
        shapes={name: shape for name, shape in metadata.shapes.items() if name not in fed},
        evidence={key: value for key, value in metadata.evidence.items() if key != fingerprint.KEY},
    )
    restored = open_engine(EngineFile(graph, metadata), target)
    attach_fingerprint(restored)
    return restored
