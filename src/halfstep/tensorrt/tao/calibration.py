"""The ranges for a TAO spec's calibration cache, which must give the same engine again when they are read back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from halfstep import progress
from halfstep.build.check.checked_build import CheckedBuild
from halfstep.errors import DataError
from halfstep.ir.graph import Feed, Graph
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.planner import Planner, make_plan
from halfstep.runtime.engine import Engine
from halfstep.runtime.target import Target
from halfstep.tensorrt.ranges.files import Ranges
from halfstep.tensorrt.ranges.plans import ranges_of


class Calibration:
    def __init__(
        self, graph: Graph, feeds: Sequence[Feed], target: Target, overrides: Mapping[str, str], cache: str
    ) -> None:
        statistics = calibrate(graph, progress.track(feeds, "Calibrating"), threads=target.thread_count)
        with progress.step("Finding the ranges"):
            plan = make_plan(graph, "int8", statistics, "entropy", "tensorrt")
        if not plan.tensors:
            raise DataError("Calibration found no layer that can run in INT8. Set data_type to fp16 or fp32.")
        self._feeds, self._target = feeds, target
        self._planner = Planner(graph, statistics, "entropy", "tensorrt", overrides)
        self.ranges = replace(ranges_of(plan), source=cache)

    def build_checked(self, build: Callable[[Ranges], Engine], wide: str, seed: int) -> Engine:
        """A cache widens a layer by having no range for its input."""
        plain, found = self._planner.plan("int8"), self.ranges

        def build_plan(plan: Plan) -> Engine:
            dropped = {
                layer.source
                for node, layer in self._planner.structure.weighted.items()
                if plan.nodes[node.name].precision != plain.nodes[node.name].precision
            }
            scales = {**found.scales, **({} if plan is plain else ranges_of(plan).scales)}
            self.ranges = replace(found, scales={name: each for name, each in scales.items() if name not in dropped})
            return build(self.ranges)

        return CheckedBuild(self._planner, self._feeds, build_plan, self._target, seed, True, [wide]).run(plain)
