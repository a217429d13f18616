"""Flags that trtexec takes without a word, though they do not do what they seem to, or cannot be followed here."""

import re

from halfstep.errors import UsageError
from halfstep.tensorrt.trtexec.flags import UNMADE_CHECKS, Flags
from halfstep.tensorrt.trtexec.log import Log

_POOLS = ("workspace", "dlaSRAM", "dlaLocalDRAM", "dlaGlobalDRAM", "tacticSharedMem")
_LAYOUT = r"(?:c?d?hwc?\d*|dla_linear|dla_hwc4)"
_IO_FORMAT = re.compile(rf"(?:(?:fp32|fp16|bf16|fp8|u?int8|int4|int32|int64|bool):)?{_LAYOUT}(?:\+{_LAYOUT})*")
_FOR_BUILDING = ("fp16", "bf16", "int8", "best", "calib", "layerPrecisions", "minShapes", "optShapes", "maxShapes")


def check_flags(flags: Flags, log: Log) -> None:
    for note in flags.notes():
        log.info(f"Note: {note}")
    for name, advice in UNMADE_CHECKS.items():
        if name in flags:
            log.warn("flag-ignored", f"--{name} asks for a check that is not made here, so PASSED omits it.", advice)
    for given in flags.switches_given_values():
        log.warn("switch-with-value", f"{given} turns the switch on, as its value is ignored.", "Leave it out for off.")
    _check_memory_pools(flags, log)
    _check_formats(flags, log)
    if flags.choice("sparsity", "disable", "enable", "force") == "force":
        log.warn("flag-ignored", "--sparsity=force is not followed: the weights stay as they are.", "Leave it out.")
    elif "sparsity" in flags:
        log.info("Note: --sparsity has no effect here: Halfstep has no sparse kernels.")
    if len(set(flags.all("profile"))) > 1:
        log.info(f"Note: an engine has one range of shapes here: that of profile {flags.text('useProfile') or 0}.")
    if "layerDeviceTypes" in flags:
        log.info("Note: --layerDeviceTypes has no effect here: layers are placed by the DLA's rules.")
    if "loadEngine" in flags and (unused := [f"--{name}" for name in _FOR_BUILDING if name in flags]):
        log.warn("flag-ignored", f"{', '.join(unused)} cannot change a loaded engine.", "Build it again with --onnx.")
    if ("dumpProfile" in flags or "exportProfile" in flags) and "separateProfileRun" not in flags:
        log.warn(
            "profile-hides-summary",
            "Without --separateProfileRun, TensorRT's trtexec before 11 would print no summary and export no times.",
            "Here the profile is always a run of its own.",
        )


def _check_memory_pools(flags: Flags, log: Log) -> None:
    for pool, size in flags.pairs("memPoolSize").items():
        if pool not in _POOLS or not (match := re.fullmatch(r"([0-9.]+)([A-Za-z]*)", size)):
            raise UsageError(f"--memPoolSize cannot hold {pool}:{size}. Give a size for one of {', '.join(_POOLS)}.")
        if len(match[2]) > 1:
            log.warn(
                "pool-size-unit",
                f"TensorRT 10.1 and later read only the last letter of a unit, so {pool}:{size} is {match[1]} bytes.",
                f"Write {pool}:{match[1]}{match[2][0].upper()} there.",
            )
    if "memPoolSize" in flags:
        log.info("Note: --memPoolSize has no effect here: Halfstep plans memory itself.")


def _check_formats(flags: Flags, log: Log) -> None:
    for name in ("inputIOFormats", "outputIOFormats"):
        formats = [each for text in flags.all(name) for each in text.split(",")]
        if wrong := [each for each in formats if not _IO_FORMAT.fullmatch(each)]:
            raise UsageError(f"--{name} cannot hold {wrong[0]!r}. Write TYPE:FORMAT, such as fp16:chw.")
        if formats:
            log.info(f"Note: --{name} has no effect here: inputs and outputs keep the model's types and layout.")
