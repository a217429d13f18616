from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Operand
from halfstep.arguments.options import ExplainOptions

_FILES = Operand("FILE...", "Logs of trtexec or sampleINT8, trtexec's JSON exports, or lists of ms.")


def explain(files: Annotated[list[str], _FILES], **options: Unpack[ExplainOptions]) -> object:
    """Say what TensorRT's logs show, and compare runs."""
    return halfstep.explain(*files, **options)
