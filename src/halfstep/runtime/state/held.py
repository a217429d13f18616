"""The state that a context holds. Every change gives a new `Held`, so one that fails leaves the old one whole."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.arrays import Arrays
from halfstep.errors import DataError, DeviceError, UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Shape
from halfstep.lowering.state.groups import Change, Group, StatePlan

_LEAST_ROOM = 256


class Held(NamedTuple):
    """Only the blocks of caches are ever written again, so all others may be shared."""

    blocks: tuple[Any, ...]
    """For each group. None until the first call tells its shape."""
    lengths: tuple[int, ...]
    """How much of each block's length axis is in use."""
    length: int = 0
    """The positions that the context has seen."""
    is_started: bool = False
    """Whether every group has its block."""
    has_dropped: bool = False
    """Whether a window has lost some of them."""
    origins: tuple[int, ...] | None = None
    """If rows were reordered, the row at which each began. Rows of one origin are alike in what no call changes."""
    common: np.ndarray | None = None
    """If rows were reordered, for each two: how many positions of their caches are known to be alike."""


class Store:
    """Makes and changes the blocks of one plan's groups."""

    def __init__(self, plan: StatePlan, arrays: Arrays) -> None:
        self._plan, self._groups, self._arrays = plan, plan.groups, arrays
        self._empty = arrays.empty_state if plan.is_in_place else Arrays().empty_state
        self.unstarted = Held((None,) * len(plan.groups), (0,) * len(plan.groups))

    def holding(self, tensors: Mapping[str, Any], before: Held, is_own: bool = False) -> Held:
        """With these tensors in place of those that `before` has. Its own need no copy."""
        blocks, lengths = [*before.blocks], [*before.lengths]
        for number, group in enumerate(self._groups):
            if given := [tensors[spec.name] for spec in group.specs if spec.name in tensors]:
                is_adopted = is_own and not self._plan.is_in_place
                blocks[number] = given[0][None] if is_adopted else self._stacked(group, _all_alike(group, tensors))
                lengths[number] = 0 if group.length_axis is None else given[0].shape[group.length_axis]
        return Held(tuple(blocks), tuple(lengths), *before[2:])

    def tensors(self, held: Held) -> dict[str, Any]:
        """By input, in its type. They may be views of the blocks."""
        tensors: dict[str, Any] = {}
        for group, block, length in zip(self._groups, held.blocks, held.lengths, strict=True):
            if block is not None and self._plan.is_in_place:
                block = np.asarray(block[_positions(group, length)]).astype(group.specs[0].dtype, copy=False)
            for index, spec in enumerate(() if block is None else group.specs):
                tensors[spec.name] = block[index, ...]
        return tensors

    def started(self, held: Held, shapes: Mapping[str, Shape]) -> Held:
        """With zeros, or an empty cache, for each group that was given nothing. `shapes` are the first call's."""
        plan, zeros = self._plan, dict[str, np.ndarray]()
        sizes = {name: n for spec in plan.inputs for name, n in zip(spec.shape or (), shapes[spec.name], strict=False)}
        for group in (group for group, block in zip(self._groups, held.blocks, strict=True) if block is None):
            name, shape = group.specs[0].name, [*group.shape]
            if group.change is Change.NOTHING and not plan.switch:
                raise UsageError(f"No call changes {name!r}, so it needs a value. Give it to `engine.context`.")
            if group.length_axis is not None:
                shape[group.length_axis] = 0
            if group.batch_axis is not None and plan.tokens:
                shape[group.batch_axis] = shapes[plan.tokens.name][plan.tokens.batch_axis]
            shape = [sizes.get(size, size) if isinstance(size, str) else size for size in shape]
            if str in map(type, shape):
                raise UsageError(
                    f"Nothing tells the first shape of {name!r} ({format_shape(group.shape)}). "
                    "Give its starting value to `engine.context`."
                )
            zeros |= dict.fromkeys((spec.name for spec in group.specs), np.zeros(shape, group.dtype))  # type: ignore[arg-type]
        return self.holding(zeros, held)._replace(is_started=True)

    def with_room(self, held: Held, number: int, needed: int) -> Held:
        """The cache moves to a block with room for the longest that is allowed, or else for twice as much."""
        group, block = self._groups[number], held.blocks[number]
        return _with_block(held, number, self._moved(group, block, held.lengths[number], self._room(number, needed)))

    def copied(self, held: Held) -> Held:
        for number, (group, block) in enumerate(zip(self._groups, held.blocks, strict=True)):
            if block is not None and group.change is Change.APPENDS and self._plan.is_in_place:
                held = self.with_room(held, number, held.lengths[number])
        return held

    def truncated(self, held: Held, length: int) -> Held:
        if recurrent := [g for g in self._groups if g.change is Change.REPLACES and g.length_axis is None]:
            raise _cannot_cut(f"State {recurrent[0].specs[0].name!r} keeps no history")
        if self._plan.prepended:
            raise _cannot_cut(f"State {self._plan.prepended[0]!r} has its new rows before its old ones")
        if length == held.length:
            return held
        growing = [number for number, group in enumerate(self._groups) if group.grows]
        if length and (held.has_dropped or any(held.lengths[number] != held.length for number in growing)):
            raise _cannot_cut(
                f"The cache does not hold each of the {held.length} positions that it has seen, as a sliding window "
                "does not"
            )
        for number in growing:
            group, block = self._groups[number], held.blocks[number]
            if group.change is Change.REPLACES or not self._plan.is_in_place:
                held = _with_block(held, number, self._moved(group, block, length, [length]))
        lengths = tuple(length if number in growing else old for number, old in enumerate(held.lengths))
        common = None if held.common is None else np.minimum(held.common, length)
        return held._replace(lengths=lengths, length=length, has_dropped=False, common=common)

    def batch(self, held: Held) -> int | None:
        """None if it is not known yet. What no call changes counts only if there is nothing else."""
        sizes = {number: size for number in range(len(self._groups)) if (size := self._rows_in(held, number))}
        changing = [size for number, size in sizes.items() if self._groups[number].change is not Change.NOTHING]
        return max(changing or sizes.values(), default=None)

    @contextmanager
    def reordering(self, held: Held, rows: Sequence[int], batch: int) -> Iterator[Held]:
        """Caches whose batch stays the same are changed in place, and changed back if the body fails."""
        before = held.origins if held.origins and len(held.origins) == batch else tuple(range(batch))
        common = np.zeros((batch, batch), np.int64) if held.common is None else held.common
        common = np.where(np.eye(batch, dtype=bool), held.length, common)
        after = held._replace(origins=tuple(before[row] for row in rows), common=common[np.ix_(rows, rows)])
        moves = {new: old for new, old in enumerate(rows) if new != old}
        tails = []
        for number, (group, block, length) in enumerate(zip(self._groups, held.blocks, held.lengths, strict=True)):
            if self._rows_in(held, number) != batch or (group.change is Change.NOTHING and after.origins == before):
                continue
            if group.change is Change.APPENDS and self._plan.is_in_place and len(rows) == batch:
                start = int(common[[*moves], [*moves.values()]].min(initial=length)) if length == held.length else 0
                tail = _positions(group, length, start)
                tails.append((group, block[tail], saved := self._empty(block[tail].shape, group.dtype)))
                saved[_positions(group)] = block[tail]
            else:
                after = _with_block(after, number, self._picked(group, block, length, rows))
        try:
            for group, tail, saved in tails:
                _copy_rows(group, tail, saved, moves.items())
            yield after
        except BaseException:
            for group, tail, saved in tails:
                tail[_positions(group)] = saved
            raise

    def check_rows(self, held: Held, batch: int, count: int) -> None:
        """Refuse to make `count` rows of state whose rows cannot be told apart, or whose batch is fixed."""
        tokens = self._plan.tokens
        fixed = tokens.batch if tokens and isinstance(tokens.batch, int) else None
        if fixed not in (None, count):
            raise UsageError(f"The model takes a batch of {fixed}, so it needs as many rows, not {count}.")
        for number, group in enumerate(self._groups):
            is_ambiguous = group.batch_axis is None and fixed in group.shape
            is_unclear = is_ambiguous or self._rows_in(held, number) not in (0, 1, batch)
            is_guessed = group.is_batch_guessed and held.blocks[number] is not None
            if is_guessed or (is_unclear and group.change is not Change.NOTHING):
                raise UsageError(
                    f"Nothing tells which axis of state {group.specs[0].name!r} is the batch. "
                    "Give that dimension the name of the inputs' batch in the model, or reorder the arrays of "
                    "`state()` and give them to `engine.context`."
                )

    def _rows_in(self, held: Held, number: int) -> int:
        """0 if the group has no batch axis, or no block yet."""
        block, axis = held.blocks[number], self._groups[number].batch_axis
        return 0 if block is None or axis is None else block.shape[1 + axis]

    def _stacked(self, group: Group, tensors: Sequence[Any]) -> Any:
        shape, used = [len(tensors), *tensors[0].shape], [*map(slice, tensors[0].shape)]
        if group.change is Change.APPENDS and self._plan.is_in_place:  # A program has no place for an empty input.
            shape[1 + (group.length_axis or 0)] += 1
        block = self._empty(tuple(shape), group.dtype)
        for index, (spec, tensor) in enumerate(zip(group.specs, map(self._arrays.to_host, tensors), strict=True)):
            with np.errstate(over="ignore"):
                narrow = tensor.astype(group.dtype, copy=False)
            if narrow is not tensor and np.isinf(narrow).any() and (np.isinf(narrow) != np.isinf(tensor)).any():
                raise DataError(f"State {spec.name!r} has values that do not fit the engine's {group.dtype}.")
            block[slice(index, index + 1), *used] = narrow[None]
        return block

    def _room(self, number: int, needed: int) -> list[int]:
        """The lengths to try to allocate, the best first."""
        group, masks = self._groups[number], self._plan.masks
        limits = [spec.max_shape[axis] for spec, axis, covered in masks if covered == number and spec.max_shape]
        limits += [group.max_shape[group.length_axis or 0] + 1] if group.max_shape else []
        doubled = max(_LEAST_ROOM, 1 << needed.bit_length())
        return [*([max(min(limits), needed)] if limits else []), doubled, needed]

    def _moved(self, group: Group, block: Any, length: int, rooms: Sequence[int]) -> Any:
        axis, used = 1 + (group.length_axis or 0), _positions(group, length)
        for room in rooms:
            with suppress(MemoryError, DeviceError):
                moved = self._empty((*block.shape[:axis], room, *block.shape[axis + 1 :]), group.dtype)
                break
        else:
            raise DeviceError(f"There is no memory for a cache of {rooms[-1]} positions. Cut it back, or reset it.")
        moved[used] = self._arrays.to_host(block)[used]
        return moved

    def _picked(self, group: Group, block: Any, length: int, rows: Sequence[int]) -> Any:
        axis, used = 1 + (group.batch_axis or 0), _positions(group, length)
        picked = self._empty((*block.shape[:axis], len(rows), *block.shape[axis + 1 :]), group.dtype)
        _copy_rows(group, picked[used], self._arrays.to_host(block)[used], enumerate(rows))
        return picked


def _cannot_cut(reason: str) -> UsageError:
    return UsageError(f"{reason}, so it cannot be cut back. Keep a `copy()` of the context to return to.")


def _positions(group: Group, end: int | None = None, start: int = 0) -> tuple[slice, ...]:
    """The part of a block that has these positions."""
    return tuple(
        slice(start, end) if axis == group.length_axis else slice(None) for axis in range(-1, len(group.shape))
    )


def _copy_rows(group: Group, target: Any, source: Any, moves: Iterable[tuple[int, int]]) -> None:
    """Each move is a row of the target's batch and a row of the source's."""
    axis, whole = 1 + (group.batch_axis or 0), _positions(group)
    for move in moves:
        to, of = ((*whole[:axis], slice(row, row + 1), *whole[axis + 1 :]) for row in move)
        target[to] = source[of]


def _with_block(held: Held, number: int, block: Any) -> Held:
    return held._replace(blocks=(*held.blocks[:number], block, *held.blocks[number + 1 :]))


def _all_alike(group: Group, tensors: Mapping[str, Any]) -> list[Any]:
    """The group's tensors, which must all be there and have one shape."""
    first = next(spec.name for spec in group.specs if spec.name in tensors)
    for name in (spec.name for spec in group.specs):
        if name not in tensors:
            raise DataError(f"State {first!r} is given without {name!r}. Give both, or neither.")
        if tensors[name].shape != tensors[first].shape:
            shapes = (format_shape(tensors[each].shape) for each in (first, name))
            raise DataError(f"State {first!r} and {name!r} must have one shape, not {' and '.join(shapes)}.")
    return [tensors[spec.name] for spec in group.specs]
