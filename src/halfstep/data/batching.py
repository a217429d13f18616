"""Which axis of each input and output counts samples, and how many the model takes at once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product

from halfstep.errors import DataError
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ops.batch_axes import Axes, trace_batch
from halfstep.ops.op import BatchRule
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import default_shapes

_MOST_FOR_ONE_AXIS = 8


@dataclass(frozen=True)
class Batching:
    axes: Axes
    """None for an input without a batch axis, such as a threshold."""
    fixed: int | None = None
    least: int = 1
    outputs: Axes = field(default_factory=dict)
    """None for an output without a batch axis, such as anchors or a list of detections."""
    joint_list: str | None = None
    """An output that lists what was found in all the samples of a call."""

    @property
    def has_axis(self) -> bool:
        return any(axis is not None for axis in self.axes.values())

    def output_axis(self, name: str) -> int | None:
        return self.outputs.get(name, 0 if self.has_axis else None)

    def check_separable(self) -> None:
        if self.joint_list:
            raise DataError(
                f"The model takes {self.fixed} samples at once, and its output '{self.joint_list}' does not say which "
                "of them each row belongs to, so they cannot be scored or decoded. Export the model with a batch of 1."
            )


def unbatched(inputs: Sequence[TensorSpec]) -> Batching:
    """Every sample is a whole feed."""
    return Batching(dict.fromkeys(spec.name for spec in inputs), fixed=1)


def possible_batchings(graph: Graph) -> list[Batching]:
    """What the declared shapes allow, likeliest first. Only the model's behaviour can choose among them."""
    if not (inputs := graph.inputs):
        return []
    lead, *others = sorted(inputs, key=lambda spec: (0 not in _free_axes(spec), -len(_dims(spec))))
    is_recurrent = any(op_of(node).batch_rule is BatchRule.RECURRENT for node in graph.nodes)
    places = [(lead, axis) for axis in range(len(_dims(lead))) if _may_count_samples(lead, axis, is_recurrent)]
    places += [(spec, axis) for spec in others for axis in _free_axes(spec)[:1] if axis == 0]
    places += [(spec, 0) for spec in others if _dims(spec)[:1] == (1,) and len(_dims(spec)) > 1]
    found = (each for spec, axis in places for each in _led_by(spec, axis, graph))
    return list({tuple(each.axes.values()): each for each in found}.values())


def batching_by_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Batching:
    """For made-up inputs, whose results nobody reads: the first that shapes prove, or else do not rule out."""
    undecided = []
    for each in possible_batchings(graph):
        if len({shapes[name][axis] for name, axis in each.axes.items() if axis is not None and shapes.get(name)}) > 1:
            continue
        if each.fixed == 1:
            undecided.append(each)
            break
        if (trace := trace_batch(graph, shapes, each.axes)).outputs is not None:
            return each
        if not trace.is_sequence:
            undecided.append(each)
    return next(iter(undecided), unbatched(graph.inputs))


def _dims(spec: TensorSpec) -> tuple[int | str, ...]:
    """An input of unknown rank may have a batch first."""
    return (spec.name,) if spec.shape is None else spec.shape


def _free_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, dim in enumerate(_dims(spec)) if isinstance(dim, str)]


def _may_count_samples(spec: TensorSpec, axis: int, is_recurrent: bool) -> bool:
    """The first axis, the first free one, or the one after time. Channels and pixels may be independent too."""
    dims, free = _dims(spec), _free_axes(spec)
    if axis == 0 or free[:1] == [axis]:
        return dims[axis] != 0
    has_features = len(dims) > 2 or spec.dtype.kind in "iu"
    return axis == 1 and has_features and (axis in free or is_recurrent)


def _led_by(lead: TensorSpec, axis: int, graph: Graph) -> Iterator[Batching]:
    """A name on two axes of one input may count a graph's nodes, so there the shapes must prove that it is a batch."""
    dim, inputs = _dims(lead)[axis], graph.inputs
    needs_proof = isinstance(dim, str) and any(_dims(spec).count(dim) > 1 for spec in inputs)
    least = max(lead.min_shape[axis], 1) if lead.min_shape and isinstance(dim, str) else 1
    choices = product(*([axis] if spec is lead else _axes_beside(spec, dim, _dims(lead)) for spec in inputs))
    for axes in islice(choices, _MOST_FOR_ONE_AXIS):
        named = {spec.name: each for spec, each in zip(inputs, axes, strict=True)}
        if not needs_proof or trace_batch(graph, default_shapes(graph), named).outputs is not None:
            yield Batching(named, dim if isinstance(dim, int) else None, least)


def _axes_beside(spec: TensorSpec, batch: int | str, lead: Sequence[int | str]) -> list[int | None]:
    """A shared name marks the batch. An input of shape [1] is a setting, which may be given once for all."""
    dims = _dims(spec)
    if isinstance(batch, str) and batch in dims:
        return [dims.index(batch)]
    if isinstance(batch, str):
        return [*(axis for axis in _free_axes(spec) if dims[axis] not in lead), None]
    if batch == 1:
        return [0 if dims[:1] == (1,) and len(dims) > 1 else None]
    return [*(axis for axis, dim in enumerate(dims[:2]) if dim == batch), None]
