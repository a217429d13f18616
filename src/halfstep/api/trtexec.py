import re

import halfstep
from halfstep.arguments.checks import claim_output, writes
from halfstep.errors import HalfstepError
from halfstep.findings import ranked
from halfstep.overwrites import note_read
from halfstep.report.json import write_json
from halfstep.results import TrtexecResult
from halfstep.tensorrt.trtexec.engines import MODEL_FLAGS
from halfstep.tensorrt.trtexec.flags import Flags
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.session import Session

_READ = (*MODEL_FLAGS, "model", "calib", "refitFromOnnx")
_WRITTEN = ("saveEngine", "timingCacheFile", "exportTimes", "exportProfile", "exportLayerInfo", "exportOutput", "json")
_THEIR_NAMES = {
    "--min-shapes": "--minShapes",
    "--max-shapes": "--maxShapes",
    "--outputs": "--output",
    "--weights": "--model",
    "--allow-gpu-fallback": "--allowGPUFallback",
}


def trtexec(*flags: str) -> TrtexecResult:
    """Build, time and export as trtexec does with these flags. What it would print is in the result's `log`."""
    return run_logged(flags, Log())


@writes()
def run_logged(arguments: tuple[str, ...], log: Log) -> TrtexecResult:
    """A failure is logged as trtexec logs it, and raised too."""
    banner = f"TensorRT.trtexec [Halfstep v{halfstep.__version__}] # {' '.join(['halfstep trtexec', *arguments])}"
    log.bare(f"&&&& RUNNING {banner}")
    try:
        flags = Flags(arguments)
        _check_outputs(flags)
        outcome = Session(flags, log).run()
        engine, summary = outcome.engine, outcome.summary
        result = TrtexecResult(
            precision=engine.precision,
            device=engine.device,
            threads=engine.threads,
            shapes=outcome.shapes,
            summary=summary,
            log="\n".join([*log.lines, f"&&&& PASSED {banner}", ""]),
            engine=engine,
            findings=ranked(log.findings),
        )
        if (path := flags.text("json")) and path != "-":
            write_json(result, path)
    except BaseException as error:
        if isinstance(error, HalfstepError):
            log.say("E", _in_trtexec_flags(str(error)))
        log.bare(f"&&&& FAILED {banner}")
        raise
    log.bare(f"&&&& PASSED {banner}")
    return result


def _in_trtexec_flags(message: str) -> str:
    return re.sub(r"--[a-z-]+\b", lambda flag: _THEIR_NAMES.get(flag[0], flag[0]), message)


def _check_outputs(flags: Flags) -> None:
    """Some inputs are read only after the build, which is too late to refuse."""
    listed = (each.pairs(name) for each in flags.reference_pairs() for name in ("loadInputs", "loadRefOutputs"))
    note_read(*filter(None, map(flags.text, _READ)), *(path for files in listed for path in files.values()))
    for name in _WRITTEN:
        if (name, flags.text(name)) != ("json", "-"):
            claim_output(flags.text(name), name)
