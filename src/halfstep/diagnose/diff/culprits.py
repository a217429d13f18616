"""From the layers' effects to the few places that matter, each with its cause."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from halfstep.data.dataset import Dataset
from halfstep.diagnose.diff.ablation import Ablation, try_roundings
from halfstep.diagnose.diff.alignment import Pair
from halfstep.diagnose.diff.causes import cause_in_layer
from halfstep.diagnose.diff.error_sums import Effect, OutputSquares
from halfstep.diagnose.diff.layers import Row
from halfstep.diagnose.diff.rounding import Rounding, find_roundings
from halfstep.diagnose.diff.tensor_names import names_in_a
from halfstep.diagnose.figures import Culprit
from halfstep.ir.graph import Graph
from halfstep.quantize.formats.table import format_named

_LEAST_HARM = {"sensitive-layer": 8.0, "mixed-ranges": 4.0, "clipping": 3.0, "layer-differs": 0.1}
_LEAST_HARM_OF_A_FAULT = 1.0
"""Per cent. All rounding costs something, so it must cost more than a plain fault such as overflow to be reported."""
_WORST_CHANNEL_DISCOUNT = 5
"""Among a thousand channels, plain noise moves the worst about this many times as far as a typical one."""
_OVERSHADOWED = 10
"""A place that does this many times less harm than the worst is left for a later look."""
_MOST_SUSPECTS = 48
_UNEXPLAINED = 0.5
_DOMINANCE = 2
_MILD, _MILD_OVERALL = Effect(2.5, 4.0), 5.0
"""A layer that dominates is named from this effect on, if the worst output channel is off by this much."""


class Blame(NamedTuple):
    culprit: Culprit
    widen: tuple[str, ...]
    """The nodes that a plan of ours must keep wide."""
    least_harm: float

    @property
    def harm(self) -> float:
        return _harm(Effect(self.culprit.effect, self.culprit.worst_effect))


def find_culprits(
    pair: Pair, rows: Sequence[Row], signal: OutputSquares, overall: Effect, dataset: Dataset, batch: int | None
) -> list[Blame]:
    """The worst comes first, led by its origin.

    `signal` holds A's outputs, and `overall` is how far B's are from them on all the data.
    `dataset` leans towards the samples that changed most, so no place counts as more harmful than B is as a whole.
    """
    ceiling = _harm(overall)
    dominant = _dominant(rows, overall)
    if not (suspects := _suspects(rows, ceiling) or dominant):
        return []
    shapes = {name: value.shape for name, value in next(dataset.batches(batch)).feed.items()}
    roundings = [each for each in find_roundings(pair, shapes) if any(_touches(each, row) for row in suspects)]
    effects = {each: each.output_errors.against(signal) for each in try_roundings(pair.a, roundings, dataset, batch)}
    inputs = {spec.name for spec in pair.a.inputs}
    found = [_blame_rounding(each, signal, each.rounding.tensor in inputs) for each in effects]
    found += _blame_layers(pair, suspects, effects)
    found.sort(key=lambda each: (each.culprit.code != "data-mismatch", -each.harm))
    blamed = [each for each in found if min(each.harm, ceiling) >= each.least_harm]
    blamed = blamed or _mild_fault(found, {name for row in dominant for name in row.figures.nodes})
    worst = min(max((each.harm for each in blamed), default=0), 100)
    return _origin_first([each for each in blamed if each.harm * _OVERSHADOWED >= worst], pair.graph_a)


def _dominant(rows: Sequence[Row], overall: Effect) -> list[Row]:
    """The layer, with a neighbour that may share its fault, if it does far more harm than any other."""
    measured = [row for row in rows if row.figures.effect is not None]
    for figure, least in enumerate(_MILD) if measured and overall.worst >= _MILD_OVERALL else ():
        effects = [_effect_of(row)[figure] for row in measured]
        top = effects.index(max(effects))
        both = sorted(range(len(effects))[max(top - 1, 0) : top + 2], key=lambda place: -effects[place])[:2]
        others = [effect for place, effect in enumerate(effects) if place not in both]
        if min(effects[top], overall[figure]) >= least and effects[top] >= _DOMINANCE * max(others, default=0):
            return [measured[place] for place in both]
    return []


def _mild_fault(found: Sequence[Blame], nodes: set[str]) -> list[Blame]:
    near = [each for each in found if each.culprit.code == "data-mismatch" or nodes.intersection(each.culprit.nodes)]
    return [each for each in near if nodes and each.harm * _DOMINANCE >= near[0].harm]


def _origin_first(blamed: list[Blame], graph: Graph) -> list[Blame]:
    """A huge channel or a spike travels on, and harms each tensor that it passes. Its cause is where it begins."""
    positions = {name: place for place, node in enumerate(graph.nodes) for name in (node.name, *node.user_names)}

    def start(each: Blame) -> int:
        return min((positions.get(name, 0) for name in each.culprit.nodes), default=0)

    def feeds(earlier: Blame, later: Blame) -> bool:
        return (
            start(earlier) < start(later)
            and later.culprit.code in (earlier.culprit.code, "sensitive-layer")
            and not set(earlier.culprit.nodes).isdisjoint(later.culprit.nodes)
        )

    trail = blamed[:1]
    while trail and (earlier := next((each for each in blamed if feeds(each, trail[0])), None)):
        trail.insert(0, earlier)
    return trail + [each for each in blamed if not any(each is other for other in trail)]


def _least_harm(code: str) -> float:
    return _LEAST_HARM.get(code, _LEAST_HARM_OF_A_FAULT)


def _harm(effect: Effect) -> float:
    return max(effect.typical, effect.worst / _WORST_CHANNEL_DISCOUNT)


def _effect_of(row: Row) -> Effect:
    return Effect(row.figures.effect or 0, row.figures.worst_effect or 0)


def _touches(rounding: Rounding, row: Row) -> bool:
    return rounding.tensor == row.figures.tensor or not rounding.neighbours.isdisjoint(row.nodes)


def _suspects(rows: Sequence[Row], ceiling: float) -> list[Row]:
    ranked = sorted(rows, key=lambda row: -_harm(_effect_of(row)))[:_MOST_SUSPECTS]
    worst = min(_harm(_effect_of(ranked[0])), 100) if ranked else 0

    def matters(row: Row) -> bool:
        harm = _harm(_effect_of(row))
        format = format_named(row.figures.precision)
        least = _least_harm("clipping" if format.is_integer else "overflow" if format.is_narrow else "layer-differs")
        return min(harm, ceiling) >= least and harm * _OVERSHADOWED >= worst

    return list(filter(matters, ranked))


def _blame_rounding(ablation: Ablation, signal: OutputSquares, is_input: bool) -> Blame:
    rounding, effect = ablation.rounding, ablation.output_errors.against(signal)
    whole, of_clipping = (min(_harm(each), 100) for each in (effect, ablation.clipping_errors.against(signal)))
    code, evidence, is_common = ablation.statistics.cause(is_input, (of_clipping / whole) ** 2 if whole else 0)
    nodes = () if code == "data-mismatch" else rounding.nodes
    histogram = ablation.statistics.distribution()
    culprit = Culprit(code, nodes, rounding.tensor, rounding.format.name, *effect, evidence, histogram)
    return Blame(culprit, rounding.readers or nodes, _least_harm("sensitive-layer" if is_common else code))


def _blame_layers(pair: Pair, suspects: Sequence[Row], effects: dict[Ablation, Effect]) -> Iterator[Blame]:
    """Those whose effect is mostly left over once that of the roundings around them is taken off."""
    for row in suspects:
        around = [effect for each, effect in effects.items() if _touches(each.rounding, row)]
        effect = _effect_of(row)
        if sum(_harm(each) ** 2 for each in around) < _UNEXPLAINED * min(_harm(effect), 100) ** 2:
            code, evidence, _ = cause_in_layer(pair, row)
            nodes = names_in_a(pair.graph_a, pair.twins(row.nodes)) or (row.figures.name,)
            yield Blame(Culprit(code, nodes, None, row.figures.precision, *effect, evidence), nodes, _least_harm(code))
