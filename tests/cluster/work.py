"""Work that a Ray worker can import."""

import os
import time

import numpy as np

from halfstep.errors import DataError


def square(number):
    if number < 0:
        raise DataError(f"{number} is negative.")
    time.sleep(0.001)  # So that every node gets a share.
    return np.array(number**2 + float(os.environ.get("ROUNDING", 0)))
