"""Copies the operands of a product into scratch memory, in the type and layout that it reads."""

from halfstep.backends.cpu.code import Pointer, Span, Value
from halfstep.backends.cpu.convert import convert
from halfstep.backends.cpu.kernels.products import Product
from halfstep.layers.tensor import BYTES


def stage_run(source: Pointer, target: Pointer, count: Value) -> None:
    """Whole vectors are stored, so up to one is written past the end. Bytes are also read that far."""
    code = source.code
    width = code.isa.lanes * 4 // target.dtype.itemsize
    whole = ((offset, Span(width)) for offset in code.range(0, count, width))
    for offset, span in whole if source.dtype in BYTES else code.spans(count, width):
        (target + offset).store(convert((source + offset).load(span), target.dtype))


def clear_padding(row_end: Pointer, product: Product) -> None:
    """B is padded with zeros, which cancel any byte, but not a float that happens to be NaN."""
    if product.k_multiple > 1 and product.left not in BYTES:
        row_end.store(row_end.code.value(0, row_end.dtype), Span(product.k_multiple))


def stage_panel(
    source: Pointer, stride: Value, k: Value, columns: Value, target: Pointer, width: int, product: Product
) -> None:
    """Pack k rows of `columns` values as a panel `width` wide, padded with zeros."""
    code, depth = source.code, product.depth
    for is_whole in (True, False):
        with code.when(columns >= width if is_whole else columns < width):
            for first in code.range(0, padded_length(k, product), depth):
                rows = []
                for row in (first + each for each in range(depth)):
                    span = Span(width) if is_whole else code.first_lanes(columns, width)
                    values = convert((source + row.at_most(k - 1) * stride).load(span), target.dtype)
                    rows.append(values if product.k_multiple == 1 else (row < k).choose(values, 0))
                picks = [each * width + lane for lane in range(width) for each in range(depth)]
                (target + first * width).store(rows[0].lanes(picks, rows[-1]))


def padded_length(k: Value, product: Product) -> Value:
    return (k + (product.k_multiple - 1)) & -product.k_multiple
