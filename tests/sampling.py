"""A sweep that repeats for each instruction set is sampled, unless HALFSTEP_TEST_ALL is set."""

import os


def sample(names, one_in, turn=0, always=()):
    """Neighbours in a sweep differ in type or in an edge, and successive turns take other ones."""
    if os.environ.get("HALFSTEP_TEST_ALL"):
        return list(names)
    return [name for index, name in enumerate(names) if (index + turn) % one_in == 0 or name in always]
