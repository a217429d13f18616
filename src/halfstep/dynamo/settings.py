"""The `mode` and `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from halfstep.arguments.checks import check_count
from halfstep.errors import UsageError, check_choice
from halfstep.overwrites import FilePath
from halfstep.quantize.calibration.calibrators import CALIBRATORS
from halfstep.quantize.formats.table import PRECISIONS, format_named

_MODES = "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"
"""Inductor's. An engine is always tuned, and on a GPU always uses CUDA graphs."""


@dataclass(frozen=True)
class Settings:
    precision: str = "fp32"
    calib_calls: int | None = None
    calibrator: str | None = None
    threads: int | None = None
    timing_cache: FilePath | None = None
    no_fallback: bool = False
    weight_check: str = "values"


def read_settings(mode: str | None, options: Mapping[str, Any]) -> Settings:
    check_choice("mode", mode or "default", _MODES)
    names = [field.name for field in fields(Settings)]
    if unknown := [name for name in options if name not in names]:
        raise UsageError(f"Halfstep's backend has no option {unknown[0]!r}. It has: {', '.join(names)}.")
    settings = Settings(**options)
    precision = format_named(check_choice("precision", settings.precision, PRECISIONS))
    check_choice("weight_check", settings.weight_check, ("values", "versions"))
    check_count("calib_calls", settings.calib_calls)
    check_count("threads", settings.threads)
    if settings.calibrator is not None:
        check_choice("calibrator", settings.calibrator, CALIBRATORS)
    if precision.needs_calibration and not settings.calib_calls:
        raise UsageError(
            f"{precision.name.upper()} needs real inputs to calibrate on. Add the option calib_calls, such as 32: "
            "PyTorch runs that many calls, and the engine is calibrated on their inputs. Give them no dummy data."
        )
    if settings.calib_calls and not precision.is_narrow:
        raise UsageError(f"{precision.name.upper()} calibrates nothing. Leave out calib_calls, or give a precision.")
    return settings
