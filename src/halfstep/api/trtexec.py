import halfstep
from halfstep.arguments.declaration import using_plugins
from halfstep.errors import HalfstepError
from halfstep.findings import ranked
from halfstep.overwrites import one_command
from halfstep.report.json import write_json
from halfstep.results import TrtexecResult
from halfstep.tensorrt.trtexec.flags import Flags, in_trtexec_flags
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.session import Session


def trtexec(*flags: str) -> TrtexecResult:
    """Build, time and export as trtexec does with these flags. What it would print is in the result's `log`."""
    return run_logged(flags, Log())


@one_command()
def run_logged(arguments: tuple[str, ...], log: Log) -> TrtexecResult:
    """A failure is logged as trtexec logs it, and raised too."""
    banner = f"TensorRT.trtexec [Halfstep v{halfstep.__version__}] # {' '.join(['halfstep trtexec', *arguments])}"
    log.bare(f"&&&& RUNNING {banner}")
    try:
        flags = Flags(arguments)
        with using_plugins(flags.all("plugin")):
            engine, shapes, summary = Session(flags, log).run()
        result = TrtexecResult(
            precision=engine.precision,
            device=engine.device,
            threads=engine.threads,
            shapes=shapes,
            summary=summary,
            log="\n".join([*log.lines, f"&&&& PASSED {banner}", ""]),
            engine=engine,
            findings=ranked(log.findings),
        )
        if (path := flags.text("json")) and path != "-":
            write_json(result, path)
    except BaseException as error:
        if isinstance(error, HalfstepError):
            log.say("E", in_trtexec_flags(str(error)))
        log.bare(f"&&&& FAILED {banner}")
        raise
    log.bare(f"&&&& PASSED {banner}")
    return result
