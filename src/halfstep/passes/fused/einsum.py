"""An Einsum of two tensors that is a matrix product."""

import math
import string

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps
from halfstep.passes.fused.heads import known_size


def einsum(editor: Editor, node: Node, steps: Steps) -> str | None:
    """As a MatMul between transposes. Diagonals, outer products and sums over one side stay for ONNX Runtime."""
    if len(node.inputs) != 2 or not (
        terms := _einsum_terms(node.attributes["equation"], *map(editor.rank, node.inputs))
    ):
        return None
    left, right, result = terms
    summed = [letter for letter in left if letter not in result]
    if not summed or set(summed) != set(right) - set(result):
        return None
    sides = list(zip(node.inputs, (left, right), strict=True))
    first, second = _broadcast(editor, steps, summed, *sides), _broadcast(editor, steps, summed, *sides[::-1])
    row = [letter for letter in result if letter not in right][-1:]
    column = [letter for letter in result if letter not in left][-1:]
    batch = [letter for letter in result if letter not in row + column]
    depth = _merged_size(editor, summed, sides)

    def matrices(name: str, letters: str, kept: list[str]) -> tuple[str, int]:
        """As [batch..., kept, summed], with size 1 where it lacks a letter. Leading ones are left to broadcasting."""
        wanted = batch + (kept or [""])
        while wanted[0] not in [*letters, ""]:
            wanted = wanted[1:]
        present = [letter for letter in wanted if letter and letter in letters]
        name = steps.add("Transpose", name, perm=tuple(letters.index(letter) for letter in present + summed))
        if len(summed) > 1:
            name = steps.add("Reshape", name, steps.integers(*[0] * len(present), depth))
        if absent := [axis for axis, letter in enumerate(wanted) if letter not in present]:
            name = steps.add("Unsqueeze", name, steps.integers(*absent))
        return name, len(wanted) + 1

    (a, _), (b, rank) = matrices(first, left, row), matrices(second, right, column)
    y = matmul = steps.add("MatMul", a, steps.add("Transpose", b, perm=(*range(rank - 2), rank - 1, rank - 2)))
    if spare := [axis for axis, letters in ((-2, row), (-1, column)) if not letters]:
        y = steps.add("Squeeze", y, steps.integers(*spare))
    if (order := batch + row + column) != list(result):
        steps.add("Transpose", y, perm=tuple(map(order.index, result)))
    return matmul


def _merged_size(editor: Editor, summed: list[str], sides: list[tuple[str, str]]) -> int:
    """Of the summed axes together, or -1 if it is not known. A Reshape cannot find it for an empty batch."""
    sizes = [{known_size(editor, name, letters.index(letter)) for name, letters in sides} for letter in summed]
    known = [max(filter(None, both), default=0) for both in sizes]
    is_known = all(size > (None in both) for size, both in zip(known, sizes, strict=True))
    return math.prod(known) if is_known else -1


def _broadcast(editor: Editor, steps: Steps, summed: list[str], ours: tuple[str, str], theirs: tuple[str, str]) -> str:
    """One operand, widened along the summed axes where it may be 1 and the other is not. Each is a name and letters.

    A lone free axis is left to the MatMul, which refuses unequal sizes. Several merge, which would hide that.
    """
    (name, letters), (other, other_letters) = ours, theirs

    def may_widen(letter: str) -> bool:
        size, other_size = (known_size(editor, x, term.index(letter)) for x, term in (ours, theirs))
        return (size == 1 and other_size != 1) or (size is None and other_size is None and len(summed) > 1)

    if not (widened := set(filter(may_widen, summed))):
        return name
    sizes = (steps.size(other, other_letters.index(each)) if each in widened else steps.integers(1) for each in letters)
    return steps.add("Expand", name, steps.add("Concat", *sizes, axis=0))


def _einsum_terms(equation: str, *ranks: int | None) -> tuple[str, str, str] | None:
    """The letters of each input and of the result, with an ellipsis spelled out."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    known = [rank for rank in ranks if rank is not None]
    if not len(terms) == len(known) == 2:
        return None
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, known, strict=True)]
    spare = string.digits[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    left, right = (term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True))
    result = result.replace("...", spare)
    is_plain = all(len(set(term)) == len(term) for term in (left, right, result)) and set(result) <= set(left + right)
    return (left, right, result) if is_plain and [len(left), len(right)] == known else None
