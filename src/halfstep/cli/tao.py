from inspect import Parameter
from typing import Annotated, Any

import typer

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option

_Network = Annotated[str, typer.Argument(metavar="NETWORK", help="dino, deformable_detr or ml_recog.")]
_Action = Annotated[
    list[str], typer.Argument(metavar="gen_trt_engine [KEY=VALUE ...]", help="The action, and overrides of the spec.")
]
_Spec = Annotated[
    str, typer.Option("-e", "--experiment-spec", "--experiment_spec", metavar="SPEC", help="TAO's YAML spec.")
]
_Results = Annotated[
    str | None, typer.Option("-r", "--results-dir", "--results_dir", metavar="FOLDER", help="Sets results_dir.")
]


@command(
    Parameter("action", Parameter.KEYWORD_ONLY, annotation=_Action),
    Parameter("experiment_spec", Parameter.KEYWORD_ONLY, annotation=_Spec),
    Parameter("results_dir", Parameter.KEYWORD_ONLY, default=None, annotation=_Results),
    option("key", str | None, "KEY", "Sets encryption_key, which an ONNX file does not need.", short="-k"),
    options.flag("no_check", "Do not check an INT8 engine against FP32 on the calibration images."),
    option("device", str | None, "NAME", "Default: the GPU if there is one, or else cpu."),
    option("threads", int | None, "N", "Default: every allowed core."),
    options.SEED,
    options.RAY,
)
def tao(network: _Network, *, action: list[str], **given: Any) -> object:
    """Build an engine from a TAO Deploy spec."""
    words = action if network == "deploy" and len(action) > 1 else [network, *action]  # As TAO's launcher has it.
    return halfstep.tao(*words, **given)
