"""All that `build` and `optimize` hold fixed while they make engines of one model."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from halfstep import progress
from halfstep.arguments.options import (
    LayerPrecision,
    Options,
    Shapes,
    parse_layer_precision,
    parse_shapes,
    told_models,
    with_dla_options,
)
from halfstep.arguments.task import find_task
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.build.check.checked_build import CheckedBuild
from halfstep.data.dataset import Dataset
from halfstep.deadline import until
from halfstep.errors import DataError, UsageError, check_choice
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.ops.shapes import default_shapes
from halfstep.passes.load import load_model
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.calibration.calibrators import CALIBRATORS
from halfstep.quantize.calibration.statistics import Statistics
from halfstep.quantize.formats.table import HALVES
from halfstep.quantize.plan import SCHEMES, Plan
from halfstep.quantize.planning.dla import DlaPlanner
from halfstep.quantize.planning.overrides import match_overrides
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile, read_engine_file
from halfstep.runtime.fingerprint import attach_fingerprint
from halfstep.runtime.introspect import dla_options, file_of
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.runtime.target import Target
from halfstep.runtime.tuning.tuned_engine import build_engine, tune_engine
from halfstep.tasks.raw_input import raw_task, shapes_for, without_raw_input
from halfstep.tasks.task import Task


@dataclass(frozen=True)
class Settings:
    """Checked as far as they can be without the model."""

    shapes: Mapping[str, Shape]
    min_shapes: Mapping[str, Shape]
    max_shapes: Mapping[str, Shape]
    calibrator: str | None
    scheme: str | None
    overrides: Mapping[str, str]

    @classmethod
    def parse(
        cls,
        shapes: Shapes | None,
        min_shapes: Shapes | None,
        max_shapes: Shapes | None,
        calibrator: str | None,
        scheme: str | None,
        layer_precision: LayerPrecision | None,
    ) -> "Settings":
        return cls(
            parse_shapes("--shapes", shapes),
            parse_shapes("--min-shapes", min_shapes),
            parse_shapes("--max-shapes", max_shapes),
            calibrator and check_choice("--calibrator", calibrator, CALIBRATORS),
            scheme and check_choice("--scheme", scheme, SCHEMES),
            parse_layer_precision(layer_precision),
        )

    def in_layout_of(self, graph: Graph) -> "Settings":
        tuned, least, most = (shapes_for(graph, each) for each in (self.shapes, self.min_shapes, self.max_shapes))
        return replace(self, shapes=tuned, min_shapes=least, max_shapes=most)


@dataclass(frozen=True)
class Builder:
    file: EngineFile
    """The model, with its ranges and task. An engine keeps whatever the options do not change."""
    target: Target
    settings: Settings
    task: Task | None
    seed: int

    @classmethod
    def read(
        cls,
        model: Any,
        example_inputs: Any,
        target: Target,
        settings: Settings,
        task: str | None,
        options: Options,
        seed: int,
        raw_input: bool = False,
    ) -> "Builder":
        """Also refuses names that the model lacks, before any long work."""
        if target.device == DLA:
            if settings.scheme not in (None, "tensorrt"):
                raise UsageError(f"The DLA takes only --scheme tensorrt. Leave out --scheme {settings.scheme}.")
            settings = replace(settings, scheme="tensorrt")
        (model,) = told_models([model], options)
        with progress.step("Reading the model"):
            if example_inputs is not None:
                file = EngineFile(load_model(model, example_inputs))
            else:
                file = file_of(model) if isinstance(model, Engine) else read_engine_file(model)
        stored = dla_options(model) if isinstance(model, Engine) else file.metadata.dla
        target = replace(target, dla=with_dla_options(stored or target.dla, options))
        if raw_input := raw_input or bool(file.metadata.raw_input):
            file = without_raw_input(file)
            settings = settings.in_layout_of(file.graph)
        graph = with_ranges(file.graph, settings.min_shapes, settings.max_shapes)
        default_shapes(graph, settings.shapes)
        if settings.overrides:
            match_overrides(Structure(graph), settings.overrides)
        found = find_task(task, options, {"The model": file})
        found = raw_task(graph, found, target) if raw_input else found
        metadata = replace(file.metadata, task=found.to_json() if found else None)
        return cls(EngineFile(graph, metadata), target, settings, found, seed)

    @property
    def graph(self) -> Graph:
        return self.file.graph

    def tuned_for(self, shapes: Mapping[str, Shape]) -> "Builder":
        """The data's shapes serve where the user gave none."""
        return replace(self, settings=replace(self.settings, shapes=self.settings.shapes or shapes))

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
        return statistics

    def planner(self, statistics: Statistics | None) -> Planner:
        kind = DlaPlanner if self.target.device == DLA else Planner
        settings, half = self.settings, self.target.fast_half
        return kind(self.graph, statistics, settings.calibrator, settings.scheme, settings.overrides, half)

    def plan(self, precision: str, statistics: Statistics | None) -> Plan:
        with progress.step(f"Planning {precision}"):
            return self.planner(statistics).plan(precision)

    def build_checked(self, precision: str, statistics: Statistics | None, dataset: Dataset) -> Engine:
        with progress.step(f"Planning {precision}"):
            planner = self.planner(statistics)
            plan = planner.plan(precision)
        quick = "" if precision in HALVES else self.target.fast_half
        widths = ("fp16",) if self.target.device == DLA and precision != "fp16" else (*filter(None, [quick]), "fp32")
        any_calibrator = self.settings.calibrator is None
        return CheckedBuild(planner, dataset.feeds(), self.build, self.target, self.seed, any_calibrator, widths).run(
            plan
        )

    def build(self, plan: Plan | None, deadline: float = math.inf) -> Engine:
        """With no plan, the model runs as it is. Tuning is given up at the deadline."""
        metadata = self.file.metadata
        shapes = dict(self.settings.shapes or metadata.shapes)
        with progress.step(f"Building {(plan or metadata).precision}"), until(deadline):
            if plan is None:
                engine = tune_engine(EngineFile(self.graph, replace(metadata, shapes=shapes)), self.target, self.seed)
            else:
                engine = build_engine(
                    self.graph, self.target, plan=plan, shapes=shapes, task=metadata.task, seed=self.seed
                )
        attach_fingerprint(engine)
        return engine
