"""What the --dump and --export flags write, in trtexec's layouts."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from halfstep.errors import OutputError
from halfstep.files import atomic_write, check_unnamed, write_text
from halfstep.ir.graph import Feed, Shape
from halfstep.layers.tensor import Tensor
from halfstep.overwrites import reserve_output
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import describe_layers, layers_of, profile_layers
from halfstep.tensorrt.timings import Query
from halfstep.tensorrt.trtexec.log import Log

Record = dict[str, Any]

_PROFILE_SECONDS = 1.0
_MOST_PROFILE_RUNS = 1000
_DATATYPES = {"float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "uint8": "Int8"}
_SHORT_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def write_records(path: str, records: Sequence[Record]) -> None:
    """One to a line, with the comma in front, as some scripts read them by line."""
    lines = ("{ " + json.dumps(record, separators=(", ", " : "))[1:-1] + " }" for record in records)
    write_text(path, "[\n  " + "\n, ".join(lines) + "\n]\n")


def time_records(queries: Sequence[Query]) -> list[Record]:
    records = []
    for query in queries:
        spans = dict(zip(("Enq", "H2d", "Compute", "D2h"), query, strict=True))
        record = {f"{end}{name}Ms": getattr(span, end) for name, span in spans.items() for end in ("start", "end")}
        record |= {"h2dMs": query.h2d.ms, "computeMs": query.compute.ms, "d2hMs": query.d2h.ms}
        record["latencyMs"] = query.h2d.ms + query.compute.ms + query.d2h.ms
        records.append({key: round(value, 6) for key, value in record.items()})
    return records


def output_records(outputs: Feed) -> list[Record]:
    """JSON has no NaN or infinity, so they are null."""
    records = []
    for name, value in outputs.items():
        values = np.ravel(value).tolist()
        values = [
            (_rounded(each) if np.isfinite(each) else None) if isinstance(each, float) else each for each in values
        ]
        records.append({"name": name, "dimensions": dimensions(value), "values": values})
    return records


def log_outputs(log: Log, outputs: Feed) -> None:
    log.info("Output Tensors:")
    for name, value in outputs.items():
        values = (f"{each:g}" if isinstance(each, float) else str(each) for each in np.ravel(value).tolist())
        log.info(f"{name}: ({dimensions(value)})", " ".join(values))


def raw_bindings(feed: Feed, outputs: Feed) -> dict[str, tuple[str, bytes]]:
    """By file name, what each file stands for and its bytes. Raises if one would replace something else."""
    files: dict[str, tuple[str, bytes]] = {}
    for role, arrays in (("input", feed), ("output", outputs)):
        for name, value in arrays.items():
            array, binding = np.asarray(value), f"{role} binding {name}"
            sizes = ".".join(map(str, array.shape))
            path = ".".join([re.sub(r"[^\w-]", "_", name), role, sizes, type_name(array), "raw"])
            if path in files:
                raise OutputError(f"Cannot write {path} for both {files[path][0]} and {binding}. Use --exportOutput.")
            files[path] = binding, array.tobytes()
            check_unnamed(path, files[path][1], "Move or delete it, or run in another folder.")
            if not os.path.lexists(path):
                reserve_output(path, binding)
    return files


def write_raw_bindings(log: Log, files: Mapping[str, tuple[str, bytes]]) -> None:
    for path, (binding, content) in files.items():
        with atomic_write(path) as file:
            file.write(content)
        log.info(f"Writing file for {binding} to {path}")


def dimensions(value: np.ndarray) -> str:
    return "x".join(map(str, np.shape(value)))


def type_name(value: np.ndarray) -> str:
    name = np.asarray(value).dtype.name
    return _SHORT_TYPES.get(name, name)


def profile_records(engine: Engine, feed: Feed, least_runs: int) -> list[Record]:
    runs: list[list[float]] = []
    end = time.monotonic() + _PROFILE_SECONDS
    while not runs or (len(runs) < min(least_runs, _MOST_PROFILE_RUNS) and time.monotonic() < end):
        timed = profile_layers(engine, feed, repeats=1)
        runs.append([ms for _, ms in timed])
    times = np.array(runs)
    records: list[Record] = [{"count": len(runs)}]
    for (layer, _), each in zip(timed, times.T, strict=True):
        figures = {"timeMs": each.sum(), "averageMs": each.mean(), "medianMs": np.median(each)}
        figures["percentage"] = 100 * each.sum() / (times.sum() or 1)
        records.append({"name": layer.name} | {key: _rounded(value) for key, value in figures.items()})
    return records


def log_profile(log: Log, records: Sequence[Record]) -> None:
    keys = ("timeMs", "averageMs", "medianMs", "percentage")
    head, *layers = records
    total = {"name": "Total"} | {key: sum(layer[key] for layer in layers) for key in keys}
    log.info(
        f"=== Profile ({head['count']} iterations ) ===", "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer"
    )
    for row in (*layers, total):
        log.info("{:11.2f} {:12.4f} {:12.4f} {:9.1f}   {}".format(*(row[key] for key in keys), row["name"]))
    log.info("")


def layer_records(engine: Engine, shapes: Mapping[str, Shape]) -> Iterator[Record]:
    """`Precision` and `Reason` are Halfstep's own keys."""
    lowered = layers_of(engine, shapes)
    for info, (layer, _) in zip(describe_layers(engine, shapes), lowered, strict=True):
        yield {
            "Name": info.name,
            "LayerType": "Reformat" if info.conversion else info.kind.title().replace(" ", ""),
            "Inputs": [_tensor_record(each) for each in layer.reads if each.root.value is None],
            "Outputs": [_tensor_record(each) for each in layer.outputs],
            "TacticName": info.tactic,
            "Metadata": "\x1e".join(f"[ONNX Layer: {node}]" for node in info.nodes),
            "Precision": info.precision,
            "Reason": info.reason,
        }


def layer_line(record: Record) -> str:
    def tensors(key: str) -> str:
        return ", ".join(
            f"{each['Name']} ({each['Format/Datatype']}[{','.join(map(str, each['Dimensions']))}])"
            for each in record[key]
        )

    ends = f"{tensors('Inputs')} -> {tensors('Outputs')}"
    return f"Layer({record['LayerType']}): {record['Name']}, Tactic: {record['TacticName'] or 'none'}, {ends}"


def _tensor_record(tensor: Tensor) -> Record:
    datatype = _DATATYPES.get(tensor.dtype.name, tensor.dtype.name.title())
    return {"Name": tensor.name, "Location": "Device", "Dimensions": list(tensor.shape), "Format/Datatype": datatype}


def _rounded(value: float) -> float:
    return float(f"{value:g}")
