"""From the layers' effects to the few places that matter, each with its cause."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from halfstep.data.dataset import Dataset
from halfstep.diagnose.ablation import Ablation, try_roundings
from halfstep.diagnose.alignment import Pair
from halfstep.diagnose.figures import Culprit
from halfstep.diagnose.gauges import Effect, OutputSquares
from halfstep.diagnose.layers import Row
from halfstep.diagnose.names import names_in_a
from halfstep.diagnose.rounding import Rounding, find_roundings
from halfstep.diagnose.weights import cause_in_layer

_LEAST_HARM = {"sensitive-layer": 8.0, "mixed-ranges": 4.0, "clipping": 3.0, "layer-differs": 0.1}
_LEAST_HARM_OF_A_FAULT = 1.0
"""Per cent. All rounding costs something, so it must cost more than a plain fault such as overflow to be reported."""
_WORST_CHANNEL_DISCOUNT = 5
"""Among a thousand channels, plain noise moves the worst about this many times as far as a typical one."""
_OVERSHADOWED = 10
"""A place that does this many times less harm than the worst is left for a later look."""
_MOST_SUSPECTS = 48
_UNEXPLAINED = 0.5


class Blame(NamedTuple):
    culprit: Culprit
    widen: tuple[str, ...]
    """The nodes that a plan of ours must keep wide."""

    @property
    def harm(self) -> float:
        return _harm(Effect(self.culprit.effect, self.culprit.worst_effect))


def find_culprits(
    pair: Pair, rows: Sequence[Row], signal: OutputSquares, overall: Effect, dataset: Dataset, batch: int | None
) -> list[Blame]:
    """Worst first. `signal` holds A's outputs, and `overall` is how far B's are from them on all the data.

    `dataset` leans towards the samples that changed most, so no place counts as more harmful than B is as a whole.
    """
    ceiling = _harm(overall)
    if not (suspects := _suspects(rows, ceiling)):
        return []
    shapes = {name: value.shape for name, value in next(dataset.batches(batch)).feed.items()}
    roundings = [each for each in find_roundings(pair, shapes) if any(_touches(each, row) for row in suspects)]
    effects = {each: each.output_errors.against(signal) for each in try_roundings(pair.a, roundings, dataset, batch)}
    inputs = {spec.name for spec in pair.a.inputs}
    blamed = [_blame_rounding(each, effect, each.rounding.tensor in inputs) for each, effect in effects.items()]
    blamed += _blame_layers(pair, suspects, effects)
    blamed = [each for each in blamed if min(each.harm, ceiling) >= _least_harm(each.culprit.code)]
    blamed.sort(key=lambda each: (each.culprit.code != "data-mismatch", -each.harm))
    worst = min(max((each.harm for each in blamed), default=0), 100)
    return [each for each in blamed if each.harm * _OVERSHADOWED >= worst]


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
        least = _least_harm({"fp32": "layer-differs", "int8": "clipping"}.get(row.figures.precision, "overflow"))
        return min(harm, ceiling) >= least and harm * _OVERSHADOWED >= worst

    return list(filter(matters, ranked))


def _blame_rounding(ablation: Ablation, effect: Effect, is_input: bool) -> Blame:
    rounding = ablation.rounding
    code, evidence = ablation.damage.cause(is_input)
    nodes = () if code == "data-mismatch" else rounding.nodes
    histogram = ablation.damage.distribution()
    culprit = Culprit(code, nodes, rounding.tensor, rounding.precision, *effect, evidence, histogram)
    return Blame(culprit, rounding.readers or nodes)


def _blame_layers(pair: Pair, suspects: Sequence[Row], effects: dict[Ablation, Effect]) -> Iterator[Blame]:
    """Those whose effect is mostly left over once that of the roundings around them is taken off."""
    for row in suspects:
        around = [effect for each, effect in effects.items() if _touches(each.rounding, row)]
        effect = _effect_of(row)
        if sum(_harm(each) ** 2 for each in around) < _UNEXPLAINED * min(_harm(effect), 100) ** 2:
            code, evidence = cause_in_layer(pair, row)
            nodes = names_in_a(pair.graph_a, pair.twins(row.nodes)) or (row.figures.name,)
            yield Blame(Culprit(code, nodes, None, row.figures.precision, *effect, evidence), nodes)
