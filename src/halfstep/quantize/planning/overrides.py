"""`--layer-precision PATTERN=precision`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from halfstep.errors import UsageError, check_choice
from halfstep.quantize.formats.table import PRECISIONS
from halfstep.quantize.plan import did_you_mean
from halfstep.quantize.planning.structure import Layer, Structure


def match_overrides(structure: Structure, overrides: Mapping[str, str]) -> dict[Layer, str]:
    """The pattern that governs each layer: the last to match one of its nodes."""
    names = {
        layer: [name for node in layer.nodes for name in (node.name, *node.user_names)] for layer in structure.layers
    }
    known = list(dict.fromkeys(name for group in names.values() for name in group))
    governed: dict[Layer, str] = {}
    for pattern, precision in overrides.items():
        check_choice(f"The precision for {pattern!r}", precision, PRECISIONS)
        matched = {pattern} if pattern in known else {name for name in known if fnmatchcase(name, pattern)}
        if not matched:
            raise UsageError(
                f"The layer pattern {pattern!r} matches no node.{did_you_mean(pattern, known)} "
                "`halfstep inspect` lists the nodes, and * stands for any text."
            )
        governed |= {layer: pattern for layer, group in names.items() if matched.intersection(group)}
    return governed
