"""Turns layers round, so that each starts with the rows that the one before it left in the second-level cache.

A GPU starts a kernel's programs roughly in the order of their numbers. Results never depend on that order.
"""

from collections.abc import Sequence

from halfstep.backends.cuda.chains import Planned
from halfstep.backends.cuda.launch import Launch
from halfstep.backends.strided import Buffer
from halfstep.ir.sizes.arithmetic import typical

_LEAST_SHARE = 8  # A tensor that is under an eighth of a layer's largest, or of its weights, decides nothing.


def in_alternating_directions(planned: Sequence[Planned]) -> list[Planned]:
    last_visits: dict[Buffer, tuple[int, bool]] = {}
    """The position of the last layer that used each buffer, and whether it ran backwards."""
    turned = []
    for position, each in enumerate(planned):
        sizes = {buffer: typical(buffer.nbytes) for launch in each.launches for buffer in launch.buffers}
        large = [buffer for buffer, size in sizes.items() if size * _LEAST_SHARE >= max(sizes.values())]
        _, was_backwards = max((last_visits[at] for at in large if at in last_visits), default=(0, True))
        last_visits |= {buffer: (position, not was_backwards) for buffer in sizes if buffer.data is None}
        launches = [at if was_backwards or not isinstance(at, Launch) else at.backwards() for at in each.launches]
        turned.append(each._replace(launches=launches))
    return turned
