"""TensorRT's NMS plugins: their settings, and their meaning in standard operators.

ONNX's NonMaxSuppression differs from both in its thresholds, its limits and its areas, so a Loop does the suppressing.

EfficientNMS keeps a score at or over its threshold, and drops a box at or over its IoU. BatchedNMS needs more than
each. Of equal scores, the first takes the earlier box, where TensorRT's order can vary, and the second the earlier
class. Arithmetic is FP32 for any input, so `scoreBits` has no effect.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

EFFICIENT, BATCHED, BATCHED_DYNAMIC = "EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"

EFFICIENT_SETTINGS = {
    "score_threshold": 0.5,
    "iou_threshold": 0.5,
    "max_output_boxes": 100,
    "background_class": -1,
    "score_activation": 0,
    "class_agnostic": 0,
    "box_coding": 0,
}
BATCHED_SETTINGS = {
    "shareLocation": 1,
    "backgroundLabelId": -1,
    "numClasses": int,
    "topK": int,
    "keepTopK": int,
    "scoreThreshold": float,
    "iouThreshold": float,
    "isNormalized": 1,
    "clipBoxes": 1,
    "scoreBits": 16,
    "caffeSemantics": 1,
}
EFFICIENT_CANDIDATES = 5000
"""How many of an image's highest scores the plugin looks at, on any GPU but a Jetson TX1's or TX2's."""
_MOST_DETECTIONS = 1 << 24
_LEAST_LOGIT = -32768.0

_Settings = Mapping[str, Any]


def most_detections(settings: _Settings) -> int:
    return int(settings["keepTopK" if "keepTopK" in settings else "max_output_boxes"])


def problem_with(settings: _Settings) -> str:
    if not 1 <= most_detections(settings) <= _MOST_DETECTIONS:
        return f"it must keep from 1 to {_MOST_DETECTIONS:,} boxes"
    if settings.get("keepTopK", 0) > settings.get("topK", 0):
        return "its keepTopK must not be over its topK"
    return "" if settings.get("box_coding", 0) in (0, 1) else "its box_coding must be 0 or 1"


def least_raw_score(settings: _Settings) -> float:
    """With a sigmoid, EfficientNMS compares the scores before it."""
    least = np.float32(settings["score_threshold"])
    if not settings["score_activation"]:
        return float(least)
    return _LEAST_LOGIT if least <= 0 else math.inf if least >= 1 else float(np.float32(math.log(least / (1 - least))))


def pixel_margins(settings: _Settings) -> tuple[int, int]:
    """What BatchedNMS adds to each side of a box, and of an intersection."""
    in_pixels = not settings["isNormalized"]
    return int(in_pixels), int(in_pixels and bool(settings["caffeSemantics"]))


# B images, N boxes, C classes. An image has G groups that are suppressed apart, each with M candidates.
_READING = """
    zero = Constant <value = int64 {{0}}> ()
    one = Constant <value = int64 {{1}}> ()
    last = Constant <value = int64[1] {{-1}}> ()
    four = Constant <value = int64[1] {{4}}> ()
    square = Constant <value = int64[2] {{2, 2}}> ()
    rows = Constant <value = int64[2] {{0, -1}}> ()
    most = Constant <value = int64[1] {{{most}}}> ()
    nought = Constant <value = float {{0}}> ()
    half = Constant <value = float {{0.5}}> ()
    lowest = Constant <value = float {{-inf}}> ()
    least_score = Constant <value = float {{{least_score!r}}}> ()
    background = Constant <value = int64 {{{background}}}> ()

    bn = Shape <end = 2> (boxes)
    box_shape = Shape <start = 2> (boxes)
    box_size = ReduceProd (box_shape)
    box_classes = Div (box_size, four)
    pairs_shape = Concat <axis = 0> (bn, box_classes, square)
    boxes32 = Cast <to = 1> (boxes)
    pairs = Reshape <allowzero = 1> (boxes32, pairs_shape)
    first = Gather <axis = 3> (pairs, zero)
    second = Gather <axis = 3> (pairs, one)

    bnc = Shape <end = 3> (scores)
    c = Shape <start = 2, end = 3> (scores)
    class_count = Squeeze (c)
    class_numbers = Range (zero, class_count, one)
    scores32 = Cast <to = 1> (scores)
    scores_bnc = Reshape <allowzero = 1> (scores32, bnc)
    is_high = {passes} (scores_bnc, least_score)
    is_background = Equal (class_numbers, background)
    is_object = Not (is_background)
    is_candidate = And (is_high, is_object)
    passing = Where (is_candidate, scores_bnc, lowest)
    score_pads = Constant <value = int64[6] {{0, 0, 0, 0, {most}, 0}}> ()
    padded_scores = Pad (passing, score_pads, lowest)
"""
_ANCHORS = """
    anchors_bn = Shape <end = 2> (anchors)
    one_pair = Constant <value = int64[3] {{1, 2, 2}}> ()
    anchor_shape = Concat <axis = 0> (anchors_bn, one_pair)
    anchors32 = Cast <to = 1> (anchors)
    anchor_pairs = Reshape <allowzero = 1> (anchors32, anchor_shape)
    anchor_first = Gather <axis = 3> (anchor_pairs, zero)
    anchor_second = Gather <axis = 3> (anchor_pairs, one)
"""
_AROUND_CENTRES = """
    reach = Mul (sizes, half)
    start = Sub (centres, reach)
    end = Add (centres, reach)
"""
_DECODINGS = {  # By whether boxes are centres and sizes, and whether they have anchors.
    (False, False): "start = Identity (first)  end = Identity (second)",
    (True, False): "centres = Identity (first)  sizes = Identity (second)" + _AROUND_CENTRES,
    (False, True): _ANCHORS
    + """
    box_start = Min (first, second)
    box_end = Max (first, second)
    anchor_start = Min (anchor_first, anchor_second)
    anchor_end = Max (anchor_first, anchor_second)
    start = Add (box_start, anchor_start)
    end = Add (box_end, anchor_end)
""",
    (True, True): _ANCHORS
    + """
    shifts = Mul (first, anchor_second)
    centres = Add (shifts, anchor_first)
    growth = Exp (second)
    sizes = Mul (anchor_second, growth)
"""
    + _AROUND_CENTRES,
}
_RANKING = """
    corners = Concat <axis = 3> (start, end)
    box_pads = Constant <value = int64[8] {{0, 0, 0, 0, 0, {most}, 0, 0}}> ()
    padded_corners = Pad (corners, box_pads)
    group_size = Shape <start = 2> (grouped)
    most_candidates = Constant <value = int64[1] {{{candidates}}}> ()
    room = Max (most_candidates, most)
    m = Min (group_size, room)
    ranked, places = TopK (grouped, m)
"""
_IMAGES_AS_GROUPS = (
    """
    one_group = Constant <value = int64[3] {{0, 1, -1}}> ()
    grouped = Reshape (padded_scores, one_group)
"""
    + _RANKING
    + """
    box_numbers = Div (places, c)
    labels = Mod (places, c)
"""
)
_CLASSES_AS_GROUPS = (
    "grouped = Transpose <perm = [0, 2, 1]> (padded_scores)"
    + _RANKING
    + """
    box_numbers = Identity (places)
    class_column = Unsqueeze (class_numbers, last)
    bgm = Shape (places)
    labels = Expand (class_column, bgm)
"""
)
_SUPPRESSING = """
    box_labels = Mod (labels, box_classes)
    box_column = Unsqueeze (box_numbers, last)
    label_column = Unsqueeze (box_labels, last)
    box_places = Concat <axis = 3> (box_column, label_column)
    candidates = GatherND <batch_dims = 1> (padded_corners, box_places)
    two = Add (one, one)
    three = Add (two, one)
    x1 = Gather <axis = 3> (candidates, zero)
    y1 = Gather <axis = 3> (candidates, one)
    x2 = Gather <axis = 3> (candidates, two)
    y2 = Gather <axis = 3> (candidates, three)
    left = Min (x1, x2)
    right = Max (x1, x2)
    top = Min (y1, y2)
    bottom = Max (y1, y2)
    area_margin = Constant <value = float {{{area_margin}}}> ()
    overlap_margin = Constant <value = float {{{overlap_margin}}}> ()
    most_overlap = Constant <value = float {{{most_overlap!r}}}> ()
    across_classes = Constant <value = bool {{{across_classes}}}> ()
    dx = Sub (x2, x1)
    dy = Sub (y2, y1)
    bare_widths = Abs (dx)
    bare_heights = Abs (dy)
    widths = Add (bare_widths, area_margin)
    heights = Add (bare_heights, area_margin)
    areas = Mul (widths, heights)

    candidate_count = Squeeze (m)
    ranks = Range (zero, candidate_count, one)
    is_early = Less (ranks, most_candidates)
    is_real = Greater (ranked, lowest)
    all_open = And (is_real, is_early)
    none_kept = Xor (all_open, all_open)
    steps = Squeeze (most)
    always = Constant <value = bool {{1}}> ()
    undecided, kept = Loop (steps, always, all_open, none_kept) <body = keep_best (
        int64 step, bool go, bool[?, ?, ?] open, bool[?, ?, ?] kept_before
    ) => (bool again, bool[?, ?, ?] still_open, bool[?, ?, ?] kept_after) {{
        open_flags = Cast <to = 1> (open)
        best = ArgMax <axis = 2> (open_flags)
        is_best = Equal (ranks, best)
        is_new = And (is_best, open)
        kept_after = Or (kept_before, is_new)
        best_left = GatherElements <axis = 2> (left, best)
        best_right = GatherElements <axis = 2> (right, best)
        best_top = GatherElements <axis = 2> (top, best)
        best_bottom = GatherElements <axis = 2> (bottom, best)
        best_area = GatherElements <axis = 2> (areas, best)
        best_label = GatherElements <axis = 2> (labels, best)
        inner_left = Max (left, best_left)
        inner_right = Min (right, best_right)
        inner_top = Max (top, best_top)
        inner_bottom = Min (bottom, best_bottom)
        bare_width = Sub (inner_right, inner_left)
        bare_height = Sub (inner_bottom, inner_top)
        shorter = Min (bare_width, bare_height)
        meets = GreaterOrEqual (shorter, nought)
        width = Add (bare_width, overlap_margin)
        height = Add (bare_height, overlap_margin)
        product = Mul (width, height)
        shared = Where (meets, product, overlap_margin)
        both = Add (areas, best_area)
        union = Sub (both, shared)
        has_union = Greater (union, nought)
        ratio = Div (shared, union)
        overlap = Where (has_union, ratio, nought)
        is_close = {passes} (overlap, most_overlap)
        is_alike = Equal (labels, best_label)
        is_rival = Or (is_alike, across_classes)
        is_dropped = And (is_close, is_rival)
        is_decided = Or (is_dropped, is_best)
        is_spared = Not (is_decided)
        still_open = And (open, is_spared)
        flags_left = Cast <to = 1> (still_open)
        any_left = ReduceMax <keepdims = 0> (flags_left)
        again = Cast <to = 9> (any_left)
    }}>

    kept_scores = Where (kept, ranked, lowest)
    image_scores = Reshape (kept_scores, rows)
    raw_scores, order = TopK (image_scores, most)
    is_found = Greater (raw_scores, lowest)
    found_flags = Cast <to = 6> (is_found)
    count = ReduceSum <keepdims = {count_has_axis}> (found_flags, last)
    activated = {activation} (raw_scores)
    found_scores = Where (is_found, activated, nought)
    detected_scores = CastLike (found_scores, boxes)
    image_labels = Reshape (labels, rows)
    picked_labels = GatherElements <axis = 1> (image_labels, order)
    no_label = Constant <value = int64 {{{no_label}}}> ()
    found_labels = Where (is_found, picked_labels, no_label)
    boxes_shape = Concat <axis = 0> (rows, four)
    image_boxes = Reshape (candidates, boxes_shape)
    order_column = Unsqueeze (order, last)
    picked_boxes = GatherND <batch_dims = 1> (image_boxes, order_column)
    found_column = Unsqueeze (is_found, last)
    found_boxes = Where (found_column, picked_boxes, nought)
"""
_OUTPUTS = "count, detected_boxes, detected_scores, detected_classes"


def efficient_text(settings: _Settings, inputs: int) -> str:
    has_anchors = inputs > 2
    body = (_READING + _DECODINGS[bool(settings["box_coding"]), has_anchors] + _IMAGES_AS_GROUPS + _SUPPRESSING).format(
        most=settings["max_output_boxes"],
        candidates=EFFICIENT_CANDIDATES,
        least_score=least_raw_score(settings),
        most_overlap=settings["iou_threshold"],
        passes="GreaterOrEqual",
        background=settings["background_class"],
        across_classes=int(bool(settings["class_agnostic"])),
        area_margin=0,
        overlap_margin=0,
        activation="Sigmoid" if settings["score_activation"] else "Identity",
        count_has_axis=1,
        no_label=0,
    )
    return f"""(boxes, scores{", anchors" * has_anchors}) => ({_OUTPUTS}) {{{body}
    detected_boxes = CastLike (found_boxes, boxes)
    detected_classes = Cast <to = 6> (found_labels)
}}"""


def batched_text(settings: _Settings, inputs: int, is_dynamic: bool) -> str:
    area_margin, overlap_margin = pixel_margins(settings)
    body = (_READING + _DECODINGS[False, False] + "\n" + _CLASSES_AS_GROUPS + _SUPPRESSING).format(
        most=settings["keepTopK"],
        candidates=settings["topK"],
        least_score=settings["scoreThreshold"],
        most_overlap=settings["iouThreshold"],
        passes="Greater",
        background=settings["backgroundLabelId"],
        across_classes=0,
        area_margin=area_margin,
        overlap_margin=overlap_margin,
        activation="Identity",
        count_has_axis=int(is_dynamic),
        no_label=-1,
    )
    return f"""(boxes, scores) => ({_OUTPUTS}) {{{body}
    unit = Add (half, half)
    final_boxes = {"Clip (found_boxes, nought, unit)" if settings["clipBoxes"] else "Identity (found_boxes)"}
    detected_boxes = CastLike (final_boxes, boxes)
    detected_classes = CastLike (found_labels, boxes)
}}"""
