"""The reports of `run`, `export` and `tao`, which only say what was written."""

from halfstep.findings import counted
from halfstep.report.document import Code, Document, Paragraph, Table
from halfstep.report.sentences import shape_text, shapes_text, target_text
from halfstep.report.simulator import CACHE_ADVICE
from halfstep.results import ExportResult, RunResult, TaoResult

_ARRAYS_SHOWN = 10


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
        listing = Table("Files", ["Path"], [[name] for name in result.files])
        verdict = f"Wrote {counted(len(result.files), 'file')} to {result.output}."
        return Document([verdict], [listing, Paragraph(["To use them:"]), Code(result.command)])
    files = f"{result.output} and {result.calib_cache}" if result.calib_cache else result.output
    advice = (
        "For TensorRT 11, leave out the precision flags. Build it with:" if result.format == "qdq" else CACHE_ADVICE
    )
    return Document([f"Wrote {files}, at opset {result.opset}."], [Paragraph([advice]), Code(result.command)])


def tao_document(result: TaoResult) -> Document:
    target = target_text(result.device, result.threads)
    verdict = f"Wrote {result.output}: {result.precision} on {target}, tuned for {shapes_text(result.shapes)}."
    if result.calibration_samples:
        note = f"Calibrated on {counted(result.calibration_samples, 'image')}, and wrote {result.calib_cache}."
    elif result.calib_cache:
        note = f"{result.calib_cache} exists, so no image was read. Delete it to calibrate again."
    else:
        return Document([verdict], [])
    return Document([verdict], [Paragraph([note])])
