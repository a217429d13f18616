"""The decoded answers of `run`, written as a JSON list with an entry on each line."""

import json
import os
from collections.abc import Iterable

from halfstep.data.dataset import Sample
from halfstep.errors import DataError, UsageError
from halfstep.files import atomic_write
from halfstep.ir.graph import Feed
from halfstep.overwrites import FilePath
from halfstep.report.json import plain
from halfstep.report.running import BatchResult
from halfstep.results import RunResult
from halfstep.tasks.classification import PLAIN_IMAGES, class_outputs
from halfstep.tasks.resemblance import LOOKS, likely_task
from halfstep.tasks.task import Record, Task


def write_answers(results: Iterable[BatchResult], task: Task | None, output: FilePath) -> RunResult:
    task, samples, answers = task or PLAIN_IMAGES, 0, 0
    with atomic_write(output) as file:
        file.write(b"[")
        for outputs, sample in (each for result in results for each in result.by_sample()):
            if not (samples or task.picks_outputs):
                _check_classifier(outputs, sample)
            samples += 1
            for record in task.records(outputs, sample):
                file.write(b"," * bool(answers) + b"\n" + _as_json(record, sample).encode())
                answers += 1
        file.write(b"\n]\n")
    return RunResult(samples=samples, output=os.fspath(output), arrays=(), outputs={}, answers=answers, findings=())


def _check_classifier(outputs: Feed, sample: Sample) -> None:
    likely = likely_task(outputs, sample)
    if likely or not class_outputs(outputs):
        looks = f"look like {LOOKS[likely]}" if likely else "are not a classifier's"
        raise UsageError(
            f"A .json file holds decoded answers, and these outputs {looks}. Give --task {likely or 'FILE.py:NAME'}, "
            "or end the name in .npz for the outputs themselves."
        )


def _as_json(record: Record, sample: Sample) -> str:
    try:
        return json.dumps(plain(record), allow_nan=False)
    except TypeError as error:
        raise DataError(
            f"The answer for {sample.name} cannot be written: {error}. Make decode return numbers, text, arrays, "
            "lists or dictionaries."
        ) from error
