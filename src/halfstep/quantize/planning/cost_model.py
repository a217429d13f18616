"""A device's speeds, by which a plan is priced without timing anything, so that it can be made again."""

from dataclasses import dataclass

from halfstep.layers.kinds import Abilities


@dataclass(frozen=True)
class CostModel:
    bytes_per_second: float
    half_macs_per_second: float
    byte_macs_per_second: float
    """In INT8 or FP8."""
    launch_seconds: float
    abilities: Abilities
    """With which the device lowers a graph."""

    def seconds(self, bytes_moved: float, macs: float = 0, in_bytes: bool = False) -> float:
        """Of one kernel, which waits for memory or for arithmetic, whichever takes longer."""
        rate = self.byte_macs_per_second if in_bytes else self.half_macs_per_second
        return self.launch_seconds + max(bytes_moved / self.bytes_per_second, macs / rate)
