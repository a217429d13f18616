from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Operand, Option
from halfstep.arguments.options import TaoOptions


def tao(
    network: Annotated[str, Operand("NETWORK", "dino, deformable_detr or ml_recog.")],
    action: Annotated[list[str], Operand("gen_trt_engine [KEY=VALUE ...]", "The action, and overrides of the spec.")],
    experiment_spec: Annotated[str, Option("SPEC", "TAO's YAML spec.", flags="-e --experiment-spec --experiment_spec")],
    **options: Unpack[TaoOptions],
) -> object:
    """Build an engine from a TAO Deploy spec."""
    words = action if network == "deploy" and len(action) > 1 else [network, *action]  # As TAO's launcher has it.
    return halfstep.tao(*words, experiment_spec=experiment_spec, **options)
