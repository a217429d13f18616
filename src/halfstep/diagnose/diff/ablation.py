"""The effects of layers that lie after a size or a branch that the data decides.

Their tensors differ in size and number from call to call, so none can be held against another engine's. Instead the
whole model is run with only some of them narrow, which counts every step of a loop.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from halfstep import progress
from halfstep.deadline import check_time
from halfstep.diagnose.diff.error_sums import Effect, OutputSquares
from halfstep.diagnose.diff.layers import Row
from halfstep.errors import DataError
from halfstep.ir.graph import Feed, Graph
from halfstep.layers.kinds import Remainder
from halfstep.measure.accuracy.padding import Padding
from halfstep.quantize.plan import Decision, Plan
from halfstep.quantize.planning.structure import Layer
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.probe import variant

_MOST_SPLITS = 12

Group = tuple[Layer, ...]


def in_remainder(layers: Iterable[Layer], rows: Iterable[Row]) -> Group:
    names = {node.name for row in rows if row.figures.kind == Remainder.kind for node in row.nodes}
    return tuple(layer for layer in layers if layer.anchor.name in names)


class LayerAblation:
    def __init__(
        self,
        baseline: Engine,
        plan: Plan,
        graph_of: Callable[[Plan], Graph],
        feeds: Sequence[Feed],
        signal: OutputSquares,
    ) -> None:
        """`graph_of` writes a plan into the baseline's graph, and `signal` holds the baseline's outputs."""
        self._baseline, self._plan, self._graph_of, self._signal = baseline, plan, graph_of, signal
        self._padding = Padding(file_of(baseline).graph)
        self._cases = [(feed, self._padding.strip(feed, baseline.run(feed))) for feed in feeds]
        self._effects: dict[Group, Effect] = {}

    def effect_of(self, group: Group) -> Effect:
        """With all other layers in FP32."""
        if group not in self._effects:
            self._effects[group] = self._try(group)
        return self._effects[group]

    def _try(self, group: Group) -> Effect:
        check_time()
        kept = {node.name for layer in group for node in layer.nodes}
        nodes = {name: each if name in kept else Decision("fp32") for name, each in self._plan.nodes.items()}
        engine = variant(self._baseline, self._graph_of(replace(self._plan, nodes=nodes)), self._plan.precision)
        errors = OutputSquares(self._baseline.outputs)
        with np.errstate(all="ignore"):
            for feed, expected in self._cases:
                errors.add(expected, self._padding.strip(feed, _outputs(engine, feed)))
        return errors.against(self._signal)

    def bisect(self, layers: Group, enough: float = math.inf) -> dict[Group, Effect]:
        """The layers in groups. Each trial builds an engine, so only the groups with most effect are halved.

        No group is halved after the time `enough`.
        """
        effects = {layers: self.effect_of(layers)}
        with progress.step("Trying layers alone"):
            for _ in range(_MOST_SPLITS):
                divisible = [group for group, effect in effects.items() if len(group) > 1 and effect.worst]
                if not divisible or time.monotonic() > enough:
                    break
                del effects[worst := max(divisible, key=effects.__getitem__)]
                middle = len(worst) // 2
                effects |= {half: self.effect_of(half) for half in (worst[:middle], worst[middle:])}
        return effects


def _outputs(engine: Engine, feed: Feed) -> Feed:
    """None at all if a rounding makes the model fail, as a ruined index can."""
    try:
        return engine.run(feed)
    except DataError:
        return {}
