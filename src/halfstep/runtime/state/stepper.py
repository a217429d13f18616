"""One call of a context: from a feed and the state before it, to the outputs and the state after it."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from halfstep.backends.arrays import CallQueue
from halfstep.backends.executor import IndexOutsideError
from halfstep.errors import DataError, Fp16OverflowError
from halfstep.ir.embedding_tables import most_positions, most_sliced
from halfstep.ir.feeds import check_shape, format_shape
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ir.structure import downstream
from halfstep.lowering.state.groups import Change, StatePlan, switch_value
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import InputShapesError
from halfstep.runtime.compiler import Compiler, checked_inputs, shapes_in
from halfstep.runtime.out_arrays import apart_from_outputs, check_out
from halfstep.runtime.state.held import Held, Store
from halfstep.runtime.state.step_compiler import Step, StepCompiler

Tensors = Mapping[str, Any]
Outcome = tuple[dict[str, Any], Held]

_shape, _dtype = attrgetter("shape"), attrgetter("dtype")
_ARRAYS = {np.ndarray}
_TOO_LONG = "Truncate or reset the context, or build the engine with larger --max-shapes."


class _Extent:
    """Stands for an input of which a program takes only the shape."""

    __slots__ = ("shape",)

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


class Stepper:
    """An engine's contexts share one, unless they hold different inputs. It has no state of its own."""

    def __init__(self, compiler: Compiler, held: Collection[str]) -> None:
        self._engine, self._backend = compiler, compiler.backend
        self.plan = plan = StatePlan(compiler.file.graph, held, compiler.backend.appends_in_place)
        self.store, self.arrays = Store(plan, compiler.backend.arrays), compiler.backend.arrays
        self._names, self._dtypes = [spec.name for spec in plan.inputs], [spec.dtype for spec in plan.inputs]
        masks = {spec.name: axis for spec, axis, _ in plan.masks}
        self._unlimited = [
            _without_limit(spec, masks[spec.name]) if spec.name in masks else spec for spec in plan.inputs
        ]
        """A mask that is too long gets a message about the context's length."""
        self._caches = [
            (number, 1 + (group.length_axis or 0))
            for number, group in enumerate(plan.groups)
            if group.change is Change.APPENDS
        ]
        """The number of each group of them, and the axis of its block that has the room."""
        self._growing = [number for number, group in enumerate(plan.groups) if group.grows]
        self._windows = [number for number in self._growing if plan.groups[number].change is Change.REPLACES]
        unchanged = {spec.name for group in plan.groups if group.change is Change.NOTHING for spec in group.specs}
        self._changing = {name: present for name, present in plan.pairs.items() if name not in unchanged}
        self.steps = StepCompiler(plan, compiler.toolchain) if plan.is_in_place else None
        if self.steps and compiler.tuned_shapes:
            self.steps.prepare(compiler.by_name(compiler.tuned_shapes))

    def run(self, feed: Tensors, out: Tensors | None, held: Held, queue: CallQueue) -> Outcome:
        if out is not None:
            check_out(out, self.plan.outputs, self._backend)
        if self.steps is None or (self.plan.switch and not held.length) or (arrays := self._fed(feed)) is None:
            return self._by_hand(feed, out, held, queue)
        if not held.is_started:
            held = self.store.started(held, self._shapes_of(feed))
        inputs = [*arrays, *held.blocks]
        for number, axis in self._caches:
            shape = held.blocks[number].shape
            inputs.append(_Extent((*shape[1:axis], held.lengths[number], *shape[axis + 1 :])))
        program, lengths = self.steps.find(tuple(map(_shape, inputs))) or self._new_step(feed, inputs, held)
        blocks, used = held.blocks, [*held.lengths]
        for (number, axis), length in zip(self._caches, lengths, strict=True):
            if length > blocks[number].shape[axis]:
                queue.wait()
                return self.run(feed, out, self.store.with_room(held, number, length), queue)
            used[number] = length
        if out:
            inputs[: len(arrays)] = apart_from_outputs(arrays, out, self._backend)
        try:
            results = queue.run(program, inputs, out)
        except IndexOutsideError as error:
            self._explain(error, feed, held)
            raise
        graph = self.steps.step_graph
        if graph.misplaced and self.arrays.to_host(results.pop(graph.misplaced)):
            return self._by_hand(feed, out, held, queue)
        for number, name in graph.replaced.items():
            blocks = (*blocks[:number], block := self.arrays.as_state(results.pop(name)), *blocks[number + 1 :])
            if (along := self.plan.groups[number].length_axis) is not None:
                used[number] = block.shape[1 + along]
        after = Held(blocks, tuple(used), max(lengths or (0,)), True, False, held.origins, held.common)
        return results, self.counted(after, held, feed) if self._windows else after

    def counted(self, after: Held, before: Held, feed: Tensors | None) -> Held:
        """With its length. A window's is the count of the tokens that have passed through it."""
        length = max(map(after.lengths.__getitem__, self._growing), default=0)
        tokens = self.plan.token_count({name: np.shape(each) for name, each in feed.items()}) if feed else 0
        is_short = feed and any(after.lengths[each] != before.lengths[each] + tokens for each in self._windows)
        has_dropped = before.has_dropped or bool(is_short)
        length = max(length, before.length + tokens) if has_dropped else length
        return after._replace(length=length, has_dropped=has_dropped)

    def _fed(self, feed: Tensors) -> list[Any] | None:
        """The inputs in order and in their types. None if the feed overrides a default, as no step does."""
        try:
            arrays = [*map(feed.__getitem__, self._names)]
            if len(feed) == len(arrays) and {*map(type, arrays)} == _ARRAYS and [*map(_dtype, arrays)] == self._dtypes:
                return arrays
            if len(feed) == len(arrays) == len(on_device := self._backend.device_inputs(feed, self.plan.inputs)):
                return [*on_device.values()]
        except (LookupError, TypeError, AttributeError):
            pass
        return None if self._overrides(feed) else self._checked(feed)

    def _overrides(self, feed: Tensors) -> dict[str, Any]:
        names = self.plan.graph.header.inputs_with_defaults if isinstance(feed, Mapping) else ()
        return {name: feed[name] for name in names if name in feed and name not in self._names}

    def _checked(self, feed: Tensors) -> list[Any]:
        plan, on_device = self.plan, {}
        if isinstance(feed, Mapping):
            if own := [s.name for s in self._engine.file.graph.inputs if s.name in feed and s not in plan.inputs]:
                raise DataError(f"The context feeds input {own[0]!r} itself. Leave it out.")
            overrides = self._overrides(feed)
            feed = {name: value for name, value in feed.items() if name not in overrides}
            on_device = self._backend.device_inputs(feed, plan.inputs)
        return checked_inputs(self._unlimited, feed, on_device)

    def _new_step(self, feed: Tensors, inputs: Sequence[Any], held: Held) -> Step:
        assert self.steps
        self._check_length(self._shapes_of(feed), held)
        try:
            return self.steps.step_for(shapes_in(inputs))
        except DataError as error:
            self._explain(error, feed, held)
            raise

    def _by_hand(self, feed: Tensors, out: Tensors | None, held: Held, queue: CallQueue) -> Outcome:
        """The state passes through the engine's own inputs and outputs."""
        plan, arrays, is_first_branch = self.plan, self.arrays, self.plan.switch is not None and not held.length
        fed = self._fed(feed) or self._checked(feed)
        queue.wait()
        held = held if held.is_started else self.store.started(held, self._shapes_of(feed))
        if self._growing:
            self._check_length(self._shapes_of(feed), held)
        state = self.store.tensors(held)
        if moves := not plan.is_in_place and self._backend.has_own_memory:
            state = {name: arrays.to_device(tensor) for name, tensor in state.items()}
        switch = {plan.switch.name: switch_value(plan.switch, not is_first_branch)} if plan.switch else {}
        try:
            results = self._engine.run({**feed, **state, **switch}, out)
        except DataError as error:
            self._explain(error, feed, held)
            raise
        arrays.wait_and_check()

        new = {name: results[present] for name, present in (plan.pairs if is_first_branch else self._changing).items()}
        after = self.store.holding(state | new if moves else new, held, is_own=True)
        if self._growing or is_first_branch:
            after = after._replace(origins=None if is_first_branch else held.origins, common=None)
            after = self.counted(after, held, feed)
        for spec, axis, number in plan.masks:
            self._check_mask(spec.name, np.shape(feed[spec.name])[axis], held.lengths[number], after.lengths[number])
        if moves and not any(map(arrays.is_on_device, (*fed, *(out or {}).values()))):
            return {spec.name: arrays.to_host(results[spec.name]) for spec in plan.outputs}, after
        return {spec.name: results[spec.name] for spec in plan.outputs}, after

    def _explain(self, error: DataError, feed: Tensors, held: Held) -> None:
        """Raise the cause that the user can act on, if there is one."""
        shapes = self._shapes_of(feed)
        if isinstance(error, IndexOutsideError | InputShapesError):
            self._check_positions(shapes, held, self._most_positions)
        if not isinstance(error, IndexOutsideError | Fp16OverflowError):
            self._check_fit(shapes, held)
        if isinstance(error, InputShapesError):
            given = ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes.items())
            raise DataError(f"The input shapes ({given}) do not fit the context's state: {error.problem}.") from error

    def _check_length(self, shapes: Mapping[str, Shape], held: Held) -> None:
        for group, block, length in zip(self.plan.groups, held.blocks, held.lengths, strict=True):
            if group.grows and group.max_shape and length > (most := group.max_shape[group.length_axis or 0]):
                raise DataError(
                    f"The context holds {length} positions, and the engine takes a cache of at most {most}. {_TOO_LONG}"
                )
            sizes = enumerate(block.shape[1:])
            limited = TensorSpec(group.specs[0].name, group.dtype, group.shape, max_shape=group.max_shape)
            check_shape(limited, tuple(length if at == group.length_axis else n for at, n in sizes))
        for spec, axis, _ in self.plan.masks:
            if spec.max_shape and shapes[spec.name][axis] > spec.max_shape[axis]:
                raise DataError(
                    f"The context holds {held.length} positions, and the engine takes an {spec.name!r} of at most "
                    f"{spec.max_shape[axis]}, not {shapes[spec.name][axis]}. {_TOO_LONG}"
                )
        self._check_positions(shapes, held, self._most_sliced)

    def _check_positions(self, shapes: Mapping[str, Shape], held: Held, most: int | None) -> None:
        if self._growing and most and (total := held.length + self.plan.token_count(shapes)) > most:
            raise DataError(
                f"This call would take the context from {held.length} to {total} positions, and the model has only "
                f"{most}. Truncate or reset the context."
            )

    def _check_fit(self, shapes: Mapping[str, Shape], held: Held) -> None:
        tokens, batch = self.plan.tokens, self.store.batch(held)
        if tokens and batch not in (None, given := shapes[tokens.name][tokens.batch_axis]):
            raise DataError(
                f"Input {tokens.name!r} has a batch of {given}, but the context holds {batch}. "
                "Reorder its rows, or reset it."
            )
        for spec, axis, number in self.plan.masks:
            old = held.lengths[number]
            self._check_mask(spec.name, shapes[spec.name][axis], old, old + self.plan.token_count(shapes))

    def _check_mask(self, name: str, length: int, old: int, new: int) -> None:
        if length != new:
            raise DataError(
                f"Input {name!r} covers {length} positions, but the context holds {old} and this call adds "
                f"{new - old}. Give it {new}."
            )

    @cached_property
    def _most_positions(self) -> int | None:
        return most_positions(self.plan.graph, next((name for name in self._names if "position" in name), None))

    @cached_property
    def _most_sliced(self) -> int | None:
        """A table that is cut by a cache's length may come out too short and be broadcast, so no error would show."""
        graph, plan = self.plan.graph, self.plan
        measured = {*plan.pairs, *(spec.name for spec, _, _ in plan.masks)}
        readers = [node for node in graph.nodes if op_of(node).reads_only_shapes]
        sizes = (node.outputs[0] for node in readers if node.inputs[0] in measured)
        lengths = downstream((node for node in graph.nodes if not op_of(node).reads_only_shapes), sizes)
        return most_sliced(graph, (node for node in graph.nodes if not lengths.isdisjoint(node.inputs[2:3])))

    def _shapes_of(self, feed: Tensors) -> dict[str, Shape]:
        """It checks the feed."""
        return dict(zip(self._names, shapes_in(self._checked(feed)), strict=True))


def _without_limit(spec: TensorSpec, axis: int) -> TensorSpec:
    most = spec.max_shape
    return replace(spec, max_shape=most and (*most[:axis], sys.maxsize, *most[axis + 1 :]))
