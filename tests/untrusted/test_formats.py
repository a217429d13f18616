"""Seeded damage to each format gives a result or one of our errors. HALFSTEP_FUZZ multiplies the number of files."""

import os
from contextlib import suppress
from random import Random

import pytest

from halfstep import HalfstepError
from tests.untrusted.formats import FORMATS

FILES = 40 * int(os.environ.get("HALFSTEP_FUZZ", "1"))


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_files(tmp_path, name):
    write, read = FORMATS[name]
    read(write(tmp_path, None))
    refused = 0
    for seed in range(FILES):
        path = write(tmp_path, Random(seed))
        refused += 1
        with suppress(HalfstepError):
            read(path)
            refused -= 1
    assert refused or name == "log"  # Any part of a log is a log.
