"""Opens text as samples, for a model that takes tokens or strings."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from halfstep.arguments.samples import Inputs, Opened, open_prepared
from halfstep.arguments.tokenizer import load_tokenizer
from halfstep.data.arrays import file_format
from halfstep.data.batching import Batching
from halfstep.data.folders import ARRAY_SUFFIXES, IMAGE_SUFFIXES, list_files, with_suffix
from halfstep.data.label_folders import without_labels
from halfstep.data.labels import Cell, Labels, class_labels
from halfstep.data.texts import TEXT_SUFFIXES, Text, is_json, is_text, texts_in_file, texts_in_folder, texts_in_list
from halfstep.data.tokens import TextFeeds, TokenInputs, string_feeds, takes_strings, takes_tokens
from halfstep.data.written_labels import complete, typed_column
from halfstep.errors import DataError
from halfstep.ir.graph import Graph
from halfstep.tasks.classification import PLAIN_IMAGES
from halfstep.tasks.task import Task


def find_texts(source: object, graph: Graph, task: Task | None, skipped: Path | None) -> TextFeeds | None:
    """None unless the data is text, and Halfstep is to prepare it. `skipped` is the file of labels."""
    tokenizer, running = (task.tokenizer, task.reads_running_text) if task else (None, False)
    if (task and task.is_user_code) or not (tokenizer or takes_tokens(graph) or takes_strings(graph)):
        return None
    if (texts := _read(source, graph, running, skipped)) is None:
        return None
    if not texts:
        raise DataError(f"{source} holds no text. Write one sample on each line.")
    if takes_strings(graph):
        return string_feeds(texts, graph)
    inputs = TokenInputs(graph, partial(load_tokenizer, tokenizer))
    return inputs.in_windows(texts) if running else inputs.one_each(texts)


def open_texts(found: TextFeeds, inputs: Inputs, batching: Batching, task: Task | None, needs_labels: bool) -> Opened:
    texts, task = found.texts, task or PLAIN_IMAGES
    names = [text.name for text in texts]
    dataset = open_prepared(found.prepare, names, inputs, batching)
    if task.reads_running_text:
        return dataset, None
    try:
        labels = _labels_of(texts, task)
    except DataError:
        if needs_labels and (task.takes_labels_as_written or task.decoder == PLAIN_IMAGES.decoder):
            raise
        labels = None
    return dataset.with_labels(labels), [text.file for text in texts] if all(t.is_whole_file for t in texts) else None


def _read(source: object, graph: Graph, running: bool, skipped: Path | None) -> list[Text] | None:
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(source), running, skipped)
    if hasattr(source, "__array__") and getattr(getattr(source, "dtype", None), "kind", "") in tuple("OUT"):
        source = None if takes_strings(graph) else np.asarray(source).tolist()
    return texts_in_list(source) if isinstance(source, Sequence) and len(source) and is_text(source[0]) else None


def _read_path(path: Path, running: bool, skipped: Path | None) -> list[Text] | None:
    if not path.is_dir():
        is_other = with_suffix([path.name], ARRAY_SUFFIXES | IMAGE_SUFFIXES) or file_format(path)
        return None if is_other else texts_in_file(path, path.name, whole=running)
    files = without_labels(path, list_files(path), skipped)
    if with_suffix(files, ARRAY_SUFFIXES) or not with_suffix(files, TEXT_SUFFIXES):
        return None
    return texts_in_folder(path, files, running)


def _labels_of(texts: Sequence[Text], task: Task) -> Labels | None:
    """Test sets leave their label column empty, or fill it with -1."""
    cells = [Cell(text.file, text.line, text.label) for text in texts]
    if all(cell.value is None for cell in cells):
        return None
    if task.takes_labels_as_written:
        return Labels((complete if is_json(texts[0].file) else typed_column)(cells).__getitem__)
    return None if all(cell.value in (-1, "-1") for cell in cells) else class_labels(cells)
