"""trtexec's command line, from version 7 to 11, and what to say of the flags that are not followed here."""

import math
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from halfstep.errors import UsageError
from halfstep.tensorrt.trtexec.log import Log

_SWITCHES = """
    fp16 bf16 int8 fp8 int4 best noTF32 stronglyTyped allowGPUFallback buildOnly skipInference threads verbose
    noDataTransfers includeDataTransfers dumpOutput dumpRawBindingsToFile dumpProfile separateProfileRun dumpLayerInfo
    buildDLAStandalone
"""
_VALUED = """
    onnx saveEngine loadEngine minShapes optShapes maxShapes shapes calib precisionConstraints layerPrecisions
    layerDeviceTypes inputIOFormats outputIOFormats memPoolSize timingCacheFile sparsity profilingVerbosity useDLACore
    device warmUp duration iterations sleepTime idleTime streams infStreams loadInputs percentile avgRuns exportOutput
    exportProfile exportLayerInfo exportTimes deploy model output uff uffInput batch maxBatch dla json plugin
    nvtxMode profile useProfile loadRefOutputs refPair accuracyThreshold accuracyAlgorithm atol rtol refitFromOnnx
"""
_WITHOUT_EFFECT = {
    "Halfstep plans memory itself": """
        workspace allocationStrategy persistentCacheRatio useManagedMemory allowWeightStreaming weightStreamingBudget
        monitorMemory l2LimitForTiling
    """,
    "Halfstep times its own tactics": """
        builderOptimizationLevel avgTiming minTiming tacticSources heuristic maxTactics noBuilderCache maxAuxStreams
        noCompilationCache tilingOptimizationLevel preview decomposableAttentions
        distributiveIndependence remoteAutoTuningConfig setBuildRoute tuneBuildRoutes tuneBuildRouteFile tuningSearch
        tuningTimeOut tuningCacheFile saveAllEngines
    """,
    "TensorRT's plugin libraries are not loaded; its stock plugins are built in, and --plugin=FILE gives your own": """
        plugins staticPlugins dynamicPlugins setPluginsToSerialize ignoreParsedPluginLibs pluginInstanceNorm
        pi nativeInstanceNorm ni enablePluginOverride safetyPlugins
    """,
    "a Halfstep engine loads on any machine, and holds its weights": """
        versionCompatible vc hardwareCompatibilityLevel runtimePlatform excludeLeanRuntime leanDLLPath useRuntime
        tempdir tempfileControls refit stripWeights stripAllWeights weightless timeRefit dumpRefit
        dumpKernelText timeDeserialize getPlanVersionOnly asyncFileReader cpuOnly
    """,
    "on a GPU, Halfstep always replays a CUDA graph, and waits for each query before the next": """
        useCudaGraph noCudaGraph useSpinWait noSpinWait exposeDMA
    """,
    "trtexec does not calibrate here, and an engine has one range of shapes": """
        minShapesCalib optShapesCalib maxShapesCalib calibProfile dumpOptimizationProfile
    """,
    "the model says its own shapes, layouts and types": """
        explicitBatch explicitPrecision uffNHWC directIO uint8AsymmetricQuantizationDLA adjustForDLA
    """,
    "a tensor is stored in the types that its readers need; --layerPrecisions sets those": """
        layerOutputTypes strictTypes
    """,
    "`halfstep diff` looks at inner tensors": """
        markDebug saveDebugTensors markUnfusedTensorsAsDebugTensors saveAllDebugTensors
    """,
}
_NOTES = {name: reason for reason, names in _WITHOUT_EFFECT.items() for name in names.split()}
_UNMADE_CHECKS = {
    "safe": "Only TensorRT can tell whether its safety runtime takes the model.",
    "restricted": "Only TensorRT can tell whether its safety runtime takes the model.",
    "consistency": "`halfstep verify` checks an engine's layers against their definitions.",
    "errorOnTimingCacheMiss": "Layers that the cache lacks are timed, and added to it.",
    "reportCapabilityDLA": "With --useDLACore and --allowGPUFallback, the log lists the layers on each device.",
}
"""Flags that ask for a check that is not made here, each with its advice."""
_FOR_TENSORRTS_TUNER = ("continue", "dryRun", "helpBuildRoute")
_PAIRED_FLAGS = ("--loadInputs=", "--loadRefOutputs=")
_PROFILE_FLAGS = ("minShapes", "optShapes", "maxShapes")
_ITEM = re.compile(r"\s*(?:'([^']*)'|\"([^\"]*)\"|(.*)):(.*?)\s*", re.DOTALL)
_THEIR_NAMES = {
    "--min-shapes": "--minShapes",
    "--max-shapes": "--maxShapes",
    "--outputs": "--output",
    "--weights": "--model",
    "--allow-gpu-fallback": "--allowGPUFallback",
}

_POOLS = ("workspace", "dlaSRAM", "dlaLocalDRAM", "dlaGlobalDRAM", "tacticSharedMem")
_LAYOUT = r"(?:c?d?hwc?\d*|dla_linear|dla_hwc4)"
_IO_FORMAT = re.compile(rf"(?:(?:fp32|fp16|bf16|fp8|u?int8|int4|int32|int64|bool):)?{_LAYOUT}(?:\+{_LAYOUT})*")
_FOR_BUILDING = ("fp16", "bf16", "int8", "best", "calib", "layerPrecisions", "minShapes", "optShapes", "maxShapes")


class Flags:
    """The only forms are `--flag` and `--flag=value`. Of a repeated flag, the last counts.

    Build shapes belong to the `--profile` before them, and only those of `--useProfile` are kept.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self._values: dict[str, list[str]] = {}
        self._arguments = arguments
        valued = _VALUED.split()
        known = [*_SWITCHES.split(), *valued, *_NOTES, *_UNMADE_CHECKS]
        used = next((each.partition("=")[2] for each in reversed(arguments) if each.startswith("--useProfile=")), "0")
        for argument in arguments:
            flag, _, value = argument.partition("=")
            if flag.removeprefix("--") in _FOR_TENSORRTS_TUNER:
                raise UsageError(f"{flag} is for TensorRT's build routes, and Halfstep has none. Leave it out.")
            if not flag.startswith("--") or (name := flag[2:]) not in known:
                close = get_close_matches(flag.lstrip("-"), known, n=1)
                advice = f"Did you mean --{close[0]}?" if close else "Write each flag as --flag or --flag=value."
                raise UsageError(f"Unknown option: {flag} {value}".rstrip() + f". {advice}")
            if name in valued and not value:
                raise UsageError(f"{flag} needs a value. Write {flag}=VALUE, with no space.")
            if name not in _PROFILE_FLAGS or (self.text("profile") or "0") == used:
                self._values.setdefault(name, []).append(value)
        if used not in ("0", *self.all("profile")):
            raise UsageError(f"--useProfile={used} names no --profile, and an engine has only one here. Leave it out.")
        if self.text("useDLACore") == "-1":  # trtexec's way to say none.
            del self._values["useDLACore"]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str) -> str | None:
        return self._values[name][-1] if name in self else None

    def choice(self, name: str, *choices: str) -> str:
        """The first is the default."""
        if (value := self.text(name) or choices[0]) not in choices:
            raise UsageError(f"--{name} cannot be {value!r}. Choose from {', '.join(choices)}.")
        return value

    def number(self, name: str, default: float, least: float = 0) -> float:
        return default if (text := self.text(name)) is None else _number(name, text, least, math.inf)

    def count(self, name: str, default: int, least: int = 0) -> int:
        if (value := self.number(name, default, least)) != int(value):
            raise UsageError(f"--{name} cannot be {value}. Give a whole number.")
        return int(value)

    def percentiles(self, default: Sequence[float]) -> Sequence[float]:
        text = self.text("percentile")
        return [_number("percentile", each, 0, 100) for each in text.split(",")] if text else default

    def pairs(self, name: str) -> dict[str, str]:
        """`name:value,...`, each cut at its last colon, or after a name in quotes."""
        pairs = {}
        for item in filter(None, ",".join(self.all(name)).split(",")):
            if not (match := _ITEM.fullmatch(item)) or not (key := match[1] or match[2] or match[3]):
                raise UsageError(f"--{name} cannot hold {item!r}. Write NAME:VALUE, with commas between several.")
            pairs[key] = match[4]
        return pairs

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for key, text in self.pairs(name).items():
            if not re.fullmatch("([0-9]{1,18}(x[0-9]{1,18})*|scalar)?", text):
                raise UsageError(f"--{name} gives {key!r} the shape {text!r}. Write it as in input:1x3x224x224.")
            shapes[key] = tuple(map(int, re.findall("[0-9]+", text)))
        return shapes

    def reference_pairs(self) -> list["Flags"]:
        """For each --refPair, the flags with only the inputs and reference outputs that follow it."""
        shared = [each for each in self._arguments if not each.startswith(_PAIRED_FLAGS)]
        groups: list[list[str]] = [[]]
        for argument in self._arguments:
            if argument.startswith("--refPair="):
                groups.append([])
            elif argument.startswith(_PAIRED_FLAGS):
                groups[-1].append(argument)
        return [Flags([*shared, *group]) for group in (groups if groups[0] or len(groups) == 1 else groups[1:])]


def matches(pattern: str, name: str) -> bool:
    """A pattern may hold one `*`."""
    prefix, star, suffix = pattern.partition("*")
    if not star:
        return pattern == name
    return len(name) >= len(prefix + suffix) and name.startswith(prefix) and name.endswith(suffix)


def _number(name: str, text: str, least: float, most: float) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (math.isfinite(value) and least <= value <= most):
        span = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise UsageError(f"--{name} cannot be {text!r}. Give a number {span}.")
    return value


def in_trtexec_flags(message: str) -> str:
    return re.sub(r"--[a-z-]+\b", lambda flag: _THEIR_NAMES.get(flag[0], flag[0]), message)


def check_flags(flags: Flags, log: Log) -> None:
    """Some flags do not do what they seem to, even in trtexec, and others cannot be followed here."""
    log.info(*(f"Note: --{name} has no effect here: {_NOTES[name]}." for name in flags if name in _NOTES))
    for name, advice in _UNMADE_CHECKS.items():
        if name in flags:
            log.warn("flag-ignored", f"--{name} asks for a check that is not made here, so PASSED omits it.", advice)
    for given in (f"--{name}={value}" for name in _SWITCHES.split() if (value := flags.text(name))):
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
