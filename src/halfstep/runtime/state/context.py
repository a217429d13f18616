"""The context that users hold."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from halfstep.errors import DataError, UsageError
from halfstep.ir.graph import TensorSpec
from halfstep.ir.state import BRANCH_SWITCH, state_pairs, usual_output
from halfstep.runtime.compiler import Compiler, checked_inputs
from halfstep.runtime.state.held import Held
from halfstep.runtime.state.stepper import Stepper

_IN_USE = "Another thread is using this context. Give each thread its own, from `engine.context()` or `copy()`."


class Context:
    """The state of one sequence or stream, or of a batch of them. Get one from `Engine.context`.

    It serves one thread at a time. Whatever raises an error leaves its state as it was.
    """

    def __init__(self, stepper: Stepper, start: Held, held: Held) -> None:
        self._stepper, self._store, self._start = stepper, stepper.store, start
        self._held = self._before = held
        """The second is what to go back to, if a call that has returned turns out to have failed."""
        self._queue = stepper.arrays.new_queue()
        self._lock = threading.RLock()  # Wherever Ctrl-C strikes, its thread can use the context again.

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._stepper.plan.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._stepper.plan.outputs

    @property
    def length(self) -> int:
        """How many positions the cache has seen. It stays 0 for state that is no cache."""
        return self._held.length

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """As `Engine.run`, but the state is neither taken nor returned."""
        if not self._lock.acquire(blocking=False):
            raise UsageError(_IN_USE)
        held = self._held
        try:
            results, after = self._stepper.run(feed, out, held, self._queue)
            if failure := self._queue.accept():
                held = self._before
                raise failure
            self._before, self._held = held, after
            return results
        except BaseException:
            self._held = held
            self._settle()
            raise
        finally:
            self._lock.release()

    def reset(self) -> None:
        """Go back to the state that the context started with."""
        with self._changing(forgets_failure=True):
            self._held = self._store.copied(self._start)

    def copy(self) -> "Context":
        """Another context with the same state, which then goes its own way."""
        with self._changing():
            return Context(self._stepper, self._start, self._store.copied(self._held))

    def truncate(self, length: int) -> None:
        """Keep the first `length` positions of the cache."""
        with self._changing():
            if not _is_whole(length) or not 0 <= length <= self._held.length:
                raise UsageError(f"The context holds {self.length} positions, so it cannot be cut to {length!r}.")
            self._held = self._store.truncated(self._held, int(length))

    def reorder(self, rows: Sequence[int] | np.ndarray) -> None:
        """Row i of the batch becomes what row `rows[i]` was. Rows may be repeated or left out."""
        with self._changing():
            if (batch := self._store.batch(self._held)) is None:
                raise UsageError("The context has no rows to reorder: it has not run yet, or has no clear batch axis.")
            picks = self._stepper.arrays.to_host(rows)
            picks = picks.tolist() if hasattr(picks, "tolist") else picks
            is_list = isinstance(picks, Sequence) and all(map(_is_whole, picks))
            if not is_list or not picks or not 0 <= min(picks) <= max(picks) < batch:
                raise UsageError(f"The rows must be a list of whole numbers from 0 to {batch - 1}, not {rows!r:.80}.")
            if [*picks] != [*range(batch)]:
                self._store.check_rows(self._held, batch, len(picks))
                with self._store.reordering(self._held, picks, batch) as reordered:
                    self._held = reordered

    def state(self) -> dict[str, np.ndarray]:
        """A copy of each tensor, by its input's name, as `Engine.run` and `Engine.context` take them."""
        with self._changing():
            tensors, to_host = self._store.tensors(self._held), self._stepper.arrays.to_host
            return {name: np.array(to_host(tensor)) for name, tensor in tensors.items()}

    def __copy__(self) -> "Context":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "Context":
        return self.copy()

    def __reduce__(self) -> tuple:
        raise UsageError("A context cannot be pickled. Pickle its `state()`, and give that to `engine.context`.")

    def __repr__(self) -> str:
        count = sum(len(group.specs) for group in self._stepper.plan.groups)
        return f"<Context of {count} tensors, length {self.length}>"

    @contextmanager
    def _changing(self, forgets_failure: bool = False) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise UsageError(_IN_USE)
        try:
            if forgets_failure:
                self._queue.settle()
            self._settle()
            yield
            self._before = self._held
        finally:
            self._lock.release()

    def _settle(self) -> None:
        """Wait for the device. If the last call that returned has failed since, undo it."""
        if failure := self._queue.settle():
            self._held = self._before
            raise failure


class Contexts:
    """Makes an engine's contexts."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._steppers: dict[frozenset[str], Stepper] = {}
        """By the inputs that they hold though no output feeds them."""

    def new(self, start: Mapping[str, Any] | None) -> Context:
        pairs = state_pairs(self._compiler.file.graph)
        if not pairs:
            raise UsageError(
                "The engine has no state. Build or load it with --state OUTPUT=INPUT, which says what output feeds "
                "what input. Only `present.*` and `past_key_values.*` pair by themselves."
            )
        tensors = self._checked({} if start is None else start, pairs)
        with self._compiler.toolchain.lock:
            if (held := frozenset(tensors.keys() - pairs.keys())) not in self._steppers:
                self._steppers[held] = Stepper(self._compiler, held)
        stepper = self._steppers[held]
        store = stepper.store
        first = stepper.counted(store.holding(tensors, store.unstarted), store.unstarted, None)
        return Context(stepper, first, store.copied(first))

    def _checked(self, start: Mapping[str, Any], pairs: Mapping[str, str]) -> dict[str, Any]:
        """By input. A tensor may go by the name of an output, even one that only another engine has."""
        if not isinstance(start, Mapping):
            raise DataError(f"The starting state must be a dictionary of arrays, not {type(start).__name__}.")
        graph, backend = self._compiler.file.graph, self._compiler.backend
        specs = {spec.name: spec for spec in graph.inputs if spec.shape is not None and spec.name != BRANCH_SWITCH}
        names = {usual_output(name): name for name in specs} | {output: name for name, output in pairs.items()}
        tensors = {name if name in specs else names.get(name, name): value for name, value in start.items()}
        if unknown := [name for name in tensors if name not in specs]:
            raise DataError(
                f"The starting state has {unknown[0]!r}, which is no input that a context can hold. "
                f"Its state is {', '.join(map(repr, [*pairs][:4]))}{', ...' * (len(pairs) > 4)}."
            )
        if len(tensors) < len(start):
            raise DataError("The starting state has a tensor twice, by its input's name and by its output's.")
        given = [replace(specs[name], min_shape=None) for name in tensors]
        return dict(zip(tensors, checked_inputs(given, tensors, backend.device_inputs(tensors, given)), strict=True))


def _is_whole(value: object) -> bool:
    """A mask of rows to keep would pass for a list of zeros and ones."""
    return isinstance(value, Integral) and not isinstance(value, bool)
