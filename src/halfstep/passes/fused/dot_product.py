"""Scaled dot-product attention, as the nodes that lowering makes one layer of."""

import numpy as np

from halfstep.passes.editor import Editor, Steps
from halfstep.passes.fused.heads import known_size


class DotProduct:
    """The scores, in FP32, as each step changes them. Every tensor given or returned has four axes, the heads second.

    Heads of queries that share their keys get an axis of their own, so that the keys are broadcast and not copied.
    """

    def __init__(
        self,
        editor: Editor,
        steps: Steps,
        query: str,
        key: str,
        scale: float | None,
        heads: int = 1,
        key_heads: int = 1,
    ) -> None:
        """The counts of heads matter only if they differ."""
        self._editor, self._steps = editor, steps
        self._heads, self._key_heads, self._is_grouped = heads, key_heads, heads != key_heads
        self._row_factors: str | None = None
        if scale is None:
            factor = steps.add("Reciprocal", steps.add("Sqrt", steps.cast(steps.size(query, -1), np.float32)))
        else:
            factor = steps.constant(scale, np.float32)
        columns = self._shared(steps.add("Transpose", steps.cast(key, np.float32), perm=(0, 1, 3, 2)))
        self._scores = steps.add(
            "Mul", steps.add("MatMul", self._grouped(steps.cast(query, np.float32)), columns), factor
        )

    @property
    def scores(self) -> str:
        return self._ungrouped(self._zero_without_keys(self._scores))

    def cap(self, softcap: float) -> None:
        if softcap > 0:
            steps, limit = self._steps, self._steps.constant(softcap, np.float32)
            self._scores = steps.add("Mul", steps.add("Tanh", steps.add("Div", self._scores, limit)), limit)

    def add(self, bias: str, like: str | None = None) -> None:
        """`like` is the model's tensor that the bias comes from. Without one, all heads share the bias."""
        self._scores = self._steps.add("Add", self._scores, self._spread(self._steps.cast(bias, np.float32), like))

    def keep(self, allowed: str, like: str | None = None, otherwise: str | None = None) -> None:
        """The other scores become minus infinity, or `otherwise`, which has every head."""
        fill = self._grouped(otherwise) if otherwise else self._steps.constant(-np.inf, np.float32)
        self._scores = self._steps.add("Where", self._spread(allowed, like), self._scores, fill)

    def normalise(self, has_keys: str | None = None, like: str | None = None) -> str:
        """Returns the softmax's own result. A row that `has_keys` rules out gives zeros, and any other keeps a NaN."""
        steps = self._steps
        if has_keys:
            has_keys = self._spread(has_keys, like)
            self._scores = steps.add("Where", has_keys, self._scores, steps.constant(0, np.float32))
            self._row_factors = steps.cast(has_keys, np.float32)
        self._scores = steps.add("Softmax", self._scores, axis=-1)
        return self._scores

    def weighted(self, value: str, dtype: np.dtype | None) -> str:
        sums = self._steps.add("MatMul", self._scores, self._shared(self._steps.cast(value, np.float32)))
        return self._ungrouped(self._steps.cast(self._zero_without_keys(sums), dtype))

    def _zero_without_keys(self, x: str) -> str:
        """By a product, as a plan would not narrow the result of a Where."""
        return self._steps.add("Mul", x, self._row_factors) if self._row_factors else x

    def _spread(self, x: str, like: str | None) -> str:
        if (
            not self._is_grouped
            or like is None
            or self._editor.rank(like) in (1, 2)
            or known_size(self._editor, like, -3) == 1
        ):
            return self._shared(x)
        return self._grouped(self._steps.add("Expand", x, self._steps.integers(self._heads, 1, 1)))

    def _shared(self, x: str) -> str:
        return self._steps.unsqueeze(x, 2) if self._is_grouped else x

    def _grouped(self, x: str) -> str:
        return self._with_heads_as(x, 1, self._key_heads, self._heads // self._key_heads) if self._is_grouped else x

    def _ungrouped(self, x: str) -> str:
        return self._with_heads_as(x, 2, self._heads) if self._is_grouped else x

    def _with_heads_as(self, x: str, old_axes: int, *sizes: int) -> str:
        """A Reshape copies free sizes only in place, so the heads go last for it."""
        steps = self._steps
        last = steps.add("Transpose", x, perm=(0, old_axes + 1, old_axes + 2, *range(1, old_axes + 1)))
        reshaped = steps.add("Reshape", last, steps.integers(0, 0, 0, *sizes))
        return steps.add("Transpose", reshaped, perm=(0, *range(3, 3 + len(sizes)), 1, 2))


def places(steps: Steps, x: str, axis: int) -> str:
    """The numbers of the tokens of queries or keys, along one axis of the scores."""
    return steps.unsqueeze(steps.count_to(steps.size(x, 2)), *(each for each in range(4) if each != axis))


def by_sample(steps: Steps, numbers: str) -> str:
    """One integer for each sample, shaped to broadcast against the scores."""
    return steps.add("Reshape", steps.cast(numbers, np.int64), steps.integers(-1, 1, 1, 1))
