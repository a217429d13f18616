"""What each operation on sizes means, for numbers and for arrays. A division by zero gives zero."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Functions = dict[str, Callable[..., Any]]

PREDICATES = ("less", "equal", "positive", "zero")
WHOLE_RESULTS = (*PREDICATES, "floor", "argmin")
REAL_RESULTS = ("divide", "sqrt", "single")

_ON_BOTH: Functions = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": operator.lt,
    "equal": operator.eq,
    "positive": lambda x: x > 0,
    "zero": lambda x: x == 0,
}
ON_NUMBERS: Functions = _ON_BOTH | {
    "divide": lambda a, b: a / b if b else 0.0,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "minimum": min,
    "maximum": max,
    "choose": lambda condition, a, b: a if condition else b,
    "floor": lambda x: math.floor(x) if math.isfinite(x) else 0,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "single": lambda x: float(np.float32(x)),
}
ON_ARRAYS: Functions = _ON_BOTH | {
    "divide": lambda a, b: np.where(b == 0, 0.0, a / np.where(b == 0, 1, b)),
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "choose": np.where,
    "floor": lambda x: np.floor(x).astype(np.int64),
    "sqrt": np.sqrt,
    "single": lambda x: np.asarray(x, np.float32).astype(np.float64),
    "arange": np.arange,
    "join": lambda *parts: np.concatenate([np.ravel(part) for part in parts]),
    "view": lambda x: x,
    "total": lambda x: np.sum(x).item(),
    "argmin": lambda x: int(np.argmin(x)),
}
