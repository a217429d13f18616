"""Chooses gains that raise a tensor's small channels towards its one scale, which itself stays as it is."""

from collections.abc import Callable, Mapping

import numpy as np

from halfstep.quantize.calibration.statistics import ChannelStatistics
from halfstep.quantize.formats.int8_balance import expected_sizes, static_error
from halfstep.quantize.plan import Gains, as_vector
from halfstep.quantize.planning.channel_groups import ChannelGroup
from halfstep.quantize.weighted import SMALLEST_SCALE, WEIGHT_LEVELS

_MOST_GAIN = 2.0**12
_MOST_HEADROOM = 2.0
_LEAST_BENEFIT = 1.2
"""How many times gains must shrink their readers' predicted squared error."""


def choose_gains(
    group: ChannelGroup, observed: Mapping[str, ChannelStatistics], limit_of: Callable[[str], float]
) -> dict[str, Gains]:
    """By source, or none if they would not pay. `observed` has the group's tensors that have scales."""
    room = np.full(1 + max(each.max(initial=0) for each in group.channels.values()), _MOST_GAIN)
    for tensor, channels in observed.items():
        readers = group.readers.get(tensor)
        sizes = expected_sizes(channels, channels.magnitude, readers) if readers else channels.magnitude
        np.minimum.at(room, group.channels[tensor].ravel(), limit_of(tensor) / np.maximum(sizes, SMALLEST_SCALE))
    room = np.maximum(room, 1)

    def error(gains: np.ndarray) -> float:
        steps = {name: limit_of(name) / WEIGHT_LEVELS / gains[group.channels[name].ravel()] for name in group.readers}
        return sum(static_error(observed[name], each, steps[name]) for name in steps for each in group.readers[name])

    # A channel's extreme is less sure than its tensor's, so one that is raised keeps some headroom.
    best = min(np.sqrt(room), room / np.minimum(room**0.25, _MOST_HEADROOM), key=error)
    if error(best) * _LEAST_BENEFIT > error(np.ones_like(room)):
        return {}
    numbers = {source: group.channels[source] for source in group.sources}
    return {source: Gains(as_vector(best[each.ravel()]), -each.ndim) for source, each in numbers.items()}
