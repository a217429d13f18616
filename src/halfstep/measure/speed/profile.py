"""Where an engine's time goes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from halfstep.findings import Finding
from halfstep.ir.graph import Feed, Shape
from halfstep.measure.figures import LayerFigures, Profile
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import LayerInfo, describe_layers, profile_layers

Timed = Sequence[tuple[LayerInfo, float]]

_CONVERSION_SHARE = 15
"""Per cent of the time, above which layers that compute nothing are worth a finding."""


def list_layers(engine: Engine, shapes: Mapping[str, Shape] | None = None) -> tuple[Profile, list[Finding]]:
    layers = tuple(_figures(layer, None) for layer in describe_layers(engine, shapes))
    return Profile(layers, {}, {}), list(engine.findings)


def time_layers(engine: Engine, feed: Feed, repeats: int) -> tuple[Profile, list[Finding]]:
    timed = profile_layers(engine, feed, repeats)
    profile = Profile(
        tuple(_figures(layer, ms) for layer, ms in timed),
        _shares(timed, lambda layer: layer.precision),
        _shares(timed, lambda layer: layer.backend),
    )
    return profile, [*(_with_cost(finding, timed) for finding in engine.findings), *_conversion_overhead(timed)]


def _figures(layer: LayerInfo, time_ms: float | None) -> LayerFigures:
    reason = layer.reason or None
    return LayerFigures(
        layer.name, tuple(layer.nodes), layer.kind, layer.precision, layer.backend, layer.tactic, reason, time_ms
    )


def _shares(timed: Timed, group: Callable[[LayerInfo], str]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for layer, ms in timed:
        totals[group(layer)] += ms
    return {name: _share(ms, timed) for name, ms in Counter(totals).most_common()}


def _share(ms: float, timed: Timed) -> float:
    return 100 * ms / (sum(each for _, each in timed) or 1)


def _with_cost(finding: Finding, timed: Timed) -> Finding:
    if not (nodes := set(finding.nodes)):
        return finding
    share = _share(sum(ms for layer, ms in timed if nodes.intersection(layer.nodes)), timed)
    return replace(finding, message=f"{finding.message} These layers take {share:.1f}% of the time.")


def _conversion_overhead(timed: Timed) -> list[Finding]:
    conversions = sorted(((layer, ms) for layer, ms in timed if layer.conversion), key=lambda each: -each[1])
    share = _share(sum(ms for _, ms in conversions), timed)
    if share <= _CONVERSION_SHARE:
        return []
    if len({layer.precision for layer, _ in timed}) > 1:
        advice = "If they convert, build with a --layer-precision that gives neighbouring layers one precision."
    else:
        advice = "Export the model with fewer transposes, slices and concatenations, if you can."
    return [
        Finding(
            "conversion-overhead",
            f"{share:.0f}% of the time goes to layers that only convert or copy tensors "
            f"({len(conversions)} of {len(timed)} layers).",
            advice,
            tuple(dict.fromkeys(node for layer, _ in conversions for node in layer.nodes)),
        )
    ]
