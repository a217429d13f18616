"""The operators that lowering writes for results whose length the data decides. No file holds one.

Their definitions serve only where a whole stretch of a graph must run in ONNX Runtime, as between two sequences.
"""

from collections.abc import Mapping

DOMAIN = "halfstep"
NON_ZERO, NMS = "BoundedNonZero", "BoundedNonMaxSuppression"


def non_zero_text(settings: Mapping[str, float], inputs: int) -> str:
    """The coordinates [axes, elements + 1] are NonZero's, then zeros, and the count in the last column."""
    return """(mask) => (coordinates, count) {
    zero = Constant <value = int64[1] {0}> ()
    one = Constant <value = int64[1] {1}> ()
    found = NonZero (mask)
    axes = Shape <end = 1> (found)
    count64 = Shape <start = 1> (found)
    size = Size (mask)
    spare = Sub (size, count64)
    pads = Concat <axis = 0> (zero, zero, zero, spare)
    padded = Pad (found, pads)
    column_shape = Concat <axis = 0> (axes, one)
    column = Expand (count64, column_shape)
    whole = Concat <axis = 1> (padded, column)
    coordinates = Cast <to = 6> (whole)
    count = Cast <to = 6> (count64)
}"""


def nms_text(settings: Mapping[str, float], inputs: int) -> str:
    """The picks [batch, classes, at most `most`] are the boxes that each class keeps, and then -1."""
    limits = ", ".join(("limit", "overlap", "score")[: inputs - 3])
    return f"""(boxes, scores, most, {limits}) => (picks) {{
    zero = Constant <value = int64 {{0}}> ()
    one = Constant <value = int64 {{1}}> ()
    last = Constant <value = int64[1] {{-1}}> ()
    kept = NonMaxSuppression <center_point_box = {settings["center_point_box"]}> (boxes, scores, {limits})
    two = Add (one, one)
    images = Gather <axis = 1> (kept, zero)
    classes = Gather <axis = 1> (kept, one)
    chosen = Gather <axis = 1> (kept, two)
    class_count = Shape <start = 1, end = 2> (scores)
    image_rows = Mul (images, class_count)
    rows = Add (image_rows, classes)
    count = Size (rows)
    order = Range (zero, count, one)
    row_shape = Shape <end = 2> (scores)
    row_count = ReduceProd (row_shape)
    beyond = Expand (count, row_count)
    starts = ScatterElements <reduction = "min"> (beyond, rows, order)
    own_starts = Gather (starts, rows)
    ranks = Sub (order, own_starts)
    box_count = Shape <start = 2> (scores)
    room = Min (box_count, most)
    row_places = Mul (rows, room)
    places = Add (row_places, ranks)
    size = Mul (row_count, room)
    nothing = Expand (last, size)
    flat = ScatterElements (nothing, places, chosen)
    shape = Concat <axis = 0> (row_shape, room)
    picks64 = Reshape <allowzero = 1> (flat, shape)
    picks = Cast <to = 6> (picks64)
}}"""
