"""The host's side of control flow: it runs a graph's steps in order, and the bodies of If, Loop and Scan."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Shape
from halfstep.ir.lazy import cached_property
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.onnx.proto import declared_spec
from halfstep.lowering.flow.steps import Control, Flow, Region
from halfstep.ops.bodies import counter_shapes, scan_axes
from halfstep.ops.shapes import declared_types
from halfstep.runtime.flow.region import RegionRunner, Tensors, blank
from halfstep.runtime.graph_compiler import Toolchain

_most_steps = ContextVar[int | None]("most_steps", default=None)
_STEPS_ON_MADE_UP_INPUTS = 10_000


@contextmanager
def loops_limited() -> Iterator[None]:
    """For made-up inputs, on which a Loop may never end. It is also a decorator."""
    token = _most_steps.set(_STEPS_ON_MADE_UP_INPUTS)
    try:
        yield
    finally:
        _most_steps.reset(token)


class Walker:
    """How a flow's steps are taken. As it stands, they are run."""

    def region(self, runner: RegionRunner, tensors: Tensors) -> None:
        program, inputs = runner.program_for(tensors)
        tensors.update(program.run(inputs))

    def control(self, runner: "ControlRunner", tensors: Tensors) -> None:
        tensors.update(zip(runner.node.outputs, runner.run(tensors, self), strict=True))


class FlowRunner:
    def __init__(self, flow: Flow, toolchain: Toolchain, first_step: int = 0) -> None:
        self.flow, steps = flow, flow.steps[first_step:]
        self.input_names = [spec.name for spec in flow.graph.inputs]
        self.runners = [
            RegionRunner(step, toolchain) if isinstance(step, Region) else _RUNNERS[step.node.op](step, toolchain)
            for step in steps
        ]
        read = {*flow.results, *(name for step in steps for name in step.reads)}
        self.constants = {name: value.view() for name, value in flow.graph.constants.items() if name in read}
        """Views, so that one that becomes an output is seen to be shared."""
        last_readers = {name: position for position, step in enumerate(steps) for name in step.reads}
        self._spent: list[list[str]] = [[] for _ in steps]
        for name in last_readers.keys() - flow.results:
            self._spent[last_readers[name]].append(name)

    def run(self, tensors: Tensors, walker: Walker) -> list[Any]:
        """The graph's outputs, which may be among its inputs and constants. `tensors` is used up."""
        tensors.update(self.constants)
        for runner, spent in zip(self.runners, self._spent, strict=True):
            if isinstance(runner, RegionRunner):
                walker.region(runner, tensors)
            else:
                walker.control(runner, tensors)
            for name in spent:
                del tensors[name]
        return [*map(tensors.__getitem__, self.flow.results)]

    def call(self, own: Sequence[Any], outer: Tensors, walker: Walker) -> list[Any]:
        """As a body, with these inputs of its own."""
        names = self.input_names
        return self.run(dict(zip(names, [*own, *map(outer.__getitem__, names[len(own) :])], strict=True)), walker)


class ControlRunner:
    def __init__(self, control: Control, toolchain: Toolchain) -> None:
        self.node, self._arrays = control.node, toolchain.backend.arrays
        self.bodies = {key: FlowRunner(flow, toolchain) for key, flow in control.bodies.items()}

    def run(self, tensors: Tensors, walker: Walker) -> list[Any]:
        raise NotImplementedError

    def run_once(self, tensors: Tensors, walker: Walker) -> list[Any]:
        """Each body, whatever the conditions say. It is for a walker whose tensors have no values."""
        raise NotImplementedError

    def _number(self, value: Any, what: str) -> Any:
        if (array := self._arrays.to_host(value)).size != 1:
            raise DataError(f"Node {describe(self.node)} needs one number as its {what}, and got {array.size}.")
        return array.item()


class IfRunner(ControlRunner):
    def run(self, tensors: Tensors, walker: Walker) -> list[Any]:
        is_true = self._number(tensors[self.node.inputs[0]], "condition")
        return self.bodies["then_branch" if is_true else "else_branch"].call((), tensors, walker)

    def run_once(self, tensors: Tensors, walker: Walker) -> list[Any]:
        results = [self.bodies[key].call((), tensors, walker) for key in ("then_branch", "else_branch")]
        return [second if first is None else first for first, second in zip(*results, strict=True)]


class _RepeatingRunner(ControlRunner):
    """The body's last outputs are stacked, from every step."""

    def _stacked(self, columns: Sequence[Sequence[Any]], axes: Sequence[int]) -> list[Any]:
        if not columns:
            return []
        if not columns[0]:
            return self._of_no_steps(axes)
        for name, column in zip(self.node.outputs[-len(columns) :], columns, strict=True):
            if len(shapes := [*dict.fromkeys(tuple(each.shape) for each in column)]) > 1:
                raise DataError(
                    f"Node {describe(self.node)} cannot stack its output {name!r}: one step gave "
                    f"{format_shape(shapes[0])}, and another {format_shape(shapes[1])}."
                )
        return [self._arrays.stack(column, axis) for column, axis in zip(columns, axes, strict=True)]

    def _of_no_steps(self, axes: Sequence[int]) -> list[Any]:
        """Empty tensors of the shapes that the body declares. A size that it leaves free is 0, as in ONNX Runtime."""
        results, body = [], self.bodies["body"].flow.graph
        inferred = declared_types(body)
        for value, spec, axis in zip(
            self.node.attributes["body"].output[-len(axes) :], body.outputs[-len(axes) :], axes, strict=True
        ):
            declared, known = declared_spec(value), inferred.get(spec.name)
            sizes = known.shape if known and declared.shape is None else declared.shape
            shape = [size if isinstance(size, int) else 0 for size in sizes or ()]
            shape.insert(axis % (len(shape) + 1), 0)
            results.append(np.empty(shape, known.dtype if known else declared.dtype))
        return results


class LoopRunner(_RepeatingRunner):
    @cached_property
    def _counter_shapes(self) -> list[Shape]:
        return counter_shapes(self.node)

    def run(self, tensors: Tensors, walker: Walker) -> list[Any]:
        (count, condition, *starts), body = self.node.inputs, self.bodies["body"]
        steps = range(self._number(tensors[count], "count of steps")) if count else itertools.count()
        goes_on = self._number(tensors[condition], "condition") if condition else True
        (step_shape, condition_shape), most = self._counter_shapes, _most_steps.get()
        carried, true = [tensors[name] for name in starts], np.ones(condition_shape, np.bool_)
        columns: list[list[Any]] = [[] for _ in self.node.outputs[len(carried) :]]
        for step in steps if goes_on else ():
            if step == most:
                raise DataError(f"Node {describe(self.node)} did not end within {most:,} steps on made-up inputs.")
            condition, *results = body.call([np.full(step_shape, step, np.int64), true, *carried], tensors, walker)
            carried = results[: len(carried)]
            for column, value in zip(columns, results[len(carried) :], strict=True):
                column.append(value)
            if condition is not true and not self._number(condition, "condition"):
                break
        return carried + self._stacked(columns, [0] * len(columns))

    def run_once(self, tensors: Tensors, walker: Walker) -> list[Any]:
        counters: list[Any] = [np.ones(*each) for each in zip(self._counter_shapes, (np.int64, np.bool_), strict=True)]
        carried = [tensors[name] for name in self.node.inputs[2:]]
        results = self.bodies["body"].call([*counters, *carried], tensors, walker)[1:]
        return results[: len(carried)] + [_stacked_blank(each, 0, 1) for each in results[len(carried) :]]


class ScanRunner(_RepeatingRunner):
    def run(self, tensors: Tensors, walker: Walker) -> list[Any]:
        (carried, scanned, length), attributes = self._inputs(tensors), self.node.attributes
        columns: list[list[Any]] = [[] for _ in self.node.outputs[len(carried) :]]
        backwards = attributes.get("scan_input_directions") or [0] * len(scanned)
        for step in range(length):
            places = (length - 1 - step if is_backward else step for is_backward in backwards)
            slices = [value[(*before, at, ...)] for (value, before), at in zip(scanned, places, strict=False)]
            results = self.bodies["body"].call([*carried, *slices], tensors, walker)
            carried = results[: len(carried)]
            for column, value in zip(columns, results[len(carried) :], strict=True):
                column.append(value)
        for column, is_backward in zip(columns, attributes.get("scan_output_directions", ()), strict=False):
            if is_backward:
                column.reverse()
        return carried + self._stacked(columns, self._output_axes(len(columns)))

    def run_once(self, tensors: Tensors, walker: Walker) -> list[Any]:
        carried, scanned, length = self._inputs(tensors)
        slices = [blank(x.shape[: len(before)] + x.shape[len(before) + 1 :], x.dtype) for x, before in scanned]
        results = self.bodies["body"].call([*carried, *slices], tensors, walker)
        pairs = zip(results[len(carried) :], self._output_axes(len(results) - len(carried)), strict=True)
        return results[: len(carried)] + [_stacked_blank(each, axis, length) for each, axis in pairs]

    def _output_axes(self, count: int) -> Sequence[int]:
        return [*self.node.attributes.get("scan_output_axes", ()), *[0] * count][:count]

    def _inputs(self, tensors: Tensors) -> tuple[list[Any], list[tuple[Any, tuple[slice, ...]]], int]:
        """The states, each scanned tensor with the index that leads up to its axis, and their length."""
        values, axes = [tensors[name] for name in self.node.inputs], scan_axes(self.node)
        pairs = list(zip(values[-len(axes) :], axes, strict=True))
        has_axes = all(-len(value.shape) <= axis < len(value.shape) for value, axis in pairs)
        if not has_axes or len(lengths := {value.shape[axis] for value, axis in pairs}) > 1:
            shapes = ", ".join(format_shape(tuple(value.shape)) for value, _ in pairs)
            raise DataError(f"Node {describe(self.node)} cannot scan {shapes} together along the axes {list(axes)}.")
        scanned = [(value, (slice(None),) * (axis % len(value.shape))) for value, axis in pairs]
        return values[: -len(axes)], scanned, lengths.pop()


def _stacked_blank(value: np.ndarray | None, axis: int, length: int) -> np.ndarray | None:
    if value is None:
        return None
    axis %= value.ndim + 1
    return blank((*value.shape[:axis], length, *value.shape[axis:]), value.dtype)


_RUNNERS: dict[str, type[ControlRunner]] = {"If": IfRunner, "Loop": LoopRunner, "Scan": ScanRunner}
