import sys
from typing import Annotated

import typer

from halfstep.cli.interrupts import raise_on_ctrl_c
from halfstep.errors import HalfstepError
from halfstep.report.streams import write

SETTINGS = {"ignore_unknown_options": True}
"""The flags are trtexec's to parse."""

_BAD_INPUT = 2
_Flags = Annotated[list[str], typer.Argument(metavar="FLAGS...", help="As --flag or --flag=value.")]


def trtexec(flags: _Flags) -> int:
    """Take trtexec's flags, and print what it prints.

    \b
    Model:      --onnx=F --saveEngine=F --loadEngine=F --skipInference
    Precision:  --fp16 --bf16 --int8 --best --calib=F
                --precisionConstraints=prefer|obey --layerPrecisions=NAME:TYPE
    Shapes:     --shapes=NAME:1x3x224x224 --minShapes= --optShapes= --maxShapes=
    Device:     --device=N --useDLACore=N --allowGPUFallback
    Timing:     --warmUp=MS --duration=S --iterations=N --infStreams=N
                --loadInputs=NAME:F --noDataTransfers --percentile=P
    Accuracy:   --loadRefOutputs=NAME:F --accuracyThreshold=X --accuracyAlgorithm=
    Reports:    --dumpOutput --dumpProfile --dumpLayerInfo --exportOutput=F
                --exportProfile=F --exportLayerInfo=F --exportTimes=F --verbose
    Halfstep's: --device=cpu|cuda|reference --dla=xavier|orin --json=F

    The other flags of versions 8 to 11 are accepted too, with a note if they mean nothing here.
    """
    from halfstep.api.trtexec import run_logged
    from halfstep.report.json import json_text
    from halfstep.tensorrt.trtexec.log import Log

    raise_on_ctrl_c()
    only_json = "--json=-" in flags

    def show(line: str, is_problem: bool) -> None:
        write(sys.stderr if is_problem or only_json else sys.stdout, f"{line}\n")

    try:
        result = run_logged(tuple(flags), Log(show))
    except HalfstepError:  # The log has said why.
        return _BAD_INPUT
    if only_json:
        write(sys.stdout, json_text(result))
    return 0
