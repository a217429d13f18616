"""All that `build` and `optimize` hold fixed while they make engines of one model."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from halfstep import progress
from halfstep.api.options import LayerPrecision, Shapes, parse_layer_precision, parse_shapes
from halfstep.data.dataset import Dataset
from halfstep.data.tasks import Task
from halfstep.engine.build import build_engine
from halfstep.engine.engine import Engine
from halfstep.engine.target import Target
from halfstep.model.graph import Feed, Graph, Shape, TensorSpec
from halfstep.model.shapes import default_shapes
from halfstep.precision.calibrate import calibrate
from halfstep.precision.calibrators import CALIBRATORS
from halfstep.precision.overrides import match_overrides
from halfstep.precision.plan import SCHEMES, Plan, check_choice
from halfstep.precision.planner import make_plan
from halfstep.precision.statistics import Statistics
from halfstep.precision.structure import Structure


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
            calibrator and check_choice("calibrator", calibrator, list(CALIBRATORS)),
            scheme and check_choice("scheme", scheme, SCHEMES),
            parse_layer_precision(layer_precision),
        )


@dataclass(frozen=True)
class Builder:
    graph: Graph
    target: Target
    settings: Settings
    task: Task | None
    seed: int

    def check(self) -> "Builder":
        """Refuse names that the model lacks, before any long work."""
        for shapes in (self.settings.shapes, self.settings.min_shapes, self.settings.max_shapes):
            default_shapes(self.graph, shapes)
        if self.settings.overrides:
            match_overrides(Structure(self.graph), self.settings.overrides)
        return self

    @property
    def inputs(self) -> list[TensorSpec]:
        """The engine's inputs, which unlike the model's have their ranges."""
        least, most = self.settings.min_shapes, self.settings.max_shapes
        return [
            replace(spec, min_shape=least.get(spec.name), max_shape=most.get(spec.name)) for spec in self.graph.inputs
        ]

    def tuned_for(self, shapes: Mapping[str, Shape]) -> "Builder":
        """The data's shapes serve where the user gave none."""
        return replace(self, settings=replace(self.settings, shapes=self.settings.shapes or shapes))

    def calibrate(self, dataset: Dataset, deadline: float = math.inf) -> Statistics:
        def feeds() -> Iterator[Feed]:
            for feed in progress.track(dataset.feeds(), "Calibrating"):
                yield feed
                if time.monotonic() > deadline:
                    return

        return calibrate(self.graph, feeds(), threads=self.target.threads)

    def plan(self, precision: str, statistics: Statistics | None, calibrator: str | None) -> Plan:
        with progress.step(f"Planning {precision}"):
            return make_plan(
                self.graph, precision, statistics, calibrator, self.settings.scheme, self.settings.overrides
            )

    def build(self, plan: Plan | None) -> Engine:
        """With no plan, the model runs as it is."""
        with progress.step(f"Building {plan.precision if plan else 'fp32'}"):
            return build_engine(
                self.graph,
                self.target,
                plan=plan,
                shapes=self.settings.shapes or None,
                min_shapes=self.settings.min_shapes or None,
                max_shapes=self.settings.max_shapes or None,
                task=self.task.to_json() if self.task else None,
                seed=self.seed,
            )
