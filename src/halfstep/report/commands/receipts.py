"""The reports of `run`, `export` and `tao`, which only say what was written."""

from halfstep.findings import counted
from halfstep.report.document import Document, Paragraph, Table
from halfstep.report.sentences import shape_text, shapes_text, target_text
from halfstep.report.simulator import CACHE_ADVICE
from halfstep.results import ExportResult, RunResult, TaoResult

_ARRAYS_SHOWN = 10
_FOLDERS = {"c": "a C library", "triton": "a model for Triton Inference Server", "deepstream": "a model for DeepStream"}


def run_document(result: RunResult) -> Document:
    rows = [[array.name, array.dtype, shape_text(array.shape)] for array in result.arrays[:_ARRAYS_SHOWN]]
    if len(result.arrays) > _ARRAYS_SHOWN:
        rows.append([f"and {len(result.arrays) - _ARRAYS_SHOWN} more"])
    written = result.output if result.answers is None else f"{counted(result.answers, 'answer')} to {result.output}"
    verdict = f"Ran {counted(result.samples, 'sample')} and wrote {written}."
    verdict += f" The drawings are in {result.draw}." if result.draw else ""
    return Document([verdict], [Table("Arrays", ["Name", "Type", "Shape"], rows)] if rows else [])


def export_document(result: ExportResult) -> Document:
    if result.files:
        verdict = f"Wrote {counted(len(result.files), 'file')} to {result.output}: {_FOLDERS[result.format]}"
        return Document(
            [f"{verdict}{_in_precision(result)}."], [Table("Files", ["Path"], [[name] for name in result.files])]
        )
    if result.calib_cache:
        content = f"a float model at opset {result.opset} and its calibration cache"
        verdict = f"Wrote {result.output} and {result.calib_cache}: {content}"
    else:
        verdict = f"Wrote {result.output}: a model for TensorRT at opset {result.opset}"
    advice = CACHE_ADVICE if result.calib_cache else "For TensorRT 11, leave out any precision flags."
    return Document([f"{verdict}{_in_precision(result)}."], [Paragraph([advice])])


def _in_precision(result: ExportResult) -> str:
    return f", from an engine in {result.precision.upper()}" if result.precision else ", in the model's own precisions"


def tao_document(result: TaoResult) -> Document:
    target = target_text(result.device, result.threads)
    engine = f"an engine in {result.precision.upper()} for {target}"
    verdict = f"Wrote {result.output}: {engine}, tuned for {shapes_text(result.shapes)}."
    if result.calibration_samples:
        note = f"Calibrated on {counted(result.calibration_samples, 'image')}, and wrote {result.calib_cache}."
    elif result.calib_cache:
        note = f"{result.calib_cache} exists, so no image was read. Delete it to calibrate again."
    else:
        return Document([verdict], [])
    return Document([verdict], [Paragraph([note])])
