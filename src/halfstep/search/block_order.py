"""What whole blocks do to the order of widening: how much each layer's error counts, and which blocks go first."""

from collections.abc import Callable, Mapping, Sequence

from halfstep.build.repair.widening import Costs
from halfstep.quantize.planning.structure import Layer
from halfstep.search.blocks import Block

_TRUST = 0.8
"""Answers are measured with noise, so the layers' effects on the raw outputs keep the rest of the say."""
_LEAST_SHARE = 0.1
_LEAST_BESIDE_A_LAYER = 0.5
"""A block waits if it has less than this of the error of the worst layer outside it."""
_ONE_LAYERS_FAULT = 0.8


def reweighed(
    effects: Mapping[Layer, float], blocks: Sequence[Block], error: float, error_without: Callable[[Block], float]
) -> Mapping[Layer, float]:
    """Effects that give each block the share of the squared error that widening it is measured to remove.

    Within a block they keep their proportions. A detector's head, for one, hardly moves a typical output, yet moves
    the few that become boxes.
    """
    if not 0 < error < float("inf"):
        return effects
    gains = {block: max(error**2 - error_without(block) ** 2, 0) for block in blocks}
    if not any(gains.values()):
        return effects
    shares, weighed = _shares(effects), {}
    for block, gain in gains.items():
        for layer, part in _shares({layer: effects[layer] for layer in block.layers}).items():
            weighed[layer] = (_TRUST * part * gain / sum(gains.values()) + (1 - _TRUST) * shares[layer]) ** 0.5
    return {layer: weighed[layer] for layer in effects}


def paying_blocks(
    effects: Mapping[Layer, float], blocks: Sequence[Block], costs: Costs, is_measured_whole: bool
) -> list[Block]:
    """The named blocks whose error is large and cheap to remove, the best first, less their harmless layers.

    Where effects are known layer by layer, a block is left out if one of its layers makes nearly all of its error.
    """
    shares, whole = _shares(effects), sum(max(each, 0) for each in costs.extra.values()) or 1
    worth = {}
    for name, layers in blocks:
        block = Block(name, tuple(layer for layer in layers if shares[layer]))
        if not name or len(block.layers) < 2:
            continue
        inside = [shares[layer] for layer in block.layers]
        outside = max((share for layer, share in shares.items() if layer not in block.layers), default=0)
        cost = sum(costs.of(layer, block.layers[:at]) for at, layer in enumerate(block.layers)) / whole
        is_spread = is_measured_whole or max(inside) < _ONE_LAYERS_FAULT * sum(inside)
        if is_spread and sum(inside) >= max(_LEAST_SHARE, _LEAST_BESIDE_A_LAYER * outside, cost):
            worth[block] = cost / sum(inside)
    return sorted(worth, key=worth.__getitem__)


def _shares(effects: Mapping[Layer, float]) -> dict[Layer, float]:
    """Of the squared error. They are equal if that is zero or not finite."""
    total = sum(effect**2 for effect in effects.values())
    is_telling = 0 < total < float("inf")
    return {layer: effect**2 / total if is_telling else 1 / len(effects) for layer, effect in effects.items()}
