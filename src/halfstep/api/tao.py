from typing import Unpack

from halfstep.arguments.declaration import command
from halfstep.arguments.options import TaoOptions
from halfstep.errors import check_choice
from halfstep.findings import ranked
from halfstep.overwrites import FilePath
from halfstep.results import TaoResult
from halfstep.runtime.findings import range_findings
from halfstep.runtime.introspect import file_of
from halfstep.tensorrt.tao.engine import NETWORKS, build_from_spec, spec_findings
from halfstep.tensorrt.tao.spec import ROOT, Spec


@command
def tao(
    network: str, action: str, *overrides: str, experiment_spec: FilePath, **options: Unpack[TaoOptions]
) -> TaoResult:
    """Build the engine that a TAO Deploy spec describes, and write its calibration cache if there is none yet."""
    check_choice("The network", network, NETWORKS)
    check_choice("The action", action, (ROOT,))
    flags = {"results_dir": options["results_dir"], "encryption_key": options["key"]}
    spec = Spec(experiment_spec, [*(f"{name}={value}" for name, value in flags.items() if value), *overrides])
    built = build_from_spec(network, spec, options)
    engine = built.engine
    return TaoResult(
        output=spec[f"{ROOT}.trt_engine"],
        precision=built.precision,
        device=engine.device,
        threads=engine.threads,
        shapes=built.shapes,
        calib_cache=built.cache,
        calibration_samples=built.calibration_samples,
        engine=engine,
        findings=ranked([*range_findings(file_of(engine).metadata.evidence), *engine.findings, *spec_findings(spec)]),
    )
