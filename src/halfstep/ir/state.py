"""State: the outputs that feed inputs in the next call."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from halfstep.errors import UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, TensorSpec

BRANCH_SWITCH = "use_cache_branch"
"""The input with which Optimum's merged decoders are told whether they have a cache yet."""
_PRESENT, _PAST, _MASK = "present.", "past_key_values.", "attention_mask"


class CacheMask(NamedTuple):
    """An axis of an input that is as long as a cache and a call's new tokens."""

    spec: TensorSpec
    axis: int
    cache: TensorSpec
    cache_axis: int


def state_pairs(graph: Graph) -> dict[str, str]:
    """For each input that is state, the output that feeds it."""
    given = {spec.name: spec.fed_by for spec in graph.inputs if spec.fed_by in graph.output_names}
    usual = _matches(graph, f"{_PRESENT}*", f"{_PAST}*")
    pairs = {name: output for name, output in usual.items() if output not in given.values()} | given
    return {spec.name: pairs[spec.name] for spec in graph.inputs if spec.name in pairs}


def token_inputs(inputs: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
    """Of the inputs that are not state, those that may hold a call's tokens. Mostly the first does."""
    return (spec for spec in inputs if spec.shape and "mask" not in spec.name and spec.name != BRANCH_SWITCH)


def cache_masks(graph: Graph) -> Iterator[CacheMask]:
    """A mask's length has the name of a grown cache's, or it is the `attention_mask`'s and has no namesake.

    Older exports of encoder-decoders give that name to the encoder's mask.
    """
    pairs, outputs = state_pairs(graph), {spec.name: spec.shape or () for spec in graph.outputs}
    fed = [spec for spec in graph.inputs if spec.name not in pairs]
    tokens, uses = next(token_inputs(fed), None), Counter(size for spec in graph.inputs for size in spec.shape or ())
    own = tokens.shape or () if tokens else ()
    for cache in (spec for spec in graph.inputs if spec.name in pairs):
        sizes = enumerate(zip(cache.shape or (), outputs[pairs[cache.name]], strict=False))
        grown = [(axis, new) for axis, (old, new) in sizes if type(old) is type(new) is str and old != new]
        for (cache_axis, name), spec in product(grown[-1:], fed):
            for axis, size in enumerate(spec.shape or ()):
                is_usual = (spec.name, axis, len(spec.shape or ()), uses[size]) == (_MASK, 1, 2, 1)
                if isinstance(size, str) and size not in own and (size == name or is_usual) and "encoder" not in size:
                    yield CacheMask(spec, axis, cache, cache_axis)


def cache_tensors(graph: Graph) -> set[str]:
    """The FP32 tensors that Optimum's names show to hold keys or values, with or without a partner."""
    caches = {spec.name for spec in graph.inputs if spec.name.startswith(_PAST) and spec.dtype == "float32"}
    for name in graph.output_names.intersection(map(usual_output, [*caches])):
        maker = graph.producers.get(name)
        caches.add(maker.inputs[0] if maker and maker.op == "Identity" else name)
    return caches


def usual_output(name: str) -> str:
    """What Optimum calls the output that feeds an input."""
    return _PRESENT + name.removeprefix(_PAST) if name.startswith(_PAST) else name


def with_state(graph: Graph, patterns: Sequence[tuple[str, str]]) -> Graph:
    """Each pair of patterns names outputs and then inputs. They replace the pairs that the graph was given before."""
    if not patterns:
        return graph
    pairs: dict[str, str] = {}
    for output, pattern in patterns:
        if output.count("*") != pattern.count("*"):
            raise UsageError(f"--state '{output}={pattern}' must have as many * on each side.")
        if not (found := _matches(graph, output, pattern)):
            raise UsageError(
                f"--state '{output}={pattern}' pairs no output with an input. Write OUTPUT=INPUT. "
                f"The outputs are {_listed(graph.outputs)}, and the inputs are {_listed(graph.inputs)}."
            )
        if taken := next((name for name in found if pairs.get(name, found[name]) != found[name]), None):
            raise UsageError(f"--state feeds input {taken!r} from both {pairs[taken]!r} and {found[taken]!r}.")
        pairs |= found
    paired = replace(graph, inputs=tuple(replace(spec, fed_by=pairs.get(spec.name, "")) for spec in graph.inputs))
    check_pairs(paired, pairs)
    return paired


def check_pairs(graph: Graph, pairs: Mapping[str, str]) -> None:
    outputs = {spec.name: spec for spec in graph.outputs}
    for spec in (spec for spec in graph.inputs if spec.name in pairs):
        output = outputs[pairs[spec.name]]
        if spec.onnx_type is not None or spec.shape is None:
            raise UsageError(f"Input {spec.name!r} cannot be state, as it is not a tensor with a declared rank.")
        if output.dtype != spec.dtype or not _may_be_equal(output.shape or spec.shape, spec.shape):
            raise UsageError(
                f"Output {output.name!r} ({output.dtype}, {format_shape(output.shape or ['?'])}) cannot feed input "
                f"{spec.name!r} ({spec.dtype}, {format_shape(spec.shape)}). Pair it with another by --state."
            )


def _matches(graph: Graph, output: str, pattern: str) -> dict[str, str]:
    """What each * stands for in an output's name, it stands for in the input's."""
    expression, (first, *rest) = re.compile("(.*)".join(map(re.escape, output.split("*")))), pattern.split("*")
    found = filter(None, (expression.fullmatch(spec.name) for spec in graph.outputs))
    named = {first + "".join(map(str.__add__, match.groups(), rest)): match[0] for match in found}
    return {spec.name: named[spec.name] for spec in graph.inputs if spec.name in named}


def _may_be_equal(a: tuple[int | str, ...], b: tuple[int | str, ...]) -> bool:
    return len(a) == len(b) and all(x == y or str in (type(x), type(y)) for x, y in zip(a, b, strict=True))


def _listed(specs: tuple[TensorSpec, ...], most: int = 6) -> str:
    rest = f" and {len(specs) - most} more" if len(specs) > most else ""
    return ", ".join(repr(spec.name) for spec in specs[:most]) + rest
