"""Which DLA is simulated, and how."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

from halfstep.errors import UsageError, check_choice

DEVICE = "dla-sim"
GPU = "gpu"
"""The backend of a layer that falls back, and the arithmetic that it gets."""
CHIPS = ("xavier", "orin")
LARGEST_BATCH = 4096
ARITHMETICS = {
    GPU: "documented for the GPU, which NVIDIA says the DLA does not match bit for bit",
    "nvdla": "documented for the open NVDLA, and unconfirmed for Xavier and Orin",
    "fp16-rescale": "a user's conjecture",
    "int16-accumulator": "ruled out by NVDLA's documents, and kept for comparison",
}
"""Each model of the arithmetic, and how much is known of it."""
KEYWORDS = {
    "dla": "chip",
    "dla_arithmetic": "arithmetic",
    "dla_max_batch": "max_batch",
    "allow_gpu_fallback": "gpu_fallback",
}
"""The public name of each option."""


@dataclass(frozen=True)
class DlaOptions:
    chip: str = "orin"
    arithmetic: str = "nvdla"
    max_batch: int = LARGEST_BATCH
    gpu_fallback: bool = False

    def __post_init__(self) -> None:
        check_choice("--dla", self.chip, CHIPS)
        check_choice("--dla-arithmetic", self.arithmetic, ARITHMETICS)
        if not (isinstance(self.max_batch, Integral) and 1 <= self.max_batch <= LARGEST_BATCH):
            raise UsageError(
                f"--dla-max-batch must be a whole number from 1 to {LARGEST_BATCH}, not {self.max_batch!r}."
            )

    def updated(self, keywords: Mapping[str, Any]) -> Self:
        """Keywords that are None, or are not the DLA's, change nothing."""
        return replace(self, **{KEYWORDS[name]: keywords[name] for name in KEYWORDS if keywords.get(name) is not None})
